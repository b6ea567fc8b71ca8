"""Registering a pytree class with `flax.serialization`. Orbax needs no registration."""

import importlib
import importlib.util
from collections.abc import Callable
from typing import Any

import jax

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.once import once


@once
def register_with_flax(cls: type, around: Callable | None = None) -> None:
    """Saves the children of `cls` by their names, if Flax is installed.

    A restore goes through `around(restore, target, saved)`, if that is given.
    """
    if importlib.util.find_spec("flax") is None:
        return
    flax: Any = importlib.import_module("flax.serialization")

    def fields_of(node: PyTree) -> dict[str, PyTree]:
        pairs = jax.tree.leaves_with_path(node, lambda x: x is not node)
        return {path[0].name: x for path, x in pairs}

    def filled(target: PyTree, saved: dict[str, PyTree]) -> PyTree:
        restored = flax.from_state_dict(fields := fields_of(target), saved)
        structure = jax.tree.structure(target, lambda x: x is not target)
        return structure.unflatten(restored[name] for name in fields)

    restore = (lambda *given: around(filled, *given)) if around else filled
    save = lambda node: flax.to_state_dict(fields_of(node))
    flax.register_serialization_state(cls, save, restore)
