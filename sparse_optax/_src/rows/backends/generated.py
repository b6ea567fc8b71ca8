"""What the two back ends that compile routines, `native` and `ptx`, have in common."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows.arrays import Arrays, Listing, Mapped, RowFn
from sparse_optax._src.rows.backends import xla
from sparse_optax._src.rows.compiler import instructions
from sparse_optax._src.rows.programs import routine
from sparse_optax._src.rows.programs.program import NotLocalError

FLOAT = np.dtype(np.float32)


def like(x: jax.Array) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(x.shape, x.dtype)


def _widened(x: jax.Array) -> jax.Array:
    return x.astype(instructions.held_as(x.dtype))


def _as_word(x: jax.Array) -> jax.Array:
    x = _widened(jnp.asarray(x).reshape(()))
    if x.dtype == bool:
        return x.astype(jnp.uint32)
    return jax.lax.bitcast_convert_type(x, jnp.uint32)


class RoutineCall(NamedTuple):
    routine: routine.Routine
    scalars: jax.Array
    vectors: list[jax.Array]
    row_shape: tuple[int, ...]


def traced(
    fn: RowFn,
    given: Arrays,
    row_axes: int,
    written: range = range(0),
    output: np.dtype | None = None,
    accumulates: bool = False,
) -> RoutineCall:
    """Runs `routine.trace`, and packs the shared arrays. May raise `NotLocalError`."""
    for x in jax.tree.leaves((given.values, given.stored)):
        if x.dtype.itemsize not in (2, 4) and not dtypes.is_8_bit_integer(x.dtype):
            raise NotLocalError(x.dtype)
    own, shared, row_shape = routine.trace(
        fn, given, row_axes, written, output, accumulates
    )
    scalars = [_as_word(shared[i]) for i in own.program.shared_by("shared")]
    vectors = [_widened(shared[i]) for i in own.program.shared_by("take")]
    # Pass a dummy if there are no scalars: with an empty operand, XLA can lose a call's
    # attributes.
    return RoutineCall(own, jnp.hstack(scalars or [np.uint32(0)]), vectors, row_shape)


class StepResults(NamedTuple):
    """The results of a step's kernel: ids and updates if `emits`, then stored arrays.

    Attributes:
        written: The indices in `Arrays.stored` of the arrays that are written in place.
    """

    emits: bool
    has_table: bool
    written: range

    @classmethod
    def of(cls, given: Arrays, wanted: Arrays) -> "StepResults":
        first_slot = len(given.stored) - len(given.slots)
        written = range(
            0 if wanted.table else first_slot, first_slot + len(wanted.slots)
        )
        return cls(bool(wanted.ids or wanted.values), bool(wanted.table), written)

    @property
    def output(self) -> np.dtype | None:
        return FLOAT if self.emits else None

    def types(self, given: Arrays, row_shape: tuple) -> list[jax.ShapeDtypeStruct]:
        updates = jax.ShapeDtypeStruct(given.ids.shape + row_shape, FLOAT)
        emitted = [like(given.ids), updates] if self.emits else []
        return emitted + [like(given.stored[i]) for i in self.written]

    def aliases(self, first_stored: int) -> dict[int, int]:
        """Returns `input_output_aliases`, if `stored[0]` is operand `first_stored`."""
        return {first_stored + x: i for i, x in enumerate(self.written, 2 * self.emits)}

    def as_arrays(self, results: Sequence[jax.Array]) -> Arrays:
        ids, values, *stored = results if self.emits else (None, None, *results)
        table = stored.pop(0) if self.has_table else None
        return Arrays(table, tuple(stored), ids, values)


class GeneratedKernels(xla.Kernels):
    """The base of the back ends that generate code.

    If a subclass's `_step` or `_pool` raises `NotLocalError`, plain JAX does the work.
    """

    def _step(
        self, fn: RowFn, given: Arrays, wanted: Arrays, listing: Listing, row_axes: int
    ) -> Arrays:
        raise NotImplementedError

    def _pool(self, fn: RowFn, given: Arrays, num_bags: int) -> jax.Array:
        raise NotImplementedError

    def pool(self, fn: RowFn, given: Arrays) -> jax.Array:
        num_bags = len(given.ids if given.offsets is None else given.offsets)
        try:
            is_float = dtypes.is_float(Mapped(fn, given).type().dtype)
            if not (is_float and given.ids.size and num_bags):
                raise NotLocalError("integers, or nothing to sum")
            return self._pool(fn, given, num_bags)
        except NotLocalError:
            return super().pool(fn, given)

    def coalesce(self, given: Arrays) -> tuple[jax.Array, jax.Array]:
        gradient = given._replace(table=None, slots=(), keys=None, scalars=())
        wanted = Arrays(ids=True, values=True)
        sums = self.run_in_one_pass(xla.added, gradient, wanted, Listing(), 1)
        return (sums.ids, sums.values) if sums else super().coalesce(given)

    def run_in_one_pass(
        self, fn: RowFn, given: Arrays, wanted: Arrays, listing: Listing, row_axes: int
    ) -> Arrays | None:
        if not dtypes.is_float(given.values.dtype):
            return None
        try:
            return self._step(fn, given, wanted, listing, row_axes)
        except NotLocalError:
            return None
