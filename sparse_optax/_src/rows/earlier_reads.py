"""Making a write wait for what one of our functions has read from the same array.

XLA would else copy the array; see `order`. A note that is lost changes no result.
"""

import weakref
from typing import Any, TypeVar

import jax

from sparse_optax._src.base import jax_internals
from sparse_optax._src.rows import order

Result = TypeVar("Result")
# By the identity of each live array, its traces and weak references to their results.
_READS: dict[int, list[tuple[Any, weakref.ref]]] = {}


def noted(array: Any, results: Result) -> Result:
    """`results`, once it is noted that they were read from `array`."""
    if jax_internals.is_traced(array):
        if id(array) not in _READS:
            weakref.finalize(array, _READS.pop, id(array))
        trace, reads = jax_internals.current_trace(), _READS.setdefault(id(array), [])
        traced = filter(jax_internals.is_traced, jax.tree.leaves(results))
        reads += [(trace, weakref.ref(x)) for x in traced]
    return results


def awaited_by(ids: jax.Array, array: Any) -> jax.Array:
    """The same `ids`, which now depend on the reads of `array`."""
    trace, noted_reads = jax_internals.current_trace(), _READS.get(id(array), ())
    reads = (reference() for own, reference in noted_reads if own == trace)
    return order.after(ids, *(x for x in reads if x is not None))
