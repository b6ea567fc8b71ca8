"""Reading traced programs, whose primitives and parameters differ between releases."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn, TypeVar

from sparse_optax._src.base import jax_internals, warning
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr, Primitive

# The name prefix of *markers*, the primitives that only our interpreter can run.
MARKER_PREFIX = "sparsify_"
# A placeholder for the step of a `TrainState`, which the interpreter fills in.
DEFERRED_STEP = MARKER_PREFIX + "deferred"
# The primitive for `Vocabulary.find` and `insert`. Its last operand holds the keys.
KEY_OPERATION = "sparse_optax_keys"

Value = TypeVar("Value")


def marker(name: str, result_types: Callable) -> Primitive:
    """Defines a primitive that only our interpreter can run. Any other use raises."""

    def refuse(*args: object, **params: object) -> NoReturn:
        raise NotImplementedError(
            "sparsify cannot reach a sparse_optax transformation that the step calls "
            "under vmap, differentiation or a custom derivative. Put `sparsify` on the "
            "function inside that, or use `sparse_optax.grad` and `sparse_optax.chain`."
        )

    return jax_internals.define_primitive(
        name, result_types, run=refuse, lower=refuse, for_jvp=refuse, batch=refuse
    )


def equations(jaxpr: Jaxpr) -> Iterator[Eqn]:
    """Yields every equation of `jaxpr`, and of all jaxprs nested in it."""
    return (inner for eqn in jaxpr.eqns for inner in with_inner(eqn))


def with_inner(eqn: Eqn) -> Iterator[Eqn]:
    yield eqn
    for body in jax_internals.bodies(eqn):
        yield from equations(body)


def walk(
    jaxpr: Jaxpr,
    inputs: Sequence[Value],
    apply: Callable[[Eqn, list[Value]], Sequence[Value]],
    constant: Callable[[Any, Aval], Value],
    *,
    consts: Sequence[Value] | None = None,
    eqns: Sequence[Eqn] | None = None,
) -> list[Value]:
    """Evaluates `jaxpr` on `inputs` of any kind. All our analyses are such walks.

    Args:
        apply: Gives the values of an equation's results, from those of its operands.
        constant: Gives the value of a literal or a constant, from its array and type.
        consts: Values for the program's constants. By default, `constant` makes them.
        eqns: The program's equations, if they are to run in another order.
    """
    jaxpr, arrays = jax_internals.open_up(jaxpr)
    if consts is None:
        consts = list(map(constant, arrays, (var.aval for var in jaxpr.constvars)))
    variables = *jaxpr.constvars, *jaxpr.invars
    env = dict(zip(variables, (*consts, *inputs), strict=True))
    read = lambda x: constant(x.val, x.aval) if is_literal(x) else env[x]
    for eqn in jaxpr.eqns if eqns is None else eqns:
        results = apply(eqn, list(map(read, eqn.invars)))
        env.update(zip(eqn.outvars, results, strict=True))
    return list(map(read, jaxpr.outvars))


def is_literal(atom: object) -> bool:
    return isinstance(atom, jax_internals.Literal)


def has_options(eqn: Eqn) -> bool:
    """Whether an elementwise equation sets a parameter, such as `out_dtype`.

    Such an equation is not the plain function that its primitive names. The exponent
    `y` of `integer_pow` does not count.
    """
    return any(x is not None for name, x in eqn.params.items() if name != "y")


def called_jaxpr(eqn: Eqn) -> Jaxpr:
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def scan_arity(eqn: Eqn) -> tuple[int, int]:
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def manual_axes(eqn: Eqn) -> frozenset[str]:
    return eqn.params.get("newly_manual_axes") or eqn.params["manual_axes"]


def user_line(eqn: Eqn) -> str:
    """Returns the innermost line of the user's own code that led to `eqn`."""
    libraries, frames = warning.library_paths(), jax_internals.stack_of(eqn)
    own = (frame for frame in frames if frame and not frame.startswith(libraries))
    return next(own, "an unknown line")


def is_differentiated(eqn: Eqn) -> bool:
    """Whether `eqn` belongs to the forward or the backward pass of a gradient."""
    return "jvp" in jax_internals.scope_names(eqn)


def is_backward(eqn: Eqn, is_inside_backward: bool) -> bool:
    """Whether `eqn` is in a backward pass. By default, it is if its caller is."""
    for name in jax_internals.scope_names(eqn):
        # `checkpoint` repeats the forward pass inside the backward one.
        if name in ("transpose", "rematted_computation"):
            is_inside_backward = name == "transpose"
    return is_inside_backward
