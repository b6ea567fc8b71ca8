"""Every interface of JAX that we use and that JAX may change without notice.

No other module imports `jax.extend`, `jax.interpreters`, `jax.core` or
`jax.experimental`, or asks for JAX's version.
"""

import contextlib
import functools
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Container, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import checkify, multihost_utils
from jax.experimental.buffer_callback import buffer_callback
from jax.experimental.custom_partitioning import SdyShardingRule, custom_partitioning
from jax.extend import core, source_info_util
from jax.extend.random import define_prng_impl
from jax.interpreters import ad, batching, mlir, partial_eval

from sparse_optax._src.base.aliases import Size

__all__ = ["SdyShardingRule", "buffer_callback", "custom_partitioning"]

Aval: TypeAlias = Any
Atom: TypeAlias = Any  # a variable or a literal of a jaxpr
Eqn: TypeAlias = Any  # a `core.JaxprEqn`, but mypy sees no `shape` on its avals
Jaxpr: TypeAlias = Any  # a `Jaxpr` or a `ClosedJaxpr`, which JAX 0.11 made one class
Literal: TypeAlias = core.Literal
Primitive: TypeAlias = core.Primitive
ShapedArray: TypeAlias = jax.core.ShapedArray

CPU_WRITES_BFLOAT16_IN_PLACE = jax.__version_info__ >= (0, 12)
SAVED_KEY_TYPE = "threefry2x32"  # what Orbax saves for an `opaque_key_type`
_HAS_ONE_JAXPR_CLASS = core.ClosedJaxpr is core.Jaxpr  # type: ignore[comparison-overlap]


# These match the text "<module> <function>" of a stack frame. `_CARRIERS` finds JAX
# code that only passes a tree's leaves in and out of a function, as `jit` does.
# `_USERS` finds JAX code that computes with the leaves, as `grad` does.
_CARRIERS = re.compile(
    r"control_flow|pjit|shard_map|ad_checkpoint|stages"
    r"| (device_put|stop_gradient)$"
)
_USERS = re.compile(
    r"batching|parallel|flatten_util|custom_deriv| \w*(grad|jvp|vjp|lineariz|vmap)"
)
_OUR_CARRIERS = re.compile(
    r"sparse_optax\._src\.(base|inspection|jaxpr|sparsify|train)"
)


def is_traced(*trees: object) -> bool:
    return any(isinstance(x, jax.core.Tracer) for x in jax.tree.leaves(trees))


def is_traced_constant(x: object) -> bool:
    """Whether the tracer `x` is one number spread over an array, as by `zeros_like`."""
    while made := getattr(x, "parent", None):
        if made.primitive.name not in ("broadcast_in_dim", "random_wrap"):
            return False
        x = made.in_tracers[0]
    return isinstance(getattr(x, "val", None), core.Literal)


def current_trace() -> object:
    """Returns a token for the active trace. Equal tokens mean the same trace."""
    return core.get_opaque_trace_state()


def who_flattens(skipped: int) -> str:
    """Tells why a pytree is being flattened, by reading the Python stack.

    The innermost `skipped` frames are ignored. The result is "waiting" under
    `jax.block_until_ready`, "carrying" if JAX or this library only passes the leaves
    into a function and back, as `jit` does, and otherwise "using".
    """
    is_mapping = False
    for frame, _ in traceback.walk_stack(sys._getframe(skipped + 1)):
        module, name = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if module in ("contextlib", "jax._src.tree", "jax._src.tree_util"):
            is_mapping |= "map" in name
        elif not module.startswith("jax."):
            # Our `flat_fun` calls the user's function, which has no frame of its own
            # if it is a `functools.partial`. So `flat_fun` counts as the user's code.
            is_ours = _OUR_CARRIERS.match(module) and name != "flat_fun"
            # A cached `jit` flattens from C++, so the user's frame is the innermost.
            is_direct = frame is sys._getframe(skipped + 1)
            return "carrying" if is_ours or is_direct else "using"
        elif name == "block_until_ready":
            return "waiting"
        elif _CARRIERS.search(f"{module} {name}"):
            return "carrying"
        elif is_mapping or _USERS.search(f"{module} {name}"):
            break
    return "using"


