"""`jit`, which keeps a step sparse and donates the `TrainState`s that it steps."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from sparse_optax._src.base import jax_internals, warning
from sparse_optax._src.base.aliases import PyTree, TreeDef
from sparse_optax._src.inspection.findings import findings
from sparse_optax._src.jaxpr import tracing
from sparse_optax._src.sparsify.sparsify import call_sparsely
from sparse_optax._src.train import donation, flattening, opening, owning
from sparse_optax._src.train.donation import Place, StateIndices
from sparse_optax._src.train.state import TrainState

_STATIC_OPTIONS = "static_argnums", "static_argnames"
# The `TrainState`s in each argument of a call.
_States = Mapping[Place, list[TrainState]]


def jit(fun: Callable | None = None, /, **options: Any) -> Any:
    """`jax.jit`, under which a lookup in a table costs only its rows.

    Gradients, `TrainState.apply_gradients` and lookups in `state.params` all cost only
    the rows used. If `fun` steps a `TrainState` or writes rows of it, and returns the
    result, that state is donated and its tables are written in place. Use the returned
    state afterwards. Other states stay valid.

    Args:
        fun: A pure function. Without it, the result is a decorator.
        **options: Passed on to `jax.jit`.

    Examples:
        >>> state = so.TrainState.create(params=jnp.ones((2000, 2)), tx=optax.sgd(0.5))
        >>> loss = lambda table, ids: table[ids].sum()
        >>> @so.jit
        ... def step(state, ids):
        ...     return state.apply_gradients(grads=jax.grad(loss)(state.params, ids))
        >>> evaluate = so.jit(lambda s, ids: loss(s.params, ids))
        >>> state = step(state, jnp.array([7]))
        >>> print(evaluate(state, jnp.array([7])), evaluate(state, jnp.array([8])))
        1.0 2.0
    """
    if fun is None:
        return functools.partial(jit, **options)
    if not callable(fun):
        raise TypeError(f"jit takes a function, but got {fun!r}.")
    jitted = _shared_jitted(fun, options)

    @functools.wraps(fun, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        with flattening.our_jit():
            return jitted.call(args, kwargs)

    methods = {x: jitted.staged(x) for x in ("eval_shape", "lower", "trace")}
    vars(wrapper).update(methods, clear_cache=jitted.clear_cache)
    vars(wrapper)["staging_context"] = flattening.our_jit  # `explain` traces under it
    return wrapper


class _Variant(NamedTuple):
    """The settings of one `jax.jit` of a function. Each is compiled separately."""

    stepped: StateIndices  # the states that the function steps, which are donated
    donated: frozenset[Place]  # the arguments that the user donates
    may_pass: bool  # whether unchanged inputs are returned directly, bypassing XLA


class _OtherStatesError(Exception):
    """Raised if `_Variant.stepped` is wrong. `args[0]` has the states that do step."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Partial:
    """A function's result, minus the unchanged inputs that XLA would have copied.

    For each leaf of the full result, `sources` has its index in `_kept_leaves(...)`, or
    None if it is in `computed`.
    """

    computed: list[jax.Array]
    structure: TreeDef = jax.tree.static()
    sources: tuple[int | None, ...] = jax.tree.static()

    def filled(self, given: Sequence[jax.Array]) -> PyTree:
        computed = iter(self.computed)
        return self.structure.unflatten(
            next(computed) if i is None else given[i] for i in self.sources
        )


@dataclasses.dataclass
class _Stage:
    """Wraps a `Traced`, `Lowered` or `Compiled` so that it sees the stored arrays."""

    _stage: Any

    def __getattr__(self, name: str) -> Any:
        with flattening.our_jit():
            value = getattr(self._stage, name)
        if name not in ("lower", "compile"):
            return value
        next_stage = lambda *args, **kwargs: _Stage(value(*args, **kwargs))
        return flattening.our_jit()(next_stage)

    def __call__(self, *args: Any, **kwargs: Any) -> PyTree:
        with flattening.our_jit():
            return self._stage(*args, **kwargs)


