"""The names of JAX's primitives, grouped by how our analyses treat them.

A primitive that is in no group is unknown, and its operands are made dense.
"""

import numpy as np

JOINT_CALL = "sparse_optax_joint"  # see `rows/joint.py`
CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr", JOINT_CALL)
CHECKPOINTS = ("checkpoint", "remat2")
CUSTOM_DERIVATIVES = ("custom_jvp_call", "custom_vjp_call")
INLINED = (*CALLS, *CHECKPOINTS)

# Identities change where an array is kept or what it is called, but not its values.
IDENTITIES = ("copy", "device_put", "name", "pvary", "reshard", "sharding_constraint")
CASTS = (*IDENTITIES, "convert_element_type")

# These only add, drop or merge axes.
RESHAPES = ("broadcast_in_dim", "reshape", "squeeze")

_ELEMENTWISE = """
    abs acos acosh acospi add add_any and asin asinh asinpi atan atan2 atan2pi atanh
    atanpi bessel_i0e bessel_i1e cbrt ceil clamp clz complex conj cos cosh cospi digamma
    div eq eq_to erf erf_inv erfc exp exp2 exp2m1 expm1 floor fma fmuladd ge gt igamma
    igamma_grad_a igammac imag integer_pow is_finite le le_to lgamma log log1p log2
    log2p1 logistic lt lt_to max min mul mulhi ne neg nextafter not one_minus_square or
    polygamma population_count pow real reduce_precision regularized_incomplete_beta rem
    round rsqrt select_n shift_left shift_right_arithmetic shift_right_logical sign sin
    sinh sinpi sqrt square stop_gradient sub tan tanh tanpi xor zeta
""".split()  # noqa: SIM905
ELEMENTWISE = frozenset((*_ELEMENTWISE, *CASTS))

REDUCTIONS = (
    *("argmax", "argmin", "reduce_and", "reduce_max", "reduce_min", "reduce_or"),
    *("reduce_prod", "reduce_sum", "reduce_xor"),
)

# Primitives that mix elements along one axis, and the parameter that names that axis.
ALONG_ONE_AXIS = {
    **dict.fromkeys(("cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum"), "axis"),
    "sort": "dimension",
    "top_k": "axis",
}

# These keep every axis, but may shift elements along one. See `rowwise.span`.
SHIFTING = (
    *("concatenate", "dynamic_slice", "dynamic_update_slice", "pad", "rev", "slice"),
    "split",
)

# The identity element of each reduction.
NEUTRAL = {
    "dot_general": 0,
    "reduce_and": True,
    "reduce_max": -np.inf,
    "reduce_min": np.inf,
    "reduce_or": False,
    "reduce_prod": 1,
    "reduce_sum": 0,
}

# These compute no new values: each element of a result is an element of an operand.
REARRANGING = (
    *("broadcast_in_dim", "concatenate", "cummax", "cummin", "real", "reduce_and"),
    *("reduce_max", "reduce_min", "reduce_or", "reshape", "rev", "slice", "split"),
    *("squeeze", "stack", "transpose", "unstack", *CASTS, "stop_gradient"),
)

# Primitives that give zero if any operand is zero. We count 0 * NaN as 0 here.
KEEP_ZERO = (
    *("cbrt", "conj", "cumsum", "dot_general", "expm1", "log1p", "mul", "reduce_sum"),
    *("round", "sin"),
)

# These mix many rows of an operand into each element of the result.
CONTRACTIONS = ("dot_general", "conv_general_dilated")

# These take some rows out of an array.
READS = ("gather", "dynamic_slice", "slice")
# These put rows into an array. They are the transposes of `READS`.
WRITES = ("scatter-add", "dynamic_update_slice", "pad")