def outside_traces() -> contextlib.AbstractContextManager:
    """Returns a context in which work on concrete arrays runs at once, untraced."""
    return jax.core.eval_context()


def on_host(x: Any) -> np.ndarray:
    """Returns all of `x`. If it spans several processes, each must call this."""
    if isinstance(x, jax.Array) and not x.is_fully_addressable:
        return multihost_utils.process_allgather(x, tiled=True)
    return np.asarray(x)


def larger_size(a: Size, b: Size) -> Size:
    return jax.core.max_dim(a, b)


def opaque_key_type(name: str, shown_as: str) -> Any:
    """Returns an `impl` for `jax.random.wrap_key_data` that makes no random numbers.

    A key is two uint32 words, and JAX's errors format its type as `shown_as`. Orbax
    saves the `str` of the type and can restore only JAX's own types, so `str` gives
    `SAVED_KEY_TYPE`.
    """

    class Tag(str):
        __slots__ = ()

        def __format__(self, spec: str) -> str:
            return shown_as

    def refuse(*_: object) -> NoReturn:
        raise TypeError(f"These are not random keys, but {shown_as}.")

    uses = dict.fromkeys(("seed", "split", "random_bits", "fold_in"), refuse)
    return define_prng_impl(key_shape=(2,), name=name, tag=Tag(SAVED_KEY_TYPE), **uses)


@jax.custom_batching.custom_vmap
def _first_failure(holds: jax.Array, *values: jax.Array) -> tuple:
    """Picks, under `vmap`, the arguments of the first example where `holds` is false.

    `checkify` would sort the batch to find it, which Explicit mesh axes do not allow.
    """
    return holds, *values


@_first_failure.def_vmap
def _of_batch(_: int, are_batched: list[bool], *arrays: jax.Array) -> tuple:
    mesh = jax.typeof(arrays[0]).sharding.mesh
    whole = (
        jax.reshard(arrays, jax.NamedSharding(mesh, jax.P()))
        if mesh.explicit_axes
        else arrays
    )
    first = jnp.argmin(whole[0]) if are_batched[0] else 0
    pairs = zip(whole, are_batched, strict=True)
    own = _first_failure(*(x[first] if is_batched else x for x, is_batched in pairs))
    return own, (False,) * len(own)


def check_under_checkify(check: Callable, array: jax.typing.ArrayLike) -> None:
    """Runs `check(require, array)` only if `checkify` transforms the program."""

    def require(holds: jax.Array, message: str, *values: jax.Array) -> None:
        holds, *shown = _first_failure(holds, *values)
        checkify.debug_check(holds, message, *shown)

    jitted = jax.jit(functools.partial(check, require))
    if jax.config.jax_enable_checks:  # type: ignore[attr-defined]
        return jitted(array)
    # A check's effect takes a jitted step off JAX's fast dispatch path, which costs
    # 0.1 ms a call. So remove the effect: only `checkify` then keeps the check alive.
    with jax.disable_jit(False):
        (call,) = jax.make_jaxpr(lambda array: jitted(array))(array).eqns
    body = _edited(call.params["jaxpr"], lambda j: j.replace(effects=core.no_effects))
    call.primitive.bind(array, **{**call.params, "jaxpr": body})


def open_up(jaxpr: Jaxpr) -> tuple[Jaxpr, Sequence[Any]]:
    """Returns `jaxpr` as an open jaxpr, and the values of its constants."""
    if _HAS_ONE_JAXPR_CLASS:
        return jaxpr, jaxpr.consts
    is_closed = isinstance(jaxpr, core.ClosedJaxpr)
    return (jaxpr.jaxpr, jaxpr.consts) if is_closed else (jaxpr, ())


