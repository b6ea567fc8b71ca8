"""The tables that a `TrainState` keeps as 8-bit codes.

Such a table is *closed* if the stored parameters have a `Coded` for it, as they do
between steps. Under our `jit` it is *open*: they have a float32 array, which
`sparsify/recoding.py` then keeps from being computed. So optimizers and lookups are
written for float tables only.
"""

import contextvars
import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping
from typing import Any, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax.typing import ArrayLike

from sparse_optax._src.base import dtypes, trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree, TreeDef
from sparse_optax._src.quantized import coded as coded_lib
from sparse_optax._src.quantized.coded import Coded, is_coded
from sparse_optax._src.quantized.table import QuantizedTable
from sparse_optax._src.sparse.sparse_grad import is_sparse
from sparse_optax._src.sparsify import recoding
from sparse_optax._src.tables.arguments import describe
from sparse_optax._src.train import starting

are_open = contextvars.ContextVar("sparse_optax_tables_are_open", default=False)
_INT8 = "int8", jnp.int8, np.int8
_PLACEMENTS = jax.NamedSharding | jax.P
_T = TypeVar("_T")


def _is_table(x: object) -> bool:
    return is_coded(x) or is_sparse(x)


def as_codes(params: optax.Params) -> optax.Params:
    """Puts the codes in place of each closed table, for its shape and sharding."""
    return trees.map_nodes(lambda x: x.codes, Coded, params)


def as_types(params: optax.Params) -> optax.Params:
    """Puts the shape and dtype of the open table in place of each closed one."""
    as_type = lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype)
    return trees.map_nodes(as_type, Coded, params)


def tables_of_leaves(params: optax.Params) -> dict[str, str]:
    """Maps the name of each leaf that has rows to the name of its parameter."""
    return {
        trees.name_of(path + rest): trees.name_of(path)
        for path, node in jax.tree.leaves_with_path(params, is_coded)
        for rest, x in jax.tree.leaves_with_path(node)
        if jnp.ndim(x)
    }


