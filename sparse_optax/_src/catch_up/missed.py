"""The closed form of the idle steps that a row has missed.

After any number of idle steps, each array of a row is a sum of `idle.Source`s, times
factors that depend only on when the row last stepped. So the factors are kept in a
ring, which all rows share. A step advances every entry.

Adam divides each missed step by a different `sqrt(nu * factor + under) + beside`, so
the sum of the steps has no closed form. Let `d(nu)` be the first missed step's divisor,
and `z = d(0) / d(nu)`. The sum is then `f(z) / d(nu)` for a smooth `f`. We store a
*fit*: a rational function that equals `f` at six values of `z`, the *nodes*. One node
is 0, so the error vanishes as `sqrt(nu)` outgrows `eps`.
"""

import functools
import operator
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.numerics import root
from sparse_optax._src.catch_up import ring
from sparse_optax._src.catch_up.idle import PARAMS, Divisor, IdleStep, Source
from sparse_optax._src.rows import shards

# The rational fit (see above) is exact at `z` in `_NODES`, and has poles at `-_POLES`.
# Its error is small for all of Adam's b1 <= b2. Saved states depend on these values.
_NODES = np.array([0, 0.023, 0.13, 0.4, 0.75, 1])
_POLES = 0.013, 0.18
# The error of the fit is measured at these values of `z`.
_BETWEEN_NODES = np.array([0.006, 0.06, 0.25, 0.58, 0.91])
_SMALLEST_EPS = 1e-30


def _denominator(z: Any) -> Any:
    return (1 + z / _POLES[0]) * (1 + z / _POLES[1])


# The fit is a polynomial over `_denominator(z)`. `_FIT @ (values at _NODES)` gives
# its coefficients, and `_CHECK @ coefficients` gives the fit at `_BETWEEN_NODES`.
_FIT = np.linalg.inv(np.vander(_NODES, increasing=True)) * _denominator(_NODES)
_CHECK = np.vander(_BETWEEN_NODES, len(_NODES), increasing=True)
_CHECK /= _denominator(_BETWEEN_NODES[:, None])


class Missed(NamedTuple):
    """A ring whose entry for step t says how to catch up a row last stepped at t.

    Attributes:
        now: For each ring, the position of the latest step's entry.
        factors: Like `IdleStep.terms`, but for all the missed steps together. A term
            that Adam's divisor divides has a leading axis, for its fit's coefficients.
        under_root: The first divisor `d(nu)` is `sqrt(nu + under_root) + beside_root`.
        beside_root: See `under_root`.
        fading: For each array `x` used as `sign(x)`, two logs: of the factor by which
            `x` has decayed, and of the magnitude at which it underflows to 0.
        misfit: The errors of the fits between their nodes, in a tree like `factors`.
            It is None, unless the fits may be inaccurate and so are *watched*.
        is_restarted: Whether the latest step found `misfit` too large, and cleared the
            ring. All rows must then catch up with the factors from before that step.
        holds_for: A fit that is not watched needs `eps` to stay the same. This dict's
            only key spells out `eps`, so that a step can tell if it has changed.
    """

    now: Any
    factors: dict[str, dict[str, Any]]
    under_root: Any = None
    beside_root: Any = None
    fading: Any = None
    misfit: Any = None
    is_restarted: Any = None
    holds_for: Any = None

    @property
    def length(self) -> int:
        return self.factors[PARAMS][PARAMS].shape[-1] // self.now.shape[-1]

    def arrays_for(self, target: str) -> set[str]:
        """Returns the names of the stored arrays that catching up `target` reads."""
        sources = map(Source.parse, self.factors.get(target, [target]))
        return {name for x in sources for name in (x.array, x.over) if name}

    def can_follow(self, step: IdleStep) -> bool:
        """Returns whether `factors` has every term that repeating `step` produces."""
        held = {target: set(own) for target, own in self.factors.items()}
        return _sources_after(step, held) == held