def _edited(closed: Jaxpr, edit: Callable[[Jaxpr], Jaxpr]) -> Jaxpr:
    jaxpr, consts = open_up(closed)
    if _HAS_ONE_JAXPR_CLASS:
        return edit(jaxpr).with_consts(consts)
    return core.ClosedJaxpr(edit(jaxpr), consts)


def with_equations(jaxpr: Jaxpr, eqns: Sequence[Eqn]) -> Jaxpr:
    edit = lambda opened: opened.replace(eqns=list(eqns))
    return _edited(jaxpr, edit) if isinstance(jaxpr, core.ClosedJaxpr) else edit(jaxpr)


def with_bodies(eqn: Eqn, edit: Callable[[Jaxpr], Jaxpr]) -> Eqn:

    def visit(param: object) -> object:
        if type(param) is tuple:
            return tuple(map(visit, param))
        is_body = isinstance(param, core.Jaxpr | core.ClosedJaxpr)
        return edit(param) if is_body else param

    return eqn.replace(params={name: visit(x) for name, x in eqn.params.items()})


def call_of(fun: Callable, operands: Sequence[Atom]) -> Eqn:
    with jax.disable_jit(False):
        traced = jax.make_jaxpr(lambda *xs: jax.jit(fun)(*xs))
        (call,) = traced(*(x.aval for x in operands)).eqns
    return call.replace(invars=list(operands))


def without_dead_code(closed: Jaxpr, outputs: Container[int] | None = None) -> Jaxpr:
    """Returns `closed` without the equations that nothing reads. All inputs stay.

    If `outputs` is given, only the outputs at those positions stay.
    """
    keep = [outputs is None or i in outputs for i in range(len(closed.out_avals))]
    return _edited(closed, lambda jaxpr: partial_eval.dce_jaxpr(jaxpr, keep, True)[0])


def evaluate(closed: Jaxpr, *args: Any) -> list[Any]:
    return core.jaxpr_as_fun(closed)(*args)


def has_side_effects(eqn: Eqn) -> bool:
    """Whether `eqn` prints or writes. JAX also lists a mesh axis's use as an effect."""
    return any(type(effect).__name__ != "NamedAxisEffect" for effect in eqn.effects)


def bodies(eqn: Eqn) -> Iterator[Jaxpr]:
    return core.jaxprs_in_params(eqn.params)


def bind(eqn: Eqn, *operands: Any) -> list[Any]:
    primitive = eqn.primitive
    results = primitive.bind(*operands, **primitive.get_bind_params(eqn.params))
    return list(results) if primitive.multiple_results else [results]


@contextlib.contextmanager
def context_of(eqn: Eqn, line_of: Eqn | None = None) -> Iterator[None]:
    """Traces in `eqn`'s mesh and scopes, at the source line of `line_of` or `eqn`."""
    names = source_info_util.current_name_stack() + eqn.source_info.name_stack
    source = source_info_util.user_context(
        (line_of or eqn).source_info.traceback, name_stack=names
    )
    with source, eqn.ctx.manager:
        yield


def scope_names(eqn: Eqn) -> list[str]:
    """Lists the transformations and named scopes around `eqn`, outermost first."""
    return [scope.name for scope in eqn.source_info.name_stack.stack]


def stack_of(eqn: Eqn) -> list[str]:
    """Lists the frames outside JAX that made `eqn`, as `file:line`, innermost first."""
    return source_info_util.summarize(eqn.source_info, 64).splitlines()[::-1]


def is_from_jax(jaxpr: Jaxpr) -> bool:
    origin = open_up(jaxpr)[0].debug_info.func_src_info or ""
    return jax.__path__[0] in origin


@jax.jit(static_argnums=(0, 1))
def _compiled(primitive: Primitive, params: tuple, *operands: jax.Array) -> Any:
    return primitive.bind(*operands, **dict(params))