@dataclasses.dataclass(frozen=True)
class Storage:
    """Which tables are int8.

    Attributes:
        int8: Each such table's name, with the name of the dtype that it is shown in.
        structure: That of the open parameters.
    """

    int8: tuple[tuple[str, str], ...] = ()
    structure: TreeDef = dataclasses.field(default=None, compare=False, repr=False)

    def __bool__(self) -> bool:
        return bool(self.int8)

    @classmethod
    def of(cls, storage: PrefixTree, params: optax.Params, tables: Collection) -> Self:
        """Reads the argument `storage=`. `tables` has the names of the tables."""
        if trees.nodes(QuantizedTable, params):
            raise ValueError(
                "`params` has a QuantizedTable. To train it, pass its dequantize()."
            )
        arrays, names = trees.by_name(params), set[str]()
        for prefix, kind in trees.by_name(storage).items():
            if not (isinstance(kind, str | type | np.dtype) and kind in _INT8):
                raise ValueError(
                    f"`storage` must hold 'int8' or None, but has {kind!r:.60}. For a "
                    "table of 16 bits, cast it."
                )
            names.update(_chosen(prefix, arrays, tables))
        own = ((k, jnp.result_type(x).name) for k, x in arrays.items() if k in names)
        return cls(tuple(own), jax.tree.structure(params))

    @functools.cached_property
    def dtypes(self) -> dict[str, str]:
        return dict(self.int8)

    def tables_in(self, params: optax.Params) -> dict[str, Any]:
        found: dict[str, Any] = {}
        self.changed(found.setdefault, params)
        return found

    def closed_in(self, params: optax.Params) -> dict[str, Coded]:
        tables = self.tables_in(params).items()
        return {k: coded_lib.checked(x, describe(k)) for k, x in tables if is_coded(x)}

    def changed(self, change: Callable[[str, Any], Any], tree: PyTree) -> PyTree:
        """Replaces each int8 table, or its gradient, with `change(name, table)`."""

        def visit(path: tuple, x: Any) -> Any:
            name = trees.name_of(path)
            return change(name, x) if name in self.dtypes else x

        return jax.tree.map_with_path(visit, tree, is_leaf=_is_table) if self else tree

    def opened(self, tree: PyTree) -> PyTree:
        """Makes the tables float32, in the parameters or in their gradients."""
        return self.changed(lambda name, x: _as(name, x, "float32"), tree)

    def shown(self, params: optax.Params) -> optax.Params:
        """Returns `params` with each table in its own dtype, or a description of it."""

        def change(name: str, x: Any) -> Any:
            array = x.codes if is_coded(x) else x
            if isinstance(array, jax.ShapeDtypeStruct):
                return array.update(dtype=jnp.dtype(self.dtypes[name]))
            return _as(name, x, self.dtypes[name]) if trees.is_array(array) else array

        return self.changed(change, params)

    def closed(self, params: optax.Params, counters: Mapping) -> optax.Params:
        """Encodes the tables that are open. `counters` has each one's last counter."""
        encoded = lambda k, x: x if is_coded(x) else coded_lib.encoded(x, counters[k])
        return self.changed(encoded, params)

    def first(self, params: optax.Params) -> optax.Params:
        """Like `taken`, but rounds to nearest, as is best for a first value."""
        if are_open.get():
            return params
        start = lambda k, x: coded_lib.nearest(x, coded_lib.first_counter(k, 0))
        return self.changed(start, params)

    def counters(self, params: optax.Params, step: ArrayLike) -> dict[str, jax.Array]:
        """Returns the closed tables' counters, and makes new ones for the others."""
        tables = self.tables_in(params).items()
        known = {k: x.counter for k, x in tables if is_coded(x)}
        return {
            k: known[k] if k in known else coded_lib.first_counter(k, step)
            for k in self.dtypes
        }

    def taken(self, new: optax.Params, old: PyTree, step: ArrayLike) -> optax.Params:
        """Returns the user's parameters `new` as they are stored, in place of `old`."""
        tables = self.tables_in(new)
        for name in self.dtypes:
            if len(getattr(tables.get(name), "shape", ())) < 2:
                raise ValueError(
                    f"The state stores {describe(name)} as int8, but the new `params` "
                    "have no such matrix. Make a new state with `from_dense`."
                )
        if are_open.get():
            return self.opened(new)
        return self.closed(new, self.counters(old, step))

    def calling(
        self, fn: Callable[[PyTree], tuple[PyTree, _T]], params: optax.Params
    ) -> tuple[optax.Params, _T]:
        """Returns `fn(opened(params))`, with its first result closed again.

        Only the rows that `fn` reads are decoded, and those that it writes encoded.
        """
        if not (tables := self.closed_in(params)):
            return fn(params)

        def on_floats(floats: dict[str, jax.Array]) -> tuple:
            new, rest = fn(self.changed(floats.get, params))
            return (new, rest), self.tables_in(new)

        new, rest = recoding.call(on_floats, tables)
        counters = {name: x.counter for name, x in tables.items()}
        return self.closed(new, counters), trees.map_nodes(Coded.dense, Coded, rest)

    def described(self, params: PyTree) -> PyTree:
        """Fits `params`, which hold shapes or shardings, to open or closed tables."""
        is_open = are_open.get()

        def change(_: str, x: Any) -> Any:
            if is_coded(x):
                return x.codes if is_open and isinstance(x.codes, _PLACEMENTS) else x
            if is_open or not isinstance(x, _PLACEMENTS | jax.ShapeDtypeStruct):
                return x
            if isinstance(x, _PLACEMENTS):
                return Coded(x, starting.leading(x, 1), starting.leading(x, 0))
            cut = lambda axes, dtype: jax.ShapeDtypeStruct(
                x.shape[:axes], dtype, sharding=starting.leading(x.sharding, axes)
            )
            axes = x.ndim - 2, x.ndim - 1, x.ndim
            return Coded(*map(cut, axes[::-1], (jnp.int8, jnp.float32, jnp.uint32)))

        # Flax's `get_sharding` puts a sharding in place of a table's box.
        leaves = jax.tree.leaves(params, is_coded)
        if not is_open and all(isinstance(x, _PLACEMENTS) for x in leaves):
            like = self.structure.unflatten([0] * self.structure.num_leaves)
            params = jax.tree.broadcast(params, like)
        return self.changed(change, params)


def _as(name: str, table: Any, dtype: str) -> Any:
    if is_coded(table):
        return coded_lib.whole(coded_lib.checked(table, describe(name)), dtype)
    return table if table.dtype == dtype else table.astype(dtype)


def _chosen(prefix: str, arrays: Mapping[str, Any], tables: Collection) -> list[str]:
    """Returns the leaves that "int8" at `prefix` means: its one leaf, or its tables."""
    below = [x for x in arrays if not prefix or f"{x}/".startswith(f"{prefix}/")]
    if not below:
        raise ValueError(
            f"`storage` has 'int8' at '{prefix}', but the parameters are "
            f"{list(arrays)[:8]}. Give a tree like the parameters."
        )
    # A scale for each number would make a table larger.
    is_wide = lambda name: jnp.size(arrays[name]) > jnp.shape(arrays[name])[0]
    names = [x for x in below if len(below) == 1 or (x in tables and is_wide(x))]
    if not names:
        raise ValueError(
            f"`storage` has 'int8' for {below[:8]}, but none of them looks like a "
            "table. Give a tree like the parameters, with 'int8' at each table."
        )
    for name in names:
        shape, dtype = jnp.shape(arrays[name]), jnp.result_type(arrays[name])
        if len(shape) != 2 or not all(shape) or not dtypes.is_float(dtype):
            raise ValueError(
                f"`storage`: {describe(name)} is {dtype} of shape {shape}, but only a "
                "matrix of floats can be int8. Give a tree with None for this leaf."
            )
    return names
