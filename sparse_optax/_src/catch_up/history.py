"""The closed form of the steps that a row has missed.

With a zero gradient, a row's moments only decay, and the row itself becomes

    w + shrink * w + moment * drift(nu)

The factors depend only on when the row last stepped. So they are kept in a ring with
one entry for each recent step, which all rows share. A step advances every entry.

Adam divides each missed step by another `sqrt(nu * c + eps_root) + eps`, and their sum
has no closed form. With `d` the first of those divisors, and `z = d(0) / d(nu)`, it is
a smooth function of `z` over `d`. We keep a rational function that equals it at six
values of `z`. One of them is 0, so the error vanishes as `sqrt(nu)` outgrows `eps`.
"""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.numerics import root
from sparse_optax._src.rows import shards

# Fitted to make the largest error small for all b1 <= b2. They are part of the
# state's format.
_NODES = np.array([0, 0.023, 0.13, 0.4, 0.75, 1])
_POLES = 0.013, 0.18
_SMALLEST_EPS = 1e-30


def _below(z: Any) -> Any:
    return (1 + z / _POLES[0]) * (1 + z / _POLES[1])


# From the values at the nodes to the coefficients of the numerator.
_FIT = np.linalg.inv(np.vander(_NODES, increasing=True)) * _below(_NODES)


class History(NamedTuple):
    """For each recent step, what has since happened to a row that last stepped then.

    With a weight decay mask there are two rings, end to end, and the second has no
    decay. A field is None if the optimizer has no use for it.

    Attributes:
        now: For each ring, the entry of the latest step.
        shrink: The row's change from weight decay, as a fraction of itself.
        drift: Its change for each unit of `trace`, or the coefficients for `mu`.
        mu_kept: The fraction of `mu` that is left.
        nu_kept: That of `nu`.
        trace_kept: That of `trace`.
        under_root: `d(nu)` is `sqrt(nu + under_root) + beside_root`.
        beside_root: See `under_root`.
        average_kept: The weight that the row's average still has in it.
        average_shrink: The moving average of `shrink`.
        average_drift: That of `drift`.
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


class IdleStep(NamedTuple):
    """What one step does to a row whose gradient is zero.

    Attributes:
        mu: The decay of that moment. Likewise `nu` and `trace`.
        push: The step for each unit of the decayed `trace`, or else of `mu / divisor`.
        correction: That divisor is `sqrt(nu * correction + eps_root) + eps`.
    """

    mu: Any = None
    nu: Any = None
    trace: Any = None
    push: Any = None
    correction: Any = None
    eps_root: Any = 0.0
    eps: Any = 0.0


def length_for(num_rows: int) -> int:
    """Balances the work on the ring against that on the rows which `swept` lists."""
    return 2 ** round(math.log2(max(min(4 * num_rows**0.5, num_rows / 32), 4)))


def start(step: IdleStep, rings: int, length: int, dtype: Any) -> History:
    """A history with the fields that `step` needs, in which nothing has happened."""
    full = lambda value, *shape: jnp.full((*shape, rings * length), value, dtype)
    kept = lambda decay: None if decay is None else full(1)
    is_adaptive = step.correction is not None
    return History(
        now=jnp.arange(rings, dtype=jnp.uint32) * length,
        shrink=full(0),
        drift=None if step.push is None else full(0, len(_NODES) if is_adaptive else 1),
        mu_kept=kept(step.mu),
        nu_kept=kept(step.nu),
        trace_kept=kept(step.trace),
        under_root=full(0) if is_adaptive else None,
        beside_root=full(1) if is_adaptive else None,
    )


def with_average(history: History) -> History:
    return history._replace(
        average_kept=jnp.ones_like(history.shrink),
        average_shrink=jnp.zeros_like(history.shrink),
        average_drift=jax.tree.map(jnp.zeros_like, history.drift),
    )


def _like(entries: Any, array: jax.Array) -> jax.Array:
    """A value for each entry, for `drift` too, which has several lines of them."""
    return jnp.broadcast_to(entries, array.shape)


def cleared(history: History, where: Any = True) -> History:
    """`history`, with nothing missed in the entries that `where` marks."""

    def clear(name: str, array: Any) -> Any:
        if array is None or name == "now":
            return array
        is_one = name.endswith("_kept") or name == "beside_root"
        return jnp.where(_like(where, array), int(is_one), array)

    return History(*map(clear, History._fields, history))


def following(history: History) -> jax.Array:
    """The value of `now` after the next step."""
    position = history.now % history.length
    return history.now - position + (position + 1) % history.length


def up_to_date(history: History, last_step: jax.Array) -> jax.Array:
    """The entries that these rows would have if they had missed nothing."""
    return last_step - last_step % history.length + history.now[0]


def _swept_in(
    history: History, last_step: jax.Array, turn: Any, most: Any = None
) -> Any:
    """The rows that the sweep lists in a turn, or the `most` first of them.

    A table's only row is in every turn. In a `shard_map` a row keeps its turn in the
    whole table, so that a run may go on with another number of shards.
    """
    split = shards.varying_axes(last_step) - shards.varying_axes(history.now)
    axes = tuple(a for a in shards.mesh_of(last_step).axis_names if a in split)
    rows, parts = last_step.size, math.prod(map(jax.lax.axis_size, axes))
    count = -(-rows * parts // history.length)
    ids = turn * (count if rows * parts > 1 else 0)
    ids += jnp.arange(most or count, dtype=jnp.uint32)
    if axes:
        ids -= jax.lax.axis_index(axes).astype(jnp.uint32) * rows
    return jnp.where(ids < rows, ids.astype(jnp.int32), -1)


def first_rows(history: History, last_step: jax.Array) -> jax.Array:
    """The first row of each of the sweep's first two turns."""
    return _swept_in(history, last_step, jnp.arange(2, dtype=jnp.uint32), 1)


