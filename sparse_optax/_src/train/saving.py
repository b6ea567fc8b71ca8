"""What is particular to restoring a `TrainState` with `flax.serialization`."""

from collections.abc import Callable

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.train import flattening


def restore(filled: Callable, target: PyTree, saved: dict[str, PyTree]) -> PyTree:
    if "vocabularies" in saved and "vocabularies" not in target._present_names:
        raise ValueError(
            "The checkpoint has keyed tables, whose rows mean nothing without their "
            "keys. Restore it into a state that was created with the same `keyed=`."
        )
    if "stored_params" not in saved:
        return filled(target, saved)
    with flattening.our_jit():  # such files hold rows that are still waiting
        return filled(target, saved | dict(params=saved["stored_params"]))
