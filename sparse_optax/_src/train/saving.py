"""Registers `TrainState` with `flax.serialization`. Orbax needs no registration."""

import importlib
import importlib.util
from typing import Any

import jax

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.once import once
from sparse_optax._src.train import flattening


@once
def register_with_flax(cls: type) -> None:
    if importlib.util.find_spec("flax") is None:
        return
    flax: Any = importlib.import_module("flax.serialization")

    def fields_of(state: PyTree) -> dict[str, PyTree]:
        pairs = jax.tree.leaves_with_path(state, lambda x: x is not state)
        return {path[0].name: x for path, x in pairs}

    def filled(target: PyTree, saved: dict[str, PyTree]) -> PyTree:
        restored = flax.from_state_dict(fields := fields_of(target), saved)
        structure = jax.tree.structure(target, lambda x: x is not target)
        return structure.unflatten(restored[name] for name in fields)

    def restore(target: PyTree, saved: dict[str, PyTree]) -> PyTree:
        if "stored_params" not in saved:
            return filled(target, saved)
        # A file with "stored_params" holds rows that have not caught up. Under
        # `our_jit`, a state flattens and unflattens in that same stored form.
        with flattening.our_jit():
            return filled(target, saved | dict(params=saved["stored_params"]))

    save = lambda state: flax.to_state_dict(fields_of(state))
    flax.register_serialization_state(cls, save, restore)
