"""Arguments that give a value for each leaf or subtree of the parameters."""

from typing import Any

import jax


def broadcast(prefix: Any, params: Any, name: str) -> Any:
    """The tree of `params`, with the value that `prefix` gives each leaf."""
    try:
        return jax.tree.broadcast(prefix, params)
    except ValueError as error:
        raise ValueError(
            f"{name} is {prefix}, which is no prefix of the parameters' tree "
            f"{jax.tree.structure(params)}. Give one value for each leaf or subtree."
        ) from error


def is_function(choice: Any) -> bool:
    """Tells a function from a tree of choices, which as a module may be callable."""
    return callable(choice) and jax.tree.structure(choice).num_nodes == 1
