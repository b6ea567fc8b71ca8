"""All that we use of `jax.extend`, and all that differs between JAX releases."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, TypeAlias

import jax
from jax.extend import core, source_info_util
from jax.interpreters import ad, batching, mlir, partial_eval

Eqn: TypeAlias = Any  # a `core.JaxprEqn`, whose annotations give avals no shape
Literal: TypeAlias = core.Literal
Primitive: TypeAlias = core.Primitive
ShapedArray: TypeAlias = jax.core.ShapedArray
Jaxpr: TypeAlias = Any  # open or closed; newer JAX has one class for both
Aval: TypeAlias = Any

CALLS = ("jit", "closed_call", "core_call", "eval_jaxpr")
CHECKPOINTS = ("checkpoint", "remat2")


def open_up(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """The equations of `jaxpr`, and the values of its constants."""
    return getattr(jaxpr, "jaxpr", jaxpr), getattr(jaxpr, "consts", ())


def bodies(eqn: Eqn) -> Iterator[Jaxpr]:
    """The jaxprs directly inside `eqn`."""
    return core.jaxprs_in_params(eqn.params)


def called_jaxpr(eqn: Eqn) -> Jaxpr:
    """The body of a `jit`, a `checkpoint` or a plain call."""
    return eqn.params["jaxpr" if "jaxpr" in eqn.params else "call_jaxpr"]


def scan_arity(eqn: Eqn) -> tuple[int, int]:
    """How many constants and how many carries a `scan` has."""
    if "num_carry" in eqn.params:
        return eqn.params["num_consts"], eqn.params["num_carry"]
    consts, carries, _ = eqn.params["ft_in"].unpack()
    return len(consts), len(carries)


def manual_axes(eqn: Eqn) -> frozenset[str]:
    """The mesh axes that a `shard_map` maps over."""
    return eqn.params.get("newly_manual_axes") or eqn.params["manual_axes"]


@contextlib.contextmanager
def context_of(eqn: Eqn) -> Iterator[None]:
    """Gives new equations the mesh, the names and the source line of `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(eqn.source_info.traceback, name_stack=names)
    with source, eqn.ctx.manager:
        yield


def bind(eqn: Eqn, *operands: Any) -> list[Any]:
    """Applies `eqn` to new operands."""
    primitive = eqn.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
    return list(results) if primitive.multiple_results else [results]


def evaluate(jaxpr: Jaxpr, *args: Any) -> list[Any]:
    return core.jaxpr_as_fun(jaxpr)(*args)


def without_dead_code(closed: Jaxpr) -> Jaxpr:
    """`closed` with the same inputs and outputs, less the equations nothing reads."""
    jaxpr, consts = open_up(closed)
    live, _ = partial_eval.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), True)
    return core.ClosedJaxpr(live, consts)


def current_trace() -> Any:
    """A token that is equal between two calls only if they may share tracers."""
    return core.get_opaque_trace_state()


def stack_of(eqn: Eqn) -> list[str]:
    """The frames outside JAX that made `eqn`, as `file:line`, innermost first."""
    return source_info_util.summarize(eqn.source_info, 64).splitlines()[::-1]


def is_from_jax(jaxpr: Jaxpr) -> bool:
    """Whether `jaxpr` is the trace of one of JAX's own functions."""
    origin = open_up(jaxpr)[0].debug_info.func_src_info or ""
    return jax.__path__[0] in origin


def marker(name: str, result_types: Any, misuse: str) -> Primitive:
    """A primitive that only an interpreter can run. All else raises `misuse`."""

    def refuse(*args: Any, **params: Any) -> Any:
        raise NotImplementedError(misuse)

    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)
    primitive.def_impl(refuse)
    mlir.register_lowering(primitive, refuse)
    ad.primitive_jvps[primitive] = refuse
    batching.primitive_batchers[primitive] = refuse
    return primitive
