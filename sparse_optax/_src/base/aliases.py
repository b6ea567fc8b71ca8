"""Names for the types that all parts of the library pass around.

For parameters, gradients and optimizer states we use optax's own aliases.
"""

from typing import Any, Protocol, TypeAlias

import numpy as np

# An alias of `Any` checks nothing. Its name only tells the reader what to expect.
PyTree: TypeAlias = Any
# A tree with one value for each leaf or subtree of the parameters.
PrefixTree: TypeAlias = Any
# A `jax.tree_util.PyTreeDef`, whose own annotation mypy cannot read.
TreeDef: TypeAlias = Any
# The length of an axis: an int, or a symbolic dimension in an exported program.
Size: TypeAlias = Any
# Ids as a user may give them: an array, nested lists, or a dataframe or its column.
IdsLike: TypeAlias = Any

Shape: TypeAlias = tuple[int, ...]


class Shaped(Protocol):
    """Anything with a shape and a dtype: an array, an aval or a sparse gradient."""

    @property
    def shape(self) -> Shape: ...

    @property
    def dtype(self) -> np.dtype: ...