def _sources_after(step: IdleStep, before: dict[str, set[str]]) -> dict[str, set[str]]:
    """Maps each array to the `Source`s that it sums, however often `step` repeats."""
    after = {
        target: {target, *before.get(target, ())}.union(
            *({key, *before.get(key, ())} for key in step.terms.get(target, ()))
        )
        for target in (*before, *step.terms)
    }
    return after if after == before else _sources_after(step, after)


def start(
    step: IdleStep, rings: int, length: int, dtype: DTypeLike, is_watched: bool = False
) -> Missed:
    """Returns a `Missed` in which no row has missed a step yet.

    It has `rings` rings of `length` entries, with room for all factors that any number
    of repeats of `step`, the update of a skipped row, can give.
    """
    zeros = lambda *lines: jnp.zeros((*lines, rings * length), dtype)
    factor = lambda key: zeros(len(_NODES)) if Source.parse(key).over else zeros()
    factors_of = lambda keys: {key: factor(key) for key in sorted(keys)}
    misfit = {
        name: {x: zeros(len(_BETWEEN_NODES)) for x in own if Source.parse(x).over}
        for name, own in step.terms.items()
        if any(Source.parse(x).over for x in own)
    }
    missed = Missed(
        now=jnp.arange(rings, dtype=jnp.uint32) * length,
        factors={name: factors_of(x) for name, x in _sources_after(step, {}).items()},
        under_root=zeros() if step.divisor else None,
        beside_root=zeros() if step.divisor else None,
        fading={name: zeros(2) for name in step.inside_signs} or None,
        misfit=misfit if is_watched else None,
        is_restarted=jnp.zeros((), bool) if is_watched else None,
    )
    return cleared(missed)


def like(entries: ArrayLike, array: jax.Array) -> jax.Array:
    return jnp.broadcast_to(entries, array.shape)


def filled(tree: PyTree, where: ArrayLike, value: int = 0) -> PyTree:
    return jax.tree.map(lambda x: jnp.where(like(where, x), value, x), tree)


def cleared(missed: Missed, where: ArrayLike = True) -> Missed:
    """Resets the entries that `where` marks, so that they record no missed steps."""

    def reset(name: str, own: dict[str, jax.Array]) -> dict[str, jax.Array]:
        # With no missed steps, a state array keeps its value, so its factor on itself
        # is 1. The table's factors give an update to add to it, so they are all 0.
        return {k: filled(x, where, int(k == name != PARAMS)) for k, x in own.items()}

    return missed._replace(
        factors={name: reset(name, own) for name, own in missed.factors.items()},
        under_root=filled(missed.under_root, where),
        beside_root=filled(missed.beside_root, where, 1),
        fading=filled(missed.fading, where),
        misfit=filled(missed.misfit, where),
    )


