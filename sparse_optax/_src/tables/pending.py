"""Treating the gradients that `accumulate` has buffered as part of a row's state."""

import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import trees
from sparse_optax._src.pipeline.accumulate import AccumulateState, every_k_of
from sparse_optax._src.rows import ops
from sparse_optax._src.state import flags
from sparse_optax._src.tables import arguments


class Held(NamedTuple):
    """The gradients that `accumulate` has buffered for one table.

    Where `in_use` is False, the id and value are left over from an earlier step.
    """

    ids: jax.Array
    values: jax.Array
    in_use: jax.Array

    def read(self, ids: jax.Array) -> dict[str, jax.Array]:
        distinct, sums = ops.coalesce(jnp.where(self.in_use, self.ids, -1), self.values)
        positions = _positions(ids, among=distinct)
        return dict(is_listed=positions >= 0, values=ops.gather(sums, positions))

    def without(self, ids: jax.Array) -> "Held":
        is_gone = _positions(self.ids, among=ids) >= 0
        return self._replace(ids=jnp.where(is_gone, -1, self.ids))

    def with_rows(
        self, ids: jax.Array, is_listed: jax.Array, values: jax.Array
    ) -> tuple["Held", jax.Array]:
        """Stores `values` at `ids` where `is_listed`. Counts those that do not fit."""
        is_listed &= ids >= 0
        is_free = self.in_use & (self.ids < 0)
        free = jnp.flatnonzero(is_free, size=len(ids), fill_value=-1).astype(jnp.int32)
        places = jnp.where(is_listed, free[jnp.cumsum(is_listed) - 1], -1)
        new_ids = ops.scatter(self.ids, places, ids)
        new = Held(new_ids, ops.scatter(self.values, places, values), self.in_use)
        return new, jnp.sum(is_listed & (places < 0))

    def renumbered(self, old: tuple[int, ...], new: tuple[int, ...]) -> "Held":
        return self._replace(ids=ids_lib.ravel(ids_lib.unravel(self.ids, old), new))


def _positions(ids: jax.Array, among: jax.Array) -> jax.Array:
    """Returns the position of each of `ids` in `among`, or -1 if it is not there."""
    if not among.size:
        return jnp.full_like(ids, -1)
    order = jnp.argsort(among).astype(jnp.int32)
    positions = order.at[jnp.searchsorted(among[order], ids)].get(mode="clip")
    return jnp.where((among[positions] == ids) & (ids >= 0), positions, -1)


def visited(
    visit: Callable[[str, str, Held], Held],
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    row_dims: arguments.RowDims,
) -> optax.OptState:
    """Replaces `accumulate`'s buffer for each table by `visit(number, name, buffer)`.

    Only tables in `row_dims` are visited. `number` says which `accumulate` it is.
    """
    tables, numbers = trees.by_name(params), itertools.count()

    def on_state(state: AccumulateState) -> AccumulateState:
        number = next(numbers)
        every_k = every_k_of(tx, trees.Shapes.of(params))[number]
        (mini_step,) = jax.tree.leaves(state.mini_step)
        values, new = trees.by_name(state.values), {}
        for name, ids in trees.by_name(state.indices).items():
            if name not in row_dims:
                continue
            axes = tables[name].ndim + 1 - values[name].ndim
            if axes != len(row_dims[name]):
                raise ValueError(
                    f"`accumulate` numbers the rows of {arguments.describe(name)} over "
                    f"{axes} axes. Pass row_axes={axes} for it here too."
                )
            in_use = jnp.arange(len(ids)) < mini_step * (len(ids) // every_k)
            new[name] = visit(str(number), name, Held(ids, values[name], in_use))
        return state._replace(
            indices=trees.changed(lambda name, _: new[name].ids, new, state.indices),
            values=trees.changed(lambda name, _: new[name].values, new, state.values),
        )

    return flags.mapped(on_state, AccumulateState, opt_state)


def without_past_sums(opt_state: optax.OptState) -> optax.OptState:
    """Zeroes `accumulate`'s buffers if they only hold gradients already applied."""

    def clear(state: AccumulateState) -> AccumulateState:
        (mini_step,) = jax.tree.leaves(state.mini_step)
        cleared = jax.tree.map(lambda x: jnp.where(mini_step == 0, 0, x), state.values)
        return state._replace(values=cleared)

    return flags.mapped(clear, AccumulateState, opt_state)
