"""`jit`."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax

from sparse_optax._src.base import jax_internals, warning
from sparse_optax._src.inspection.findings import findings
from sparse_optax._src.jaxpr import tracing
from sparse_optax._src.sparsify.sparsify import call_sparsely
from sparse_optax._src.train import donation, owning
from sparse_optax._src.train.donation import Place
from sparse_optax._src.train.state import TrainState


def jit(fun: Callable | None = None, /, **options: Any) -> Any:
    """`jax.jit`, under which a lookup in a table costs only its rows.

    That holds for the gradient, for `TrainState.apply_gradients`, and for evaluating
    `state.params`. A `TrainState` that `fun` steps and returns is donated, so that its
    tables are written in place: use the new one afterwards. No other state is.

    Args:
        fun: A pure function. Without it, the result is a decorator.
        **options: Those of `jax.jit`.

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
    jitted = _Jitted(fun, options)

    @functools.wraps(fun, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return jitted.call(args, kwargs)

    def staged(method: str) -> Callable:
        return lambda *args, **kwargs: jitted.stage(method, args, kwargs)

    vars(wrapper).update({x: staged(x) for x in ("eval_shape", "lower", "trace")})
    vars(wrapper).update(clear_cache=jitted.clear_cache)
    return wrapper


class _Variant(NamedTuple):
    """What differs between the `jit`s of one function.

    Attributes:
        stepped: The states to donate, each by its argument and its number in that.
        donated: The arguments that the user donates.
        may_pass: Whether arrays that come back unchanged may pass outside XLA.
    """

    stepped: frozenset[tuple[Place, int]]
    donated: frozenset[Place]
    may_pass: bool


class _OtherStatesError(Exception):
    """The function steps other states than the variant that was tried."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Partial:
    """A result, but for the leaves that are unchanged leaves of the given states."""

    computed: list[jax.Array]
    structure: Any = dataclasses.field(metadata=dict(static=True))
    sources: tuple[int | None, ...] = dataclasses.field(metadata=dict(static=True))

    def filled(self, given: Sequence[Any]) -> Any:
        computed = iter(self.computed)
        return self.structure.unflatten(
            next(computed) if i is None else given[i] for i in self.sources
        )


class _Jitted:
    """JAX must be told what to donate before it traces, but only the trace shows that.

    So a call tries the variant that served last. That one's trace asks for another if
    need be, and the function's own trace is shared between them.
    """

    def __init__(self, fun: Callable, options: dict[str, Any]) -> None:
        @functools.wraps(fun, updated=())
        def sparse(*args: Any, **kwargs: Any) -> Any:
            with warning.noting_dense_work() as noted:
                result = call_sparsely(fun, args, kwargs, minds_small=False)
            self._is_unchecked = not noted
            return result

        self._fun, self._options = fun, options
        jax.jit(sparse, **options)  # to refuse wrong options at once
        static = {
            x: options[x] for x in ("static_argnums", "static_argnames") if x in options
        }
        self._sparse: Any = jax.jit(sparse, **static)
        self._places = functools.cache(self._places_of)
        self._variants = functools.cache(self._compiled)
        self._stepped: dict[Any, frozenset] = {}
        self._is_unchecked = False

    def call(self, args: tuple, kwargs: dict[str, Any]) -> Any:
        may_pass = self._options.get("out_shardings") is None
        return self._in_right_variant(self._run, args, kwargs, may_pass)

    def stage(self, method: str, args: tuple, kwargs: dict[str, Any]) -> Any:
        def run(variant: _Variant, states: Any, args: tuple, kwargs: dict) -> Any:
            return getattr(self._variants(variant), method)(*args, **kwargs)

        return self._in_right_variant(run, args, kwargs, False)

    def clear_cache(self) -> None:
        self._sparse.clear_cache()
        self._variants.cache_clear()

    def _places_of(
        self, kind: str, count: int, names: tuple[str, ...]
    ) -> frozenset[Place]:
        """The arguments that the options of a `kind`, "static" or "donate", name."""
        as_set = lambda x: (
            set() if x is None else {x} if isinstance(x, int | str) else set(x)
        )
        numbers, named = (
            as_set(self._options.get(f"{kind}_{x}")) for x in ("argnums", "argnames")
        )
        parameters = tracing.parameter_names(self._fun, count + len(names) + 64)
        pairs = list(enumerate(parameters))
        if not (numbers and named):  # JAX infers each from the other
            numbers |= {i for i, name in pairs if name in named}
            named |= {name for i, name in pairs if i in numbers}
        return frozenset(
            {i for i in range(count) if {i, i - count} & numbers} | (named & {*names})
        )

    def _dynamic(self, args: tuple, kwargs: dict[str, Any]) -> dict[Place, Any]:
        """The arguments that are traced, in the order in which JAX flattens them."""
        static = self._places("static", len(args), tuple(kwargs))
        given: Any = (*enumerate(args), *sorted(kwargs.items()))
        return {place: x for place, x in given if place not in static}

    def _in_right_variant(
        self, run: Callable, args: tuple, kwargs: dict, may_pass: bool
    ) -> Any:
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
        variant = _Variant(
            self._stepped.get(key, frozenset()), self._places("donate", *form), may_pass
        )
        try:
            return run(variant, states, args, kwargs)
        except _OtherStatesError as error:
            self._stepped[key] = error.args[0]
        return run(variant._replace(stepped=self._stepped[key]), states, args, kwargs)

    def _run(
        self, variant: _Variant, states: Mapping, args: tuple, kwargs: dict
    ) -> Any:
        for state in itertools.chain(*states.values()):
            state._check_if_mapped()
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
            owning.check_alive(list(states.values()), "arrays")
            raise
        stepped = [states[place][i] for place, i in variant.stepped]
        if jax_internals.is_traced([x._stored["step"] for x in stepped]):
            tables = (x for state in stepped for x in state._run.tables)
            owning.warn_if_nested("sparse_optax.jit", tables)
        if self._is_unchecked:  # this call has traced the function
            self._is_unchecked = False
            _warn_of_whole_tables(self._variants(variant), args, kwargs, stepped)
        return (
            result.filled(_kept_leaves(variant, states))
            if isinstance(result, _Partial)
            else result
        )

    def _compiled(self, variant: _Variant) -> Any:
        @functools.wraps(self._fun, updated=())
        def checked(*args: Any, **kwargs: Any) -> Any:
            arguments = self._dynamic(args, kwargs)
            states = {place: donation.states_in(x) for place, x in arguments.items()}
            if not any(states.values()):
                return self._sparse(*args, **kwargs)
            traced = self._sparse.trace(*args, **kwargs)
            if (
                stepped := donation.stepped_states(traced, arguments)
            ) != variant.stepped:
                raise _OtherStatesError(stepped)
            result = self._sparse(*args, **kwargs)
            if not variant.may_pass:
                return result
            jaxpr = jax_internals.open_up(traced.jaxpr)[0]
            given = dict(
                zip(
                    map(id, jaxpr.invars),
                    jax.tree.leaves([*arguments.values()]),
                    strict=True,
                )
            )
            sources = [given.get(id(var)) for var in jaxpr.outvars]
            return _without(result, sources, _kept_leaves(variant, states))

        donated = variant.donated | {place for place, _ in variant.stepped}
        options: dict[str, Any] = self._options | {
            "donate_argnums": [x for x in donated if isinstance(x, int)],
            "donate_argnames": [x for x in donated if isinstance(x, str)],
        }
        return jax.jit(checked, **options)


def _warn_of_whole_tables(
    jitted: Any, args: tuple, kwargs: dict, stepped: Sequence[TrainState]
) -> None:
    """Only the compiled step shows what XLA copies. For large tables we read it."""
    shapes = {
        x.shape
        for state in stepped
        for x in state._run.tables
        if owning.is_large_table(x)
    }
    if not shapes or jax_internals.is_traced(args, kwargs):
        return
    for found in findings(jitted, args, kwargs):
        if found.cause and found.aval.shape in shapes:
            return warning.warn_dense(
                f"Each step will cost the whole of {found.name}: {found.cause} To "
                "accept the cost, mark the leaf False in `tables=`."
            )


def _kept_leaves(variant: _Variant, states: Mapping[Place, Any]) -> list[Any]:
    """Those of the states that are not donated."""
    donated = variant.donated | {place for place, _ in variant.stepped}
    return jax.tree.leaves([x for place, x in states.items() if place not in donated])


def _without(result: Any, unchanged: Sequence[Any], given: Sequence[Any]) -> Any:
    """XLA would copy the tables of a state that comes back with only new metrics.

    `unchanged` has, for each leaf of `result`, the argument that it is, or None.
    """
    positions = {id(x): i for i, x in enumerate(given)}
    leaves, structure = jax.tree.flatten(result)
    in_states = {id(x) for x in jax.tree.leaves(donation.states_in(result))}
    # Each passes only once, since a step could not be given one array twice.
    sources = [
        positions.pop(id(argument), None) if id(x) in in_states else None
        for x, argument in zip(leaves, unchanged, strict=True)
    ]
    if all(i is None for i in sources):
        return result
    computed = [x for x, i in zip(leaves, sources, strict=True) if i is None]
    return _Partial(computed, structure, tuple(sources))
