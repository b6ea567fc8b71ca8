"""The interpreter's evaluators for each primitive, in the order in which they try."""

from sparse_optax._src.autodiff.interpreter import Evaluator
from sparse_optax._src.autodiff.primitives import (
    arithmetic,
    control_flow,
    conversions,
    indexing,
    linear,
    reductions,
    spmd,
    writes,
)

_MODULES = (
    arithmetic,
    control_flow,
    conversions,
    indexing,
    reductions,
    spmd,
    writes,
    linear,
)
EVALUATORS: dict[str, list[Evaluator]] = {
    name: [module.EVALUATORS[name] for module in _MODULES if name in module.EVALUATORS]
    for module in _MODULES
    for name in module.EVALUATORS
}
