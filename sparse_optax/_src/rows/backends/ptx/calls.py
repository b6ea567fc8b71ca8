"""The row operations as launches of the kernels in `compiler/gpu_kernels.py`."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows import repeats
from sparse_optax._src.rows.arrays import Arrays, Grouping, Listing, RowFn
from sparse_optax._src.rows.backends import generated
from sparse_optax._src.rows.backends.generated import FLOAT
from sparse_optax._src.rows.backends.ptx import launching
from sparse_optax._src.rows.compiler import gpu_kernels
from sparse_optax._src.rows.compiler.team import THREADS_PER_BLOCK, Kernel
from sparse_optax._src.rows.programs.program import NotLocalError


@functools.lru_cache(64)
def _written(write: Callable[..., Kernel], *arguments: object) -> Kernel:
    return write(*arguments)


def _routine_operands(
    call: generated.RoutineCall, given: Arrays, row_axes: int
) -> tuple:
    """Returns the arrays (stored ones first) and sizes that `gpu_row.Row` reads."""
    stored = {f"stored{i}": x for i, x in enumerate(given.stored)}
    vectors = {f"vector{i}": x for i, x in enumerate(call.vectors)}
    num_rows = math.prod(given.stored[0].shape[:row_axes]) if stored else 2**31
    if not (num_rows and given.ids.size):
        raise NotLocalError("no rows")
    sizes = dict(num_ids=given.ids.size, num_rows=np.uint32(min(num_rows, 2**31)))
    arrays = (
        stored | vectors | dict(ids=given.ids.astype(np.int32), scalars=call.scalars)
    )
    return arrays, sizes | {name: len(x) for name, x in vectors.items()}


def _gradient_operands(
    gradient: Arrays, num_given: int, start: ArrayLike, number: int = 0
) -> tuple[gpu_kernels.GradientLayout, dict, dict]:
    values, bags, weights = gradient.values, gradient.bags, gradient.weights
    if not (
        values.size and dtypes.is_float(values.dtype) and values.dtype.itemsize <= 4
    ):
        raise NotLocalError(values.dtype)
    ids_per_bag = num_given // len(values) if bags is None else 0
    layout = gpu_kernels.GradientLayout(values.dtype, ids_per_bag, weights is not None)
    arrays = dict(
        values=values,
        bags=np.int32(0) if bags is None else bags.astype(np.int32),
        weights=np.float32(0) if weights is None else weights.astype(FLOAT),
    )
    sizes = dict(start=start, num_given=num_given, num_values=len(values))
    numbered = lambda named: {f"{name}{number}": x for name, x in named.items()}
    return layout, numbered(arrays), numbered(sizes)


@dataclasses.dataclass(frozen=True)
class PtxKernels(generated.GeneratedKernels):
    """Generated GPU kernels. Lookups are left to XLA, which fuses them into a loss."""

    platform: str

    def _launch(
        self,
        how: tuple,
        num_teams: int,
        sizes: Mapping[str, ArrayLike],
        operands: Mapping[str, ArrayLike],
        results: Mapping[str, jax.ShapeDtypeStruct],
        aliases: dict[int, int] | None = None,
    ) -> Sequence[jax.Array]:
        """Launches a kernel. `how` is a function that builds it, then its arguments."""
        kernel = _written(*how, (*operands, "sizes", *results))
        numbers = jnp.hstack(
            [jnp.asarray(sizes[x]).astype(np.uint32) for x in kernel.sizes]
        )
        num_blocks = -(-num_teams * kernel.team_size // THREADS_PER_BLOCK)
        arrays = [*operands.values(), numbers]
        return launching.LAUNCHERS[self.platform](
            kernel, num_blocks, arrays, [*results.values()], aliases or {}
        )

    def _sum_pieces(
        self, grouping: Grouping, gradients: Sequence[Arrays], num_idle: Sequence[int]
    ) -> jax.Array:
        arrays = dict(keys=grouping.keys, order=grouping.order)
        sizes, start = dict(num_keys=grouping.keys.size), 0
        layouts: set[gpu_kernels.GradientLayout] = set()
        try:
            for number, own in enumerate(gradients):
                num_given = own.ids.size - num_idle[number]
                layout, its_arrays, its_sizes = _gradient_operands(
                    own, num_given, start, number
                )
                layouts.add(layout)
                arrays, sizes, start = (
                    arrays | its_arrays,
                    sizes | its_sizes,
                    start + own.ids.size,
                )
            if len(layouts) > 1:
                raise NotLocalError(layouts)
        except NotLocalError:
            return super()._sum_pieces(grouping, gradients, num_idle)
        length, row_shape = repeats.piece_length(start), gradients[0].values.shape[1:]
        pieces = jax.ShapeDtypeStruct((-(-start // length), *row_shape), FLOAT)
        how = (
            gpu_kernels.sum_pieces,
            math.prod(row_shape),
            layout,
            len(gradients),
            length,
        )
        return self._launch(how, len(pieces), sizes, arrays, dict(pieces=pieces))[0]

    def _step(
        self, fn: RowFn, given: Arrays, wanted: Arrays, listing: Listing, row_axes: int
    ) -> Arrays:
        results = generated.StepResults.of(given, wanted)
        # The kernel weighs and sums the gradients before the routine gets them.
        sums = jax.ShapeDtypeStruct(given.values.shape, FLOAT)
        summed = given._replace(values=sums, weights=None)
        call = generated.traced(fn, summed, row_axes, results.written, results.output)
        arrays, sizes = _routine_operands(call, given, row_axes)

        grouping, length = None if listing.unique else given.grouping, 0
        num_given = given.ids.size - listing.num_idle
        start = grouping.start if grouping else 0
        layout, more_arrays, more_sizes = _gradient_operands(given, num_given, start)
        if not listing.unique:
            grouping = grouping or self.group(given.ids, [given], [listing.num_idle])
            arrays |= dict(
                keys=grouping.keys, order=grouping.order, pieces=grouping.pieces
            )
            sizes |= dict(num_keys=grouping.keys.size)
            length = repeats.piece_length(grouping.keys.size)

        names = ["updated_ids", "updates"] if results.emits else []
        names += [f"new{i}" for i in results.written]
        new = self._launch(
            (gpu_kernels.step, call.routine, layout, length),
            given.ids.size,
            sizes | more_sizes,
            arrays | more_arrays,
            dict(zip(names, results.types(given, call.row_shape), strict=True)),
            results.aliases(0),
        )
        return results.as_arrays(new)

    def _pool(self, fn: RowFn, given: Arrays, num_bags: int) -> jax.Array:
        if given.offsets is None:
            raise NotLocalError("XLA sums bags of one length in one kernel")
        call = generated.traced(fn, given._replace(weights=None), 1, output=FLOAT)
        arrays, sizes = _routine_operands(call, given, 1)
        arrays["offsets"] = given.offsets.astype(np.int32)
        if is_weighted := given.weights is not None:
            arrays["weights"] = given.weights.astype(FLOAT)
        sums = jax.ShapeDtypeStruct((num_bags, *call.row_shape), FLOAT)
        how = gpu_kernels.sum_bags, call.routine, is_weighted
        sizes["num_bags"] = num_bags
        return self._launch(how, num_bags, sizes, arrays, dict(sums=sums))[0]
