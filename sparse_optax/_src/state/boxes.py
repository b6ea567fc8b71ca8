"""Flax's *boxes*, which wrap a parameter and name a mesh axis for each of its axes.

A `tree.map` over parameters copies those names to the state. For state of another
shape, such as one number per row, the names have to be cut to fit. Flax is optional, so
boxes are recognized by their attributes.
"""

from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PyTree

_NNX_FIELDS = ("out_sharding", "optimizer_sharding", "sharding_names")
_AxisNames = Sequence | jax.P | jax.NamedSharding


def _is_variable(node: object) -> bool:
    return hasattr(type(node), "get_metadata")


def _axis_names(node: PyTree) -> dict[str, _AxisNames]:
    """Returns the fields of a Flax box that name mesh axes, or {} for other nodes."""
    if hasattr(type(node), "replace_boxed") and hasattr(node, "names"):  # Linen
        return {"names": node.names}
    if _is_variable(node):
        metadata = node.get_metadata()
        return {name: metadata[name] for name in _NNX_FIELDS if metadata.get(name)}
    return {}


def _cut(names: _AxisNames, is_shared: list[bool]) -> _AxisNames:
    if isinstance(names, jax.NamedSharding):
        return names.update(spec=_cut(names.spec, is_shared))
    kept = [name if ok else None for name, ok in zip(names, is_shared, strict=False)]
    return jax.P(*kept) if isinstance(names, jax.P) else tuple(kept)


def fitted(state: PyTree, params: optax.Params) -> PyTree:
    """Removes from `state`'s Flax boxes the names of axes that differ in `params`."""

    def fit(param: PyTree, node: PyTree) -> PyTree:
        fields, arrays = _axis_names(param), jax.tree.leaves((param, node))
        if not (fields and arrays):
            return node
        whole = jnp.shape(arrays[0])
        shape = jnp.shape(arrays[1]) if len(arrays) > 1 else ()
        if shape == whole:
            return node
        is_shared = [a == b for a, b in zip(shape, whole, strict=False)]
        return node.replace(**{k: _cut(v, is_shared) for k, v in fields.items()})

    return jax.tree.map(fit, params, state, is_leaf=lambda x: bool(_axis_names(x)))


def with_params(params: optax.Params, new: Mapping[str, object]) -> optax.Params:
    # An NNX module may hold one variable at several paths, of which `new` names one.
    shared = {
        id(node): new[trees.name_of(path)]
        for path, node in jax.tree.leaves_with_path(params, is_leaf=_is_variable)
        if _is_variable(node) and trees.name_of(path) in new
    }

    def replace(path: tuple, node: object) -> object:
        if _is_variable(node):
            return jax.tree.map(lambda old: shared.get(id(node), old), node)
        return new.get(trees.name_of(path), node)

    return jax.tree.map_with_path(replace, params, is_leaf=_is_variable)


def for_each_param(make: Callable, params: optax.Params, *others: PyTree) -> PyTree:
    """Like `tree.map`, but Flax's boxes drop the names of axes that a result lacks."""
    return fitted(jax.tree.map(make, params, *others), params)