def define_primitive(
    name: str,
    result_types: Callable,
    *,
    run: Callable | None = None,
    lower: Callable,
    for_jvp: Callable | None,
    batch: Callable,
    drop_results: Callable | None = None,
    look_back: Callable | None = None,
) -> Primitive:
    """Defines a primitive with a list of results.

    Each function below also gets the primitive's parameters, as keyword arguments.

    Args:
        name: The primitive's name in a jaxpr.
        result_types: `(*avals) -> avals`.
        run: `(*operands) -> results`, outside any trace. By default it uses `jit`.
        lower: `(*operands, platform, exporting, num_devices, knows_mesh) -> results`,
            traced. `platform` is "cpu", "cuda" or "other". Even under `set_mesh`, a
            `custom_partitioning` is told the mesh only if `knows_mesh`.
        for_jvp: `(*operands) -> results`, in operations that JAX can differentiate.
            If None, there is one result, and its tangent is the first operand's.
        batch: `(operands, axes) -> results`, which have the batch axis first.
        drop_results: `(is_read) -> new parameters`, which leave out the unread results.
        look_back: `(operands, origins) -> results`, traced, with an `Origin` for each
            operand. It is tried before `lower`, which runs if it returns None.
    """
    primitive = core.Primitive(name)
    primitive.multiple_results = True
    primitive.def_abstract_eval(result_types)

    def run_compiled(*operands: jax.Array, **params: Any) -> list[jax.Array]:
        with jax.disable_jit(False):
            return _compiled(primitive, tuple(params.items()), *operands)

    def lowering(platform: str, ctx: Any, *values: Any, **params: Any) -> Any:
        params.pop("twin_results", None)  # added by `_with_look_back`
        module = ctx.module_context
        target = dict(
            platform=platform,
            exporting=module.lowering_parameters.for_export,
            num_devices=getattr(module.axis_context, "num_devices", 1),
            knows_mesh=getattr(module.axis_context, "abstract_mesh", True) is not None,
        )
        fun = functools.partial(lower, **target, **params)
        return mlir.lower_fun(fun, multiple_results=True)(ctx, *values)

    def jvp(primals: tuple, tangents: tuple, **params: Any) -> tuple:
        if for_jvp is None:
            return primitive.bind(*primals, **params), [tangents[0]]
        moving = {i: t for i, t in enumerate(tangents) if not isinstance(t, ad.Zero)}

        def of_moving(given: dict) -> list[jax.Array]:
            return for_jvp(*(given.get(i, x) for i, x in enumerate(primals)), **params)

        inputs = {i: primals[i] for i in moving}
        results, slopes = jax.jvp(of_moving, [inputs], [moving])
        return results, [
            ad.Zero(jax.typeof(x).to_tangent_aval()) if t.dtype == jax.float0 else t
            for x, t in zip(results, slopes, strict=True)
        ]

    def batched(_: object, operands: tuple, axes: tuple, **params: Any) -> tuple:
        if all(axis is None for axis in axes):
            results = primitive.bind(*operands, **params)
            return results, [None] * len(results)
        results = batch(operands, tuple(axes), **params)
        return results, [0] * len(results)

    def without_unread(is_read: list[bool], *rest: Any) -> tuple[list[bool], Eqn]:
        eqn = rest[-1]  # newer JAX passes the live inputs before the equation
        if not any(is_read):
            return [False] * len(eqn.invars), None
        outvars = [var for var, read in zip(eqn.outvars, is_read, strict=True) if read]
        params = drop_results(is_read, **eqn.params)  # type: ignore[misc]
        return [True] * len(eqn.invars), eqn.replace(outvars=outvars, params=params)

    primitive.def_impl(run or run_compiled)
    lowered = _with_look_back(primitive, look_back) if look_back else primitive
    mlir.register_lowering(lowered, functools.partial(lowering, "other"))
    for platform in "cpu", "cuda":
        mlir.register_lowering(lowered, functools.partial(lowering, platform), platform)
    ad.primitive_jvps[primitive] = jvp
    batching.fancy_primitive_batchers[primitive] = batched
    if drop_results:
        partial_eval.dce_rules[primitive] = without_unread
    return primitive


