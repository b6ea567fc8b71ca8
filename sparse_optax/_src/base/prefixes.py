"""Arguments that give a value for each leaf or subtree of the parameters."""

import jax

from sparse_optax._src.base.aliases import PrefixTree, PyTree


def broadcast(prefix: PrefixTree, params: PyTree, name: str) -> PyTree:
    """Expands `prefix` to a tree like `params`, with one value for each leaf."""
    try:
        return jax.tree.broadcast(prefix, params)
    except ValueError as error:
        raise ValueError(
            f"{name} is {prefix}, which is no prefix of the parameters' tree "
            f"{jax.tree.structure(params)}. Give one value for each leaf or subtree."
        ) from error


def is_function(choice: object) -> bool:
    """Whether `choice` is a plain function, and not a callable pytree (a module)."""
    return callable(choice) and jax.tree.structure(choice).num_nodes == 1
