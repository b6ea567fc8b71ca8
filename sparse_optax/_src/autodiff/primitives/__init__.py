"""The interpreter's evaluators, by the name of their primitive."""

from sparse_optax._src.autodiff.interpreter import Evaluator
from sparse_optax._src.autodiff.primitives import (
    arithmetic,
    control_flow,
    conversions,
    indexing,
    reductions,
    spmd,
)

EVALUATORS: dict[str, Evaluator] = {
    **arithmetic.EVALUATORS,
    **control_flow.EVALUATORS,
    **conversions.EVALUATORS,
    **indexing.EVALUATORS,
    **reductions.EVALUATORS,
    **spmd.EVALUATORS,
}
