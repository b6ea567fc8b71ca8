"""`flax.serialization` for a `TrainState`. Orbax needs nothing but the pytree."""

import functools
import importlib
import importlib.util
from typing import Any

import jax

from sparse_optax._src.base.aliases import PyTree, TreeDef
from sparse_optax._src.train import tripwire

STORED_PARAMS = "stored_params"


@functools.cache
def register_with_flax(cls: type) -> None:
    if importlib.util.find_spec("flax") is None:
        return
    flax: Any = importlib.import_module("flax.serialization")

    def fields_of(state: PyTree) -> tuple[dict[str, PyTree], TreeDef]:
        pairs, structure = jax.tree.flatten_with_path(state, lambda x: x is not state)
        return {path[0].name: x for path, x in pairs}, structure

    def save(state: PyTree) -> dict[str, PyTree]:
        return flax.to_state_dict(fields_of(state)[0])

    def restore(target: PyTree, saved: dict[str, PyTree]) -> PyTree:
        fields, structure = fields_of(target)
        if STORED_PARAMS in fields.keys() - saved.keys():  # from Flax's TrainState
            dense = {x: getattr(target, x) for x in fields if x != STORED_PARAMS}
            return target.replace(**flax.from_state_dict(dense, saved))
        if STORED_PARAMS in fields and saved["params"].dtype == bool:
            # An older checkpoint has a placeholder where the tripwire belongs.
            saved = saved | {"params": tripwire.fresh(saved["step"])}
        _check_all_read(saved, flax.to_state_dict(fields), "")
        restored = flax.from_state_dict(fields, saved)
        return structure.unflatten(restored[name] for name in fields)

    flax.register_serialization_state(cls, save, restore)


def _check_all_read(saved: object, target: object, path: str) -> None:
    """Raises if missed steps would be lost, as Flax drops keys that `target` lacks."""
    for key, own in saved.items() if isinstance(saved, dict) else ():
        if isinstance(target, dict) and key in target:
            _check_all_read(own, target[key], f"{path}/{key}")
        elif "/missed" in path or key == STORED_PARAMS:
            raise ValueError(
                f"The checkpoint has '{path}/{key}', which this TrainState lacks. "
                "Restore it into a state with the optimizer and the `tables` that it "
                "was saved with, and `replace` those afterwards."
            )