def swept(history: History, last_step: jax.Array) -> jax.Array:
    """The rows that the next step must list, so that none outlives its entry."""
    ids = _swept_in(history, last_step, following(history)[0])
    return jnp.where(is_running(history), ids, -1)


def is_running(history: History) -> jax.Array:
    return history.now[0] < history.length


def paused(history: History, is_paused: jax.Array) -> History:
    """For a step that will be taken back, and so must sweep no rows."""
    return history._replace(now=jnp.where(is_paused, history.length, history.now))


def of_one_ring(history: History, ring: int) -> History:
    """`history` with this ring in the place of each."""
    if len(history.now) == 1:
        return history
    own = slice(ring * history.length, (ring + 1) * history.length)
    rings = jax.tree.map(lambda x: jnp.tile(x[..., own], 2), history._replace(now=None))
    return rings._replace(now=history.now)


def advanced(history: History, step: IdleStep, decay: Any) -> History:
    """`history` after one more step, in which weight decay takes this fraction."""
    dtype, entries = history.shrink.dtype, jnp.arange(len(history.shrink))
    step = jax.tree.map(lambda x: jnp.asarray(x, dtype), step)
    is_at = lambda now: entries % history.length == now[0].astype(entries.dtype)
    times = lambda kept, factor: None if kept is None else kept * factor
    decay = jnp.where(entries < history.length, jnp.asarray(decay, dtype), 0)
    new = history._replace(
        now=following(history),
        shrink=history.shrink - decay * (1 + history.shrink),
        mu_kept=times(history.mu_kept, step.mu),
        nu_kept=times(history.nu_kept, step.nu),
        trace_kept=times(history.trace_kept, step.trace),
    )
    if step.correction is not None:
        step = step._replace(eps=jnp.maximum(step.eps, _SMALLEST_EPS))
        first = jnp.maximum(step.correction * step.nu, 1e-6)
        first_miss = lambda value, old: jnp.where(is_at(history.now), value, old)
        new = new._replace(
            under_root=first_miss(step.eps_root / first, new.under_root),
            beside_root=first_miss(step.eps / jnp.sqrt(first), new.beside_root),
        )
    if step.push is not None:
        is_linear = step.correction is None
        term = new.trace_kept if is_linear else _adaptive_term(new, step)
        kept = _like(1 - decay, history.drift)
        drift = history.drift * kept + step.push * _like(term, history.drift)
        new = new._replace(drift=drift)
    return cleared(new, is_at(new.now))