class _Jitted:
    """Holds the `jax.jit`s of one function, one for each `_Variant`.

    JAX must know what to donate before it traces, but only the trace shows which states
    are stepped. So a call tries the variant that last worked, and switches if that
    raises `_OtherStatesError`. All variants share one trace of the function itself.
    """

    def __init__(self, fun: Callable, options: dict[str, Any]) -> None:
        @functools.wraps(fun, updated=())
        def sparse(*args: Any, **kwargs: Any) -> Any:
            call = lambda given, shapes: call_sparsely(
                fun, *given, minds_small=False, table_shapes=shapes
            )
            with warning.noting_dense_work() as noted:
                result = opening.call(call, (args, kwargs))
            self._is_unchecked = not noted
            return result

        self.fun, self.options = fun, options
        jax.jit(sparse, **options)  # raises here if an option is invalid
        static = {k: x for k, x in options.items() if k in _STATIC_OPTIONS}
        self._sparse: Any = jax.jit(sparse, **static)
        self._places = functools.cache(self._places_of)
        self._variants = functools.cache(self._compiled)
        self._stepped: dict[tuple, StateIndices] = {}
        self._is_unchecked = False  # whether a new trace has yet to be inspected

    def call(self, args: tuple, kwargs: dict) -> PyTree:
        may_pass = self.options.get("out_shardings") is None
        return self._in_right_variant(self._run, args, kwargs, may_pass)

    def staged(self, method: str) -> Callable:
        """Returns `lower`, `trace` or `eval_shape`, donating what a call would."""

        def run(
            variant: _Variant, states: _States, args: tuple, kwargs: dict
        ) -> object:
            stage = getattr(self._variants(variant), method)(*args, **kwargs)
            return _Stage(stage) if states and method != "eval_shape" else stage

        call = lambda *args, **kwargs: self._in_right_variant(run, args, kwargs, False)
        return flattening.our_jit()(call)

    def clear_cache(self) -> None:
        self._sparse.clear_cache()
        self._variants.cache_clear()

    def _places_of(self, kind: str, count: int, names: tuple) -> frozenset[Place]:
        """Returns the static or donated arguments. `kind` is "static" or "donate"."""
        numbers = _as_set(self.options.get(f"{kind}_argnums"))
        named = _as_set(self.options.get(f"{kind}_argnames"))
        parameters = tracing.parameter_names(self.fun, count + len(names) + 64)
        pairs = list(enumerate(parameters))
        if not (numbers and named):  # JAX infers argnums from argnames, and vice versa
            numbers |= {i for i, name in pairs if name in named}
            named |= {name for i, name in pairs if i in numbers}
        positions = {i for i in range(count) if {i, i - count} & numbers}
        return frozenset(positions | (named & {*names}))

    def _dynamic(self, args: tuple, kwargs: dict) -> dict[Place, PyTree]:
        """Returns the arguments that are not static, in JAX's order of flattening."""
        static = self._places("static", len(args), tuple(kwargs))
        given: Any = (*enumerate(args), *sorted(kwargs.items()))
        return {place: x for place, x in given if place not in static}

    def _in_right_variant(
        self, run: Callable, args: tuple, kwargs: dict, may_pass: bool
    ) -> PyTree:
        form = len(args), tuple(kwargs)
        states = {
            place: own
            for place, x in self._dynamic(args, kwargs).items()
            if (own := donation.states_in(x))
        }
        static = (
            args[x] if isinstance(x, int) else kwargs[x]
            for x in self._places("static", *form)
        )
        key = form, *static, *((place, len(own)) for place, own in states.items())
        stepped = self._stepped.get(key, frozenset())
        variant = _Variant(stepped, self._places("donate", *form), may_pass)
        try:
            return run(variant, states, args, kwargs)
        except _OtherStatesError as error:
            self._stepped[key] = error.args[0]
        return run(variant._replace(stepped=self._stepped[key]), states, args, kwargs)

    def _run(
        self, variant: _Variant, states: _States, args: tuple, kwargs: dict
    ) -> PyTree:
        for place in {place for place, _ in variant.stepped} - variant.donated:
            own = args[place] if isinstance(place, int) else kwargs[place]
            if not donation.is_state(own):
                stepped = [states[place][i] for x, i in variant.stepped if x == place]
                own = donation.with_copies_of_others(own, stepped)
                args = tuple(own if i == place else x for i, x in enumerate(args))
                kwargs = {k: own if k == place else x for k, x in kwargs.items()}
        try:
            result = self._variants(variant)(*args, **kwargs)
        except (RuntimeError, ValueError):
            given = [state for own in states.values() for state in own]
            owning.check_alive([state._stored for state in given], "arrays")
            if variant.stepped and len(set(map(id, given))) < len(given):
                raise ValueError(
                    "The step is given one TrainState twice, and writes over it. To "
                    "keep a state, take `copy.deepcopy(state)`."
                ) from None
            raise
        stepped = [states[place][i] for place, i in variant.stepped]
        for state in stepped:
            # Warn if another `jit` is around this one. For a state whose rows wait,
            # `holding.py` warns instead, when the state leaves that outer `jit`.
            if not state._lags and jax_internals.is_traced(state._stored["step"]):
                owning.warn_if_nested("sparse_optax.jit", state._run.tables.values())
        if self._is_unchecked:  # look for table copies only after a new trace
            self._is_unchecked = False
            _warn_of_whole_tables(self._variants(variant), args, kwargs, stepped)
        if isinstance(result, _Partial):
            return result.filled(_kept_leaves(variant, states))
        return result

    def _compiled(self, variant: _Variant) -> Callable:
        @functools.wraps(self.fun, updated=())
        def checked(*args: Any, **kwargs: Any) -> Any:
            arguments = self._dynamic(args, kwargs)
            states = {place: donation.states_in(x) for place, x in arguments.items()}
            if not any(states.values()):
                return self._sparse(*args, **kwargs)
            traced = self._sparse.trace(*args, **kwargs)
            stepped = donation.stepped_states(traced, arguments)
            if stepped != variant.stepped:
                raise _OtherStatesError(stepped)
            result = self._sparse(*args, **kwargs)
            if not variant.may_pass:
                return result
            jaxpr = jax_internals.open_up(traced.jaxpr)[0]
            leaves = jax.tree.leaves([*arguments.values()])
            given = dict(zip(map(id, jaxpr.invars), leaves, strict=True))
            sources = [given.get(id(var)) for var in jaxpr.outvars]
            return _without_unchanged(result, sources, _kept_leaves(variant, states))

        donated = variant.donated | {place for place, _ in variant.stepped}
        options: dict[str, Any] = self.options | {
            "donate_argnums": [x for x in donated if isinstance(x, int)],
            "donate_argnames": [x for x in donated if isinstance(x, str)],
        }
        return jax.jit(checked, **options)


