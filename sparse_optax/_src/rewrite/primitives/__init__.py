"""The interpreter's evaluators for each primitive, in the order they are tried."""

from sparse_optax._src.rewrite.interpreter import Evaluator
from sparse_optax._src.rewrite.primitives import (
    arithmetic,
    bags,
    control_flow,
    conversions,
    indexing,
    linear,
    loops,
    one_hot_products,
    reductions,
    spmd,
    writes,
)

_MODULES = (
    arithmetic,
    control_flow,
    conversions,
    bags,
    indexing,
    one_hot_products,
    reductions,
    spmd,
    writes,
    loops,
    linear,  # last, since the others are quicker where they apply
)
EVALUATORS: dict[str, list[Evaluator]] = {
    name: [module.EVALUATORS[name] for module in _MODULES if name in module.EVALUATORS]
    for module in _MODULES
    for name in module.EVALUATORS
}