class Origin(NamedTuple):
    """Where an operand comes from, in the program that is being lowered.

    Attributes:
        uncast: If the operand is a cast of a float array, the array before the cast.
        unsqueezed: If a reshape dropped a leading axis of length 1, the array before.
        crosses_pmap: Whether the operand enters a `jit`, loop or branch in a `pmap`.
    """

    uncast: Any = None
    unsqueezed: Any = None
    crosses_pmap: bool = False


_IrValue: TypeAlias = Any  # an MLIR value, which stands for an array during lowering
_FLOATS = {"f64": "float64", "f32": "float32", "f16": "float16", "bf16": "bfloat16"}


def _source_of(value: _IrValue, aval: Aval) -> tuple[str, _IrValue, Aval] | None:
    """Undoes the cast or squeeze that made `value`, or returns None.

    Returns the name of the `Origin` field to set, the operand, and the operand's type.
    """
    made = getattr(value.owner, "operation", None)
    if made is None or aval.sharding.mesh.explicit_axes:
        return None
    if made.name == "stablehlo.convert":
        (source,) = made.operands
        if dtype := _FLOATS.get(str(source.type.element_type)):
            return "uncast", source, aval.update(dtype=jnp.dtype(dtype))
    elif made.name == "stablehlo.reshape":
        (source,) = made.operands
        if tuple(source.type.shape) == (shape := (1, *aval.shape)):
            sharding = aval.sharding.update(spec=jax.P())
            return "unsqueezed", source, aval.update(shape=shape, sharding=sharding)
    return None


def _crosses_pmap(value: _IrValue, aval: Aval) -> bool:
    if hasattr(value.owner, "operation") or not aval.sharding.mesh.manual_axes:
        return False
    if value.owner.owner.operation.name == "sdy.manual_computation":
        return False
    # A `pmap` is traced as a `shard_map`, so only the Python stack tells them apart.
    path = inspect.unwrap(jax.pmap).__code__.co_filename
    return any(x.f_code.co_filename == path for x, _ in traceback.walk_stack(None))


def _with_look_back(primitive: Primitive, look_back: Callable) -> Primitive:
    """Lowers `primitive` through `look_back`, and returns a second primitive, `twin`.

    JAX reuses one lowering for equal equations, which would hide where each one's
    operands come from. So `primitive` is lowered uncached. If `look_back` returns None,
    it binds `twin`, on which the caller registers the ordinary, cached lowering.
    """
    twin = core.Primitive(primitive.name)
    twin.multiple_results = True
    twin.def_abstract_eval(lambda *_, twin_results, **params: twin_results)

    def lowering(ctx: Any, *values: Any, **params: Any) -> Any:
        sources = enumerate(map(_source_of, values, ctx.avals_in))
        found = {i: source for i, source in sources if source}

        def fun(*arrays: jax.Array) -> Sequence[jax.Array]:
            operands, earlier = arrays[: len(values)], arrays[len(values) :]
            crossings = map(_crosses_pmap, values, ctx.avals_in)
            origins = [Origin(crosses_pmap=x) for x in crossings]
            for (i, (field, _, _)), array in zip(found.items(), earlier, strict=True):
                origins[i] = Origin(**{field: array})  # type: ignore[arg-type]
            if (results := look_back(operands, origins, **params)) is not None:
                return results
            return twin.bind(*operands, twin_results=tuple(ctx.avals_out), **params)

        wider = ctx.replace(avals_in=[*ctx.avals_in, *(x[2] for x in found.values())])
        return mlir.lower_fun(fun)(wider, *values, *(x[1] for x in found.values()))

    mlir.register_lowering(primitive, lowering, cacheable=False)
    return twin