def _adaptive_term(history: History, step: IdleStep) -> jax.Array:
    """The coefficients of `mu_kept * d(nu) / divisor(nu)`."""
    z = jnp.asarray(_NODES[:, None], history.shrink.dtype)
    history = jax.tree.map(jnp.atleast_2d, history)
    at_zero = root(history.under_root) + history.beside_root
    # Each of these is over `d(nu)` or its square, so that none overflows.
    nu = (1 - z) * (1 + z - 2 * z * history.beside_root / at_zero)
    eps_root = jnp.square(z * root(step.eps_root) / at_zero)
    # An `eps` far below the one that a row began with would put a pole among the nodes.
    least = 0.4 * root(step.nu) * at_zero - root(step.eps_root)
    eps = z * jnp.maximum(step.eps, least) / at_zero
    divisor = root(step.correction * history.nu_kept * nu + eps_root) + eps
    values = history.mu_kept / jnp.where(divisor == 0, jnp.inf, divisor)
    term = jnp.matmul(_FIT.astype(z.dtype), values, precision="highest")
    # Only b1 > b2 lets a step still count once its divisor has fallen below what the
    # nodes can follow. The row then becomes infinite, and not quietly wrong.
    is_lost = (history.mu_kept > history.nu_kept) & (
        (divisor[:1] < 0.01) & (history.mu_kept > 0.05 * divisor[:1])
    )
    # Nor can they follow an `eps` that has risen a hundredfold since the row began.
    # `began` is one over the bias correction of that step.
    began = 1 - (1 - 1 / step.correction) * step.nu / history.nu_kept
    has_risen = jnp.square(divisor[-1:]) * began > 1e4 * step.nu
    is_lost |= has_risen & (history.mu_kept > 0.01)
    return jnp.where(is_lost, jnp.inf, term)


def averaged(history: History, decay: Any) -> History:
    """`history` after one more step of the moving average."""
    dtype = history.shrink.dtype
    weight = jnp.asarray(1 - decay, dtype)
    mix = lambda old, new: None if old is None else old + weight * (new - old)
    return history._replace(
        average_kept=history.average_kept * jnp.asarray(decay, dtype),
        average_shrink=mix(history.average_shrink, history.shrink),
        average_drift=mix(history.average_drift, history.drift),
    )


def as_stored(history: History, average: jax.Array, params: jax.Array) -> jax.Array:
    """What an up-to-date row stores for `average`: it lags by the latest step."""
    kept = history.average_kept[history.now[0]].astype(average.dtype)
    lagging = params + (average - params) / jnp.where(kept == 0, 1, kept)
    return jnp.where(kept == 1, average, lagging)


class Stale(NamedTuple):
    """Rows as they were stored, in float32 or wider. They broadcast together."""

    params: Any = None
    last_step: Any = None
    mu: Any = None
    nu: Any = None
    trace: Any = None
    average: Any = None


def _own(history: History, last_step: jax.Array) -> History:
    take = lambda x: shards.take(x, last_step)
    return jax.tree.map(
        lambda x: take(x) if x.ndim == 1 else list(map(take, x)),
        history._replace(now=None),
    )


def drifts(history: History, rows: Stale) -> tuple:
    """How far their momentum has carried the rows, and their averages."""
    return _drifts(_own(history, rows.last_step), rows)


def _drifts(own: History, rows: Stale) -> tuple:
    each = own.drift, None if rows.average is None else own.average_drift
    return tuple(0 if x is None else _drifted(own, x, rows) for x in each)


def caught_up(history: History, rows: Stale, drifted: tuple | None = None) -> Stale:
    """The rows after the steps that they missed. For `params` it gives the change."""
    own = _own(history, rows.last_step)
    drift, average_drift = drifted or _drifts(own, rows)

    def change(shrink: Any, total: Any) -> Any:
        if rows.params is None:
            return total
        return total + jnp.where(shrink == 0, 0, shrink * rows.params)  # even if inf

    average = rows.average
    if average is not None:
        settled = rows.params + own.average_kept * (average - rows.params)
        average = jnp.where(own.average_kept == 1, average, settled)
        average += change(own.average_shrink, average_drift)
    decayed = lambda x, kept: x if x is None or kept is None else x * kept
    return Stale(
        change(own.shrink, drift),
        rows.last_step,
        decayed(rows.mu, own.mu_kept),
        decayed(rows.nu, own.nu_kept),
        decayed(rows.trace, own.trace_kept),
        average,
    )


def _drifted(own: History, drift: list[jax.Array], rows: Stale) -> jax.Array:
    *rest, above = drift
    if not rest:
        return above * rows.trace
    inverse = 1 / (root(rows.nu + own.under_root) + own.beside_root)
    z = (root(own.under_root) + own.beside_root) * inverse
    for coefficient in reversed(rest):
        above = above * z + coefficient
    return jnp.where(rows.mu == 0, 0, rows.mu * inverse * (above / _below(z)))