def advanced(
    missed: Missed, step: IdleStep, is_first: jax.Array | None = None
) -> Missed:
    """Adds one idle step to every entry. The numbers in `step` may vary by entry.

    `is_first` marks the ring entries for which this is the first missed step. They save
    the step's divisor. By default, they are those whose fit (see above) is still zero.
    """
    dtype = missed.factors[PARAMS][PARAMS].dtype
    step = jax.tree.map(lambda x: jnp.asarray(x, dtype), step)
    if step.divisor:
        beside = jnp.maximum(step.divisor.beside, _SMALLEST_EPS)
        step = step._replace(divisor=step.divisor._replace(beside=beside))
        missed = _with_first_divisor(missed, step.divisor, is_first)  # type: ignore[arg-type]

    def values_of(name: str) -> dict[str, jax.Array]:
        own = dict(missed.factors.get(name, {name: jnp.ones_like(shrink)}))
        return own | {PARAMS: 1 + shrink} if name == PARAMS else own

    def over_divisor(source: Any, z: np.ndarray) -> jax.Array:
        kept = (values_of(name)[name] for name in (source.array, source.over))
        return _over_divisor(missed, step.divisor, *kept, z)  # type: ignore[arg-type, call-arg]

    def parts_of(key: str) -> dict[str, jax.Array]:
        """Writes source `key`, once caught up, as `{stored source: its factor}`."""
        source: Any = Source.parse(key)
        if source.over:
            return {key: _product(_FIT, over_divisor(source, _NODES))}
        if source.is_sign:
            return {key: jnp.where(values_of(source.array)[source.array] < 0, -1, 1)}
        return values_of(key) if source.array else {key: jnp.ones_like(shrink)}

    shrink = missed.factors[PARAMS][PARAMS]
    misfit = jax.tree.map(lambda x: x, missed.misfit)  # a copy, to be edited
    factors = dict(missed.factors)
    for name, terms in step.terms.items():
        new = {
            k: [x if name == PARAMS else jnp.zeros_like(x)]
            for k, x in factors[name].items()
        }
        for key, number in terms.items():
            for part, values in parts_of(key).items():
                new[part].append(_times(number, values))
        factors[name] = {k: functools.reduce(operator.add, x) for k, x in new.items()}
        for key, error in (misfit or {}).get(name, {}).items():
            truth = over_divisor(Source.parse(key), _BETWEEN_NODES)
            own = _product(_CHECK, parts_of(key)[key]) - truth
            kept = terms.get(name, 0.0) + (name == PARAMS)
            misfit[name][key] = _times(kept, error) + _times(terms.get(key, 0.0), own)

    fading = missed.fading and {
        name: _faded(logs, step.decay_of(name), step.inside_signs.get(name, 1))
        for name, logs in missed.fading.items()
    }
    now = ring.following(missed)
    missed = missed._replace(now=now, factors=factors, fading=fading, misfit=misfit)
    return cleared(missed, ring.is_at(missed, now))


def largest_misfit(missed: Missed) -> jax.Array:
    """Returns the largest error of any fit, relative to the value of that fit."""
    fractions = [
        jnp.where(error == 0, 0, error / _product(_CHECK, missed.factors[name][key]))
        for name, own in missed.misfit.items()
        for key, error in own.items()
    ]
    # Turn NaN into infinity, since `max` might drop a NaN and so hide a failed fit.
    return jnp.nan_to_num(jnp.abs(jnp.concatenate(fractions)), nan=jnp.inf).max()


def _times(number: jax.Array, values: jax.Array) -> jax.Array:
    """Multiplies, but gives 0 where `number` is 0, even if `values` is NaN."""
    number = like(number, values)
    return jnp.where(number == 0, 0, number * values)


def _product(matrix: np.ndarray, lines: jax.Array) -> jax.Array:
    # Unlike a `matmul`, this fuses with the work around it on a GPU.
    return (matrix.astype(lines.dtype)[..., None] * lines[None]).sum(1)


def _with_first_divisor(
    missed: Missed, divisor: Divisor, is_first: jax.Array | None
) -> Missed:
    terms = (term for own in missed.factors.values() for term in own.items())
    fits = [(over, x) for key, x in terms if (over := Source.parse(key).over)]
    if is_first is None:
        is_first = (jnp.concatenate([x for _, x in fits]) == 0).all(0)
    nu = fits[0][0]  # every term with a divisor divides by the same second moment
    kept = missed.factors.get(nu, {}).get(nu, 1)
    factor = jnp.maximum(divisor.factor * kept, 1e-6)
    noted = lambda new, old: jnp.where(is_first & jnp.isfinite(new), new, old)
    return missed._replace(
        under_root=noted(divisor.under / factor, missed.under_root),
        beside_root=noted(divisor.beside / jnp.sqrt(factor), missed.beside_root),
    )


def _over_divisor(
    missed: Missed, new: Divisor, kept: jax.Array, nu_kept: jax.Array, at: np.ndarray
) -> jax.Array:
    """Returns this step's term of the rational fit, at each `z` in `at`.

    The term is `kept * d(nu) / new(nu * nu_kept)`, for the second moment `nu` at which
    `z = d(0) / d(nu)`. `d` and `new` are the divisors of the first missed step and of
    this step.
    """
    z = jnp.asarray(at[:, None], kept.dtype)
    under, beside = missed.under_root[None], missed.beside_root[None]
    at_zero = root(under) + beside
    # `d = at_zero / z` is infinite at z = 0, so compute only ratios to `d`: below, `nu`
    # is the second moment divided by `d**2`, and `total` is `new / d`.
    nu = (1 - z) * (1 + z - 2 * z * beside / at_zero)
    under_root = jnp.square(z * root(new.under) / at_zero)
    total = root(new.factor * nu_kept[None] * nu + under_root)
    total += z * like(new.beside, at_zero) / at_zero
    return kept[None] / jnp.where(total == 0, jnp.inf, total)


