"""Recording where this library reads an array, so that a later write can wait for it.

If a write does not wait for a read, XLA may copy the array (see `order.py`). So a read
that goes unrecorded can make a step slow, but never wrong.
"""

import weakref
from typing import TypeVar

import jax

from sparse_optax._src.base import jax_internals
from sparse_optax._src.rows import order

Result = TypeVar("Result")
# Maps `id(array)` to its reads: pairs of a trace and a weak reference to what was read.
_READS: dict[int, list[tuple[object, weakref.ref]]] = {}


def noted(array: object, results: Result) -> Result:
    """Records that `results` were read from `array`, and returns them."""
    if jax_internals.is_traced(array):
        if id(array) not in _READS:
            weakref.finalize(array, _READS.pop, id(array))
        trace, reads = jax_internals.current_trace(), _READS.setdefault(id(array), [])
        traced = filter(jax_internals.is_traced, jax.tree.leaves(results))
        reads += [(trace, weakref.ref(x)) for x in traced]
    return results


def awaited_by(ids: jax.Array, array: object) -> jax.Array:
    """Returns `ids`, made to depend on this trace's recorded reads of `array`."""
    trace, noted_reads = jax_internals.current_trace(), _READS.get(id(array), ())
    reads = (reference() for own, reference in noted_reads if own == trace)
    return order.after(ids, *(x for x in reads if x is not None))
