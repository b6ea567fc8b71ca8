"""The saved record of the steps that rows of an exact optimizer have missed.

`History` holds the factors of `Missed` under fixed names, and all of the optimizer's
tables share it. It also has the factors for a moving average of the parameters.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike, DTypeLike

from sparse_optax._src.base.numerics import root
from sparse_optax._src.catch_up import missed as missed_lib
from sparse_optax._src.catch_up import ring
from sparse_optax._src.catch_up.idle import PARAMS, IdleStep, Source
from sparse_optax._src.catch_up.missed import Missed
from sparse_optax._src.rows import shards

MOMENTS = "mu", "nu", "trace"
_ADAPTIVE = str(Source("mu", over="nu"))


class History(NamedTuple):
    """A ring whose entry for step t says how to catch up a row last stepped at t.

    With a weight decay mask there are two rings, end to end, and the second has no
    decay. A field is None if the optimizer has no use for it.

    Attributes:
        now: For each ring, the entry of the latest step.
        shrink: The row's change from weight decay, as a fraction of itself.
        drift: The row's change from momentum, for each unit of `trace`. For Adam, it
            has the coefficients of a rational function (see `catch_up/missed.py`).
        mu_kept: The fraction of `mu` that is left.
        nu_kept: The fraction of `nu` that is left.
        trace_kept: The fraction of `trace` that is left.
        under_root: With `beside_root`, gives Adam's divisor in the first missed step.
        beside_root: That divisor is `sqrt(nu + under_root) + beside_root`.
        average_kept: The weight of the row's stored average in its caught-up average.
        average_shrink: The moving average of `shrink`.
        average_drift: The moving average of `drift`.
    """

    now: Any
    shrink: Any
    drift: Any = None
    mu_kept: Any = None
    nu_kept: Any = None
    trace_kept: Any = None
    under_root: Any = None
    beside_root: Any = None
    average_kept: Any = None
    average_shrink: Any = None
    average_drift: Any = None

    @property
    def length(self) -> int:
        return len(self.shrink) // len(self.now)


def _as_missed(history: History) -> Missed:
    kept = {name: getattr(history, f"{name}_kept") for name in MOMENTS}
    factors = {name: {name: x} for name, x in kept.items() if x is not None}
    factors[PARAMS] = {PARAMS: history.shrink}
    if history.under_root is not None:
        factors[PARAMS][_ADAPTIVE] = history.drift
    elif history.drift is not None:
        factors[PARAMS]["trace"] = history.drift[0]
    return Missed(history.now, factors, history.under_root, history.beside_root)


def _fields_of(missed: Missed) -> dict[str, Any]:
    drift = [x for key, x in missed.factors[PARAMS].items() if key != PARAMS]
    return dict(
        now=missed.now,
        shrink=missed.factors[PARAMS][PARAMS],
        drift=jnp.atleast_2d(drift[0]) if drift else None,
        under_root=missed.under_root,
        beside_root=missed.beside_root,
        **{f"{x}_kept": missed.factors[x][x] for x in MOMENTS if x in missed.factors},
    )


def start(step: IdleStep, rings: int, length: int, dtype: DTypeLike) -> History:
    return History(**_fields_of(missed_lib.start(step, rings, length, dtype)))


def with_average(history: History) -> History:
    return history._replace(
        average_kept=jnp.ones_like(history.shrink),
        average_shrink=jnp.zeros_like(history.shrink),
        average_drift=jax.tree.map(jnp.zeros_like, history.drift),
    )


def _average_cleared(history: History, where: ArrayLike) -> History:
    return history._replace(
        average_kept=missed_lib.filled(history.average_kept, where, 1),
        average_shrink=missed_lib.filled(history.average_shrink, where),
        average_drift=missed_lib.filled(history.average_drift, where),
    )


def cleared(history: History) -> History:
    fields = _fields_of(missed_lib.cleared(_as_missed(history)))
    return _average_cleared(history._replace(**fields), True)


def of_one_ring(history: History, number: int) -> History:
    """Copies ring `number` over the other ring, if `history` has two."""
    if len(history.now) == 1:
        return history
    own = slice(number * history.length, (number + 1) * history.length)
    rings = jax.tree.map(lambda x: jnp.tile(x[..., own], 2), history._replace(now=None))
    return rings._replace(now=history.now)


def advanced(history: History, step: IdleStep, decay: ArrayLike) -> History:
    """Adds one idle step. `decay` is the fraction of a row that weight decay takes."""
    in_first_ring = jnp.arange(len(history.shrink)) < history.length
    decay = jnp.where(in_first_ring, jnp.asarray(decay, history.shrink.dtype), 0)
    of_table = step.terms[PARAMS] | {PARAMS: -decay}
    step = step._replace(terms=step.terms | {PARAMS: of_table})
    if step.divisor:
        step = step._replace(divisor=step.divisor._replace(beside=_eps(history, step)))
    is_first = ring.is_at(history, history.now)
    missed = missed_lib.advanced(_as_missed(history), step, is_first)
    new = history._replace(**_fields_of(missed))
    if step.divisor:
        is_lost = missed_lib.like(_is_lost(new, step), new.drift)
        new = new._replace(drift=jnp.where(is_lost, jnp.inf, new.drift))
    return _average_cleared(new, ring.is_at(new, new.now))


def _eps(history: History, step: Any) -> jax.Array:
    """Returns the step's `eps` for each entry of the ring, with a lower bound.

    The bound is a fraction of the `eps` of the entry's first missed step. If `eps` fell
    further, the sum of missed steps would have a pole that `drift` cannot approximate.
    """
    at_zero = root(history.under_root) + history.beside_root
    least = 0.4 * root(step.decay_of("nu")) * at_zero - root(step.divisor.under)
    least = jnp.where(ring.is_at(history, history.now), 0, least)
    return jnp.maximum(step.divisor.beside, least)


def _is_lost(history: History, step: Any) -> jax.Array:
    """Returns a mask of the entries whose missed Adam steps `drift` cannot approximate.

    The caller makes the rows of those entries infinite. A `TrainState` would catch all
    rows up instead, but an optimizer's `update` cannot write rows that are not listed.
    """
    mu_kept, nu_kept, nu_decay = history.mu_kept, history.nu_kept, step.decay_of("nu")
    correction = step.divisor.factor / nu_decay
    # `has_fallen`: Adam's divisor has shrunk 100-fold since the row last stepped, and
    # `mu` is still large enough to move the row. This can happen only if b1 > b2.
    fallen = root(correction * nu_kept)
    has_fallen = (mu_kept > nu_kept) & (fallen < 0.01) & (mu_kept > 0.05 * fallen)
    # `has_risen`: `eps` has grown about 100-fold since the row's first missed step.
    # `began` is `1 - b2**t` at that step.
    began = 1 - (1 - 1 / correction) * nu_decay / nu_kept
    rise = root(step.divisor.under) + step.divisor.beside
    rise /= root(history.under_root) + history.beside_root
    has_risen = (jnp.square(rise) * began > 1e4 * nu_decay) & (mu_kept > 0.01)
    return (has_fallen | has_risen) & ~ring.is_at(history, history.now)


def averaged(history: History, decay: ArrayLike) -> History:
    """Adds one step of the moving average to the `average_*` fields."""
    dtype = history.shrink.dtype
    weight = jnp.asarray(1 - decay, dtype)
    mix = lambda old, new: None if old is None else old + weight * (new - old)
    return history._replace(
        average_kept=history.average_kept * jnp.asarray(decay, dtype),
        average_shrink=mix(history.average_shrink, history.shrink),
        average_drift=mix(history.average_drift, history.drift),
    )


def as_stored(history: History, average: jax.Array, params: jax.Array) -> jax.Array:
    """Returns the value to store so that catching it up gives `average`.

    Catching up applies the latest step of the moving average, so undo that step.
    """
    kept = history.average_kept[history.now[0]].astype(average.dtype)
    lagging = params + (average - params) / jnp.where(kept == 0, 1, kept)
    return jnp.where(kept == 1, average, lagging)


class Stale(NamedTuple):
    """Stored rows and their state, not yet caught up. Unused fields are None."""

    params: Any = None
    last_step: Any = None
    mu: Any = None
    nu: Any = None
    trace: Any = None
    average: Any = None


def _caught_up(history: History, rows: Stale, *targets: str) -> dict[str, jax.Array]:
    named = rows._asdict() | {PARAMS: rows.params}
    arrays = {name: x for name, x in named.items() if x is not None}
    return missed_lib.caught_up(_as_missed(history), arrays, rows.last_step, targets)


def drifts(history: History, rows: Stale) -> tuple:
    """Returns how far momentum moved the rows, and their averages, while skipped."""
    rows = rows._replace(params=None)
    of_average = history._replace(drift=history.average_drift)
    return (
        _caught_up(history, rows, PARAMS)[PARAMS],
        0 if rows.average is None else _caught_up(of_average, rows, PARAMS)[PARAMS],
    )


def caught_up(history: History, rows: Stale, drifted: tuple | None = None) -> Stale:
    """Catches up `rows`. The result's `params` holds the change, not the new value."""
    drift, average_drift = drifted or drifts(history, rows)

    def change(shrink: jax.Array, total: Any) -> Any:
        alone = History(history.now, shrink)
        return total + _caught_up(alone, rows, PARAMS)[PARAMS]

    average = rows.average
    if average is not None:
        kept = shards.take(history.average_kept, rows.last_step)
        settled = rows.params + kept * (average - rows.params)
        average = jnp.where(kept == 1, average, settled)
        average += change(history.average_shrink, average_drift)
    moments = (name for name in MOMENTS if getattr(rows, name) is not None)
    return rows._replace(
        params=change(history.shrink, drift),
        average=average,
        **_caught_up(history, rows, *moments),
    )