def _faded(logs: jax.Array, decay: jax.Array | None, inside: jax.Array) -> jax.Array:
    """Updates an array's `Missed.fading` for a step that uses `sign(inside * x)`."""
    log_tiny = jnp.log(jnp.finfo(logs.dtype).tiny)
    least = log_tiny - jnp.log(jnp.minimum(abs(inside), 1))
    kept = logs[0] + (0 if decay is None else jnp.log(abs(decay)))
    return jnp.stack([kept, like(least, kept)])


def caught_up(
    missed: Missed,
    rows: Mapping[str, jax.Array],
    last_step: jax.Array,
    targets: Iterable[str],
) -> dict[str, jax.Array]:
    """Applies the missed steps to `rows`, and returns the arrays named in `targets`.

    A state array is returned as its new value, but the table as new minus old. `rows`
    has the stored arrays by name, in float32 or wider. They must broadcast together.
    """

    def own(lines: jax.Array) -> Any:
        if lines.ndim == 1:
            return shards.take(lines, last_step)
        # Gather from the flat array, as `lines[i][last_step]` would copy `lines[i]`.
        flat, starts = lines.ravel(), range(0, lines.size, lines.shape[1])
        return [shards.take(flat, last_step + start) for start in starts]

    @functools.cache
    def divided_by(nu: str) -> tuple[jax.Array, jax.Array]:
        under, beside = own(missed.under_root), own(missed.beside_root)
        inverse = 1 / (root(rows[nu] + under) + beside)
        return inverse, (root(under) + beside) * inverse

    def term(key: str, factors: jax.Array) -> jax.Array:
        source: Any = Source.parse(key)
        if source.array is None:
            return own(factors)
        array = rows[source.array]
        if source.is_sign:
            kept, least = own(missed.fading[source.array])
            end = _last_with_sign(missed, array, last_step, kept, least)
            return jnp.sign(array) * (own(factors) - shards.take(factors, end))
        if source.over:
            (inverse, z), (*rest, above) = divided_by(source.over), own(factors)
            for coefficient in reversed(rest):
                above = above * z + coefficient
            return jnp.where(array == 0, 0, array * inverse * (above / _denominator(z)))
        factor = own(factors)
        if key != PARAMS:
            return factor * array
        # Without decay, an infinite parameter must stay infinite and not become NaN.
        return jnp.where(factor == 0, 0, factor * array)

    def array(name: str) -> jax.Array:
        if name not in missed.factors:
            return rows[name]
        # If `rows` lacks the table, the weight decay term, which needs it, is left out.
        factors = missed.factors[name]
        known = [key for key in factors if key != PARAMS or PARAMS in rows]
        terms: list[Any] = [term(key, factors[key]) for key in known]
        return functools.reduce(operator.add, terms or [0])

    return {name: array(name) for name in targets}


def _last_with_sign(
    missed: Missed,
    array: jax.Array,
    last_step: jax.Array,
    kept: jax.Array,
    least: jax.Array,
) -> jax.Array:
    """Returns the ring entry of the last step at which each element is nonzero.

    In a dense run a decaying element underflows to zero, and its sign then stops moving
    the row. For an element that has not underflowed yet, the result is `missed.now`.
    """
    position = last_step % missed.length
    age = (missed.now[0] + missed.length - position) % missed.length
    steps = jnp.floor((least - jnp.log(abs(array))) / kept * age.astype(kept.dtype)) + 1
    has_ended = (kept < 0) & (steps < age.astype(kept.dtype))
    steps = jnp.where(has_ended, jnp.maximum(steps, 0).astype(age.dtype), age)
    return last_step - position + (position + steps) % missed.length
