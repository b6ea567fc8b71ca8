"""Deciding which parameters are tables. Only a table can be stepped by rows."""

import dataclasses
import math
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import dtypes, trees, warning
from sparse_optax._src.base.aliases import PrefixTree
from sparse_optax._src.base.ids import MAX_ROWS
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.train.storage import Storage

# A matrix is guessed to be a table if it has `_TALL` times more rows than columns, and
# a vector if it has `_LONG` elements.
_TALL, _LONG = 8, 2**14


@dataclasses.dataclass(frozen=True)
class Choices:
    """Holds `storage=`, and the leaves marked True or False in `tables=`."""

    tables: frozenset[str] = frozenset()
    dense: frozenset[str] = frozenset()
    storage: Storage = Storage()  # noqa: RUF009

    @classmethod
    def of(cls, tables: PrefixTree, params: optax.Params) -> Self:
        if isinstance(tables, cls):
            return tables
        if tables is None:
            return cls()
        tables = tables(params) if trees.is_function(tables) else tables
        for flag in jax.tree.leaves(tables):
            if not isinstance(flag, bool | np.bool_):
                raise TypeError(
                    f"`tables` must hold True, False or None, but has {flag!r}."
                )
        mark = lambda x: "guess" if x is None else bool(x)
        tables = jax.tree.map(mark, tables, is_leaf=lambda x: x is None)
        said = trees.by_name(trees.broadcast_prefix(tables, params, "`tables`"))
        having = lambda flag: frozenset(name for name, x in said.items() if x is flag)
        return cls(having(True), having(False))

    def stored_as(self, storage: PrefixTree, params: optax.Params) -> Self:
        if storage is None:
            return self
        own = Storage.of(storage, params, self.tables_in(params))
        return dataclasses.replace(self, storage=own)

    def tables_in(self, params: optax.Params) -> dict[str, jax.Array]:
        marked = self.tables | self.storage.dtypes.keys()
        return {
            name: x
            for name, x in trees.by_name(params).items()
            if _may_be_table(x)
            and name not in self.dense
            and (name in marked or _looks_like_table(name, x.shape))
        }


def _may_be_table(x: Any) -> bool:
    if not (dtypes.is_float(getattr(x, "dtype", None)) and jnp.ndim(x) and x.size):
        return False
    return math.prod(waiting.vector_dims(x.shape)) <= MAX_ROWS


def _looks_like_table(name: str, shape: tuple[int, ...]) -> bool:
    last = name.rpartition("/")[2].lower()
    if len(shape) == 1:
        return shape[0] >= _LONG
    axis = int(np.argmax(shape[:-1]))
    if math.prod(shape[: axis + 1]) < warning.MANY_ROWS or last == "kernel":
        return False
    return "embed" in last or shape[axis] >= _TALL * math.prod(shape[axis + 1 :])
