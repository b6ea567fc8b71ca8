"""The interpreter's rules, by the name of their primitive."""

from sparse_optax._src.autodiff.interpreter import Rule
from sparse_optax._src.autodiff.rules import (
    arithmetic,
    control_flow,
    conversions,
    indexing,
    reductions,
    spmd,
)

RULES: dict[str, Rule] = {
    **arithmetic.RULES,
    **control_flow.RULES,
    **conversions.RULES,
    **indexing.RULES,
    **reductions.RULES,
    **spmd.RULES,
}
