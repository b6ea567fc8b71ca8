"""What is particular to restoring a `TrainState` with `flax.serialization`."""

from collections.abc import Callable

import jax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.quantized.coded import Coded
from sparse_optax._src.train import flattening


def restore(filled: Callable, target: PyTree, saved: dict[str, PyTree]) -> PyTree:
    if "vocabularies" in saved and "vocabularies" not in target._present_names:
        raise ValueError(
            "The checkpoint has keyed tables, whose rows mean nothing without their "
            "keys. Restore it into a state that was created with the same `keyed=`."
        )
    _check_storage(target, saved.get("params"))
    if "stored_params" not in saved:
        return filled(target, saved)
    with flattening.our_jit():  # such files hold rows that are still waiting
        return filled(target, saved | dict(params=saved["stored_params"]))


def _check_storage(target: PyTree, saved: PyTree) -> None:
    """Raises unless `target` and the `saved` parameters have the same int8 tables."""
    is_coded = lambda x: isinstance(x, dict) and x.keys() == {*Coded._fields}
    pairs = jax.tree.leaves_with_path(saved, is_coded)
    found = [trees.name_of(path) for path, x in pairs if is_coded(x)]
    # Count them, since Flax may spell a path otherwise than JAX does.
    if len(found) != len(own := list(target.tables.storage.dtypes)):
        raise ValueError(
            f"The checkpoint's int8 tables are {found}, but the state's are {own}. "
            "Restore it into a state with the same `storage=`. To change that, then "
            "give the result of `to_dense()` to `from_dense`."
        )
