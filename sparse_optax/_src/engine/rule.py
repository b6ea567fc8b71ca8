"""`Rule`, the base class of an optimizer's maths, and the `Rows` that a rule gets."""

import dataclasses
import itertools
import math
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.rows.shards import Shard


@dataclasses.dataclass(frozen=True)
class Rows:
    """Gathered rows, in float32 or wider, with repeats already summed.

    Attributes:
        gradient: The gradient of each gathered row.
        params: The same rows of the table, if the optimizer reads them.
        shard: The part of each row that this device holds.
        row_axes: How many leading axes of these arrays number the rows.
    """

    gradient: jax.Array
    params: Any
    shard: Shard
    row_axes: int = 1

    def reduce(self, x: jax.Array, how: str) -> jax.Array:
        """Takes the "sum" or "max" of each row, across devices too, with `keepdims`."""
        own = getattr(jnp, how)(x, tuple(range(self.row_axes, x.ndim)), keepdims=True)
        axes = self.shard.column_mesh_axes
        return getattr(jax.lax, f"p{how}")(own, axes) if axes else own

    def sum(self, x: jax.Array) -> jax.Array:
        return self.reduce(x, "sum")

    def mean(self, x: jax.Array) -> jax.Array:
        """Averages each row of `x`, with `keepdims`. A row of width 0 gives 0."""
        parts = [jax.lax.axis_size(axis) for axis in self.shard.column_mesh_axes]
        return self.sum(x) / max(math.prod((*x.shape[self.row_axes :], *parts)), 1)

    def decayed_gradient(self, weight_decay: ArrayLike) -> jax.Array:
        if self.params is None:
            return self.gradient
        return self.gradient + weight_decay * self.params


@dataclasses.dataclass(frozen=True)
class Rule:
    """One step of an algorithm on gathered rows. It is a pytree of hyperparameters.

    A subclass defines `__call__(rows, *slots) -> (update, *slots)`. It knows
    nothing of ids, padding, storage dtypes or devices. A slot with one number
    per row arrives shaped like the result of `rows.mean`.
    """

    __call__: ClassVar[Callable[..., tuple[jax.Array, ...]]]

    def factor(self) -> jax.Array | None:
        """Returns `c` if this rule only multiplies by a scalar `c`, or else None."""
        return None

    def with_arrays(self, dtype: DTypeLike) -> Self:
        """Casts the hyperparameters to `dtype`. Step counters (uint32) stay uint32."""
        is_clock = lambda x: getattr(x, "dtype", None) == jnp.uint32
        convert = lambda x: jnp.asarray(x, jnp.uint32 if is_clock(x) else dtype)
        return jax.tree.map(convert, self)


_RuleType = TypeVar("_RuleType", bound=Rule)


@dataclass_transform(frozen_default=True, field_specifiers=(jax.tree.static,))
def rule(cls: type[_RuleType]) -> type[_RuleType]:
    fields = dataclasses.fields(dataclasses.dataclass(frozen=True)(cls))
    leaves = [x.name for x in fields if not x.metadata.get("static")]
    statics = [x.name for x in fields if x.name not in leaves]
    values = lambda own, names: tuple(getattr(own, name) for name in names)

    def unflatten(kept: tuple, children: tuple) -> _RuleType:
        return cls(**dict(zip((*statics, *leaves), (*kept, *children), strict=True)))

    # Avoid `register_dataclass`: it makes the tree structures of two classes equal if
    # they have the same number of fields, so a trace cache would confuse two rules.
    flatten = lambda own: (values(own, leaves), values(own, statics))
    jax.tree_util.register_pytree_node(cls, flatten, unflatten)
    return cls


@rule
class Identity(Rule):
    """Returns the gradient as the update. The engine still sums repeats and rounds."""

    def __call__(self, rows: Rows) -> tuple[jax.Array]:
        return (rows.gradient,)


@rule
class InSequence(Rule):
    """Runs `rules` in order, each with the previous rule's update as its gradient."""

    rules: tuple[Rule, ...]
    slot_counts: tuple[int, ...] = jax.tree.static()
    reads_table: tuple[bool, ...] = jax.tree.static()

    def __call__(self, rows: Rows, *slots: jax.Array) -> tuple:
        update, old, new = rows.gradient, iter(slots), []
        each = zip(self.rules, self.slot_counts, self.reads_table, strict=True)
        for own, count, reads in each:
            params = rows.params if reads else None
            given = dataclasses.replace(rows, gradient=update, params=params)
            update, *own_slots = own(given, *itertools.islice(old, count))
            new += own_slots
        return update, *new