def _shared_jitted(fun: Callable, options: dict[str, Any]) -> _Jitted:
    """Returns a cached `_Jitted`, so that jitting `fun` again does not retrace it."""
    if not inspect.isfunction(fun):
        return _Jitted(fun, options)
    # Keep the cache on `fun`, so that it is freed with `fun`. Replace the list instead
    # of appending to it, since `functools.wraps` shares it with other functions.
    known = vars(fun).setdefault("_sparse_optax_jits", [])
    for jitted in known:
        if jitted.fun is fun and jitted.options == options:
            return jitted
    vars(fun)["_sparse_optax_jits"] = [*known[-7:], jitted := _Jitted(fun, options)]
    return jitted


def _as_set(option: Place | Iterable[Place] | None) -> set[Place]:
    if option is None:
        return set()
    return {option} if isinstance(option, int | str) else set(option)


def _warn_of_whole_tables(
    jitted: Callable, args: tuple, kwargs: dict, stepped: Sequence[TrainState]
) -> None:
    """Compiles the step, and warns if XLA copies a large table in it."""
    tables = (x for state in stepped for x in state._run.tables.values())
    shapes = {x.shape for x in tables if owning.is_large_table(x)}
    if not shapes or jax_internals.is_traced(args, kwargs):
        return
    for found in findings(jitted, args, kwargs):
        if found.cause and found.aval.shape in shapes:
            return warning.warn_dense(
                f"Each step will cost the whole of {found.name}: {found.cause} To "
                "accept the cost, mark the leaf False in `tables=`."
            )


def _kept_leaves(variant: _Variant, states: _States) -> list[jax.Array]:
    donated = variant.donated | {place for place, _ in variant.stepped}
    return jax.tree.leaves([x for place, x in states.items() if place not in donated])


def _without_unchanged(result: PyTree, unchanged: list, given: list) -> PyTree:
    """Drops the state leaves that `result` returns unchanged, as XLA would copy them.

    A function that changes only a state's metrics then copies no table. `given` has the
    inputs that may be dropped. `unchanged[i]` is the input equal to leaf i, or None.
    """
    positions = {id(x): i for i, x in enumerate(given)}
    leaves, structure = jax.tree.flatten(result)
    in_states = {id(x) for x in jax.tree.leaves(donation.states_in(result))}
    # Reuse each input for one leaf at most, or the next step would donate it twice.
    sources = [
        positions.pop(id(argument), None) if id(x) in in_states else None
        for x, argument in zip(leaves, unchanged, strict=True)
    ]
    if all(i is None for i in sources):
        return result
    computed = [x for x, i in zip(leaves, sources, strict=True) if i is None]
    return _Partial(computed, structure, tuple(sources))
