"""Evaluators for `scan` and `while`, which interpret the loop's body."""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jaxprs
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.ids import MAX_ROWS
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.jaxpr import carries
from sparse_optax._src.jaxpr.selection import Selection
from sparse_optax._src.rewrite import boundaries, recipes, values
from sparse_optax._src.rewrite.boundaries import Exit
from sparse_optax._src.rewrite.dense_values import Table
from sparse_optax._src.rewrite.forms import Parts
from sparse_optax._src.rewrite.interpreter import Interpreter, Results
from sparse_optax._src.rewrite.recipes import Stacked
from sparse_optax._src.rewrite.values import Sparse, Summands, Value
from sparse_optax._src.rows import split
from sparse_optax._src.rows.arrays import Arrays


def _end_to_end(stacked: PyTree) -> PyTree:
    """Reshapes a `scan`'s outputs from `(iterations, n, ...)` to one long list."""
    return jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacked)


def _still_split(stacked: Arrays) -> Arrays:
    """Flattens stacked `Arrays.parts` with the iterations last, so they stay split."""
    (steps, count), row_shape = stacked.values.shape[:2], stacked.values.shape[2:]
    ids = split.reshaped(stacked.ids.T, (count, stacked.ids.shape[1] // count, steps))
    return Arrays(
        ids=split.reshaped(ids.swapaxes(1, 2), (ids.size,)),
        values=split.reshaped(
            stacked.values.swapaxes(0, 1), (count * steps, *row_shape)
        ),
    )


def _scan(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    """Runs a `scan`. A carry that sums sparse terms becomes a stack of their rows."""
    if not interp.has_work_in(eqn):
        return None
    num_consts, num_carries = jaxprs.scan_arity(eqn)
    initial = operands[num_consts : num_consts + num_carries]
    sums = {
        i
        for i, start in enumerate(initial)
        if interp.may_be_sparse(eqn.outvars[i].aval)
        and values.is_sparse(start)
        and carries.carry_only_sums(eqn, i)
    }

    def drop_dense_sums() -> None:
        _run_scan(interp, eqn, operands, sums)

    if sums:
        jax.eval_shape(drop_dense_sums)
    return _run_scan(interp, eqn, operands, sums)


def _run_scan(
    interp: Interpreter, eqn: Eqn, operands: Sequence[Value], sums: set[int]
) -> list[Value]:
    """Runs the scan. A carry whose index is in `sums` only adds up gradients.

    Each iteration outputs its sparse term of that sum instead. If a term is dense, the
    index is removed from `sums`; the results are then wrong, so the caller runs again.
    """
    num_consts, num_carries = jaxprs.scan_arity(eqn)
    consts, rest = operands[:num_consts], operands[num_consts:]
    initial, exits = rest[:num_carries], boundaries.exits(interp, eqn)
    stacked = frozenset(sums)
    carried = [i for i in range(num_carries) if i not in stacked]

    xs, ys = _Scanned(interp, eqn, rest[num_carries:]), exits[num_carries:]
    stacks = [_Stack(exit, [*consts, *xs.values]) for exit in ys]
    keys: dict[int, tuple] = {}

    def body(carry: dict[int, jax.Array], slices: list) -> tuple[dict, tuple]:
        inputs = {i: boundaries.inside(initial[i], carry[i]) for i in carried}
        inputs |= {i: values.filled(exits[i].aval, 0) for i in stacked}
        starts = [inputs[i] for i in range(num_carries)]
        results = interp.run(eqn.params["jaxpr"], *consts, *starts, *xs.parts(slices))
        terms, pieces = {}, {}
        for i in stacked:
            if isinstance(rows := results[i], Sparse):
                exits[i].send_rows(rows)
                if summands := rows.summands:
                    keys[i], pieces[i] = zip(*summands.pieces.items(), strict=True)
                    others = summands.others or [values.no_rows(rows.aval, rows.axes)]
                    rows = values.concatenate(rows.aval, *others)
                parts = Parts(rows.values, rows.ids, rows.known.pooled)
                terms[i] = parts._replace(split=rows.entries.split_parts()), rows.stamp
            elif not values.is_zero(rows):
                sums.discard(i)
        carry = {i: exits[i].send_array(results[i]) for i in carried}
        sent = list(map(_Stack.send, stacks, results[num_carries:]))
        return carry, (terms, pieces, sent)

    carry, (terms, pieces, sent) = jax.lax.scan(
        body,
        {i: exits[i].send_array(initial[i]) for i in carried},
        xs.arrays(),
        **{name: eqn.params[name] for name in ("length", "reverse", "unroll")},
    )

    def final(i: int) -> Value:
        if i in carry:
            return exits[i].receive_array(carry[i])
        if i not in terms:
            return initial[i]
        stacked, stamps = terms[i]
        if (pooled := stacked.pooled) and pooled.bags is not None:
            steps, count = pooled.values.shape[:2]
            bags = pooled.bags + jnp.arange(steps, dtype=jnp.int32)[:, None] * count
            stacked = stacked._replace(pooled=pooled._replace(bags=bags))
        parts = _end_to_end(stacked._replace(split=()))
        if eqn.params["length"]:
            parts = parts._replace(split=tuple(map(_still_split, stacked.split)))
        parts = parts._replace(stamp=None if stamps is None else stamps.max(initial=0))
        parts = parts._replace(pooled=None) if parts.ids.size == 0 else parts
        rows = exits[i].receive_rows(parts)
        if i in pieces and eqn.params["length"]:
            joined = dict(zip(keys[i], _end_to_end(pieces[i]), strict=True))
            rows = values.of_summands(rows, [Summands(joined, (rows,))])
        if not isinstance(start := initial[i], Sparse):  # the carry started as zeros
            return rows
        if (total := values.sum_of(rows.aval, start, rows)) is not None:
            return total
        leak = interp.new_leak(rows, interp.blamed(eqn))
        return interp.computed(start.dense() + rows.dense(), rows.aval, eqn, leak)

    return [*map(final, range(num_carries)), *map(_Stack.receive, stacks, sent)]


class _Scanned:
    """The arrays that a `scan` runs over.

    A stack of tables is not sliced: the body gets an index, and looks up rows in the
    whole stack. An earlier `scan`'s stacked result is recomputed from its `Recipe`.
    """

    def __init__(self, interp: Interpreter, eqn: Eqn, xs: Sequence[Value]) -> None:
        self._interp, self._eqn, self.values = interp, eqn, xs
        self._avals = [var.aval for var in eqn.invars[len(eqn.invars) - len(xs) :]]

    def arrays(self) -> list[PyTree]:
        def array(value: Value, aval: Aval) -> PyTree:
            if isinstance(value, Stacked):
                return value.inputs
            if self._stays_whole(value, aval):
                return jnp.arange(self._eqn.params["length"])
            return boundaries.entering(self._interp, self._eqn, value)

        return list(map(array, self.values, self._avals))

    def parts(self, slices: Sequence[PyTree]) -> list[Value]:

        def part(value: Value, aval: Aval, given: PyTree) -> Value:
            if isinstance(value, Stacked):
                return value.recipe.follow(self._interp, given)
            if not self._stays_whole(value, aval):
                return given
            index = lambda x, i: jax.lax.dynamic_index_in_dim(x, i, keepdims=False)
            jaxpr = jax.make_jaxpr(index)(aval, given)
            return self._interp.run(jaxpr, value, given)[0]

        return list(map(part, self.values, self._avals, slices))

    def _stays_whole(self, value: Value, aval: Aval) -> bool:
        has_rows = isinstance(value, Table | Sparse) or recipes.has_recipe(value)
        return has_rows and not self._interp.survey.lengths.isdisjoint(aval.shape[1:])


@dataclasses.dataclass
class _Stack:
    """Carries one of a `scan`'s stacked outputs out of the loop's body."""

    exit: Exit
    outside: Sequence[Value]
    _recipe: recipes.Recipe | None = None

    def send(self, value: Value) -> tuple[Parts, list[jax.Array]]:
        interp, inputs = self.exit.interp, list[jax.Array]()
        if isinstance(value, Sparse) and value.stamp is None and _may_list(self.exit):
            self.exit.send_rows(value)
            return Parts(value.values, value.ids), inputs
        if interp.survey.lengths and recipes.has_recipe(value):
            self._recipe, inputs = recipes.Recipe.of(value, self.outside)
        return Parts(self.exit.send_array(value)), inputs

    def receive(self, sent: tuple[Parts, list[jax.Array]]) -> Value:
        (parts, inputs), shape = sent, self.exit.aval.shape
        if self._recipe:
            origin = self.exit.interp.blamed(self.exit.eqn)
            return Stacked(parts.values, origin, recipe=self._recipe, inputs=inputs)
        if parts.ids is None:
            return self.exit.receive_array(parts.values)
        rows = self.exit.receive_rows(_end_to_end(parts))
        own = Selection(shape, tuple(1 + a for a in rows.axes), rows.ids).indices()
        steps = jax.lax.broadcasted_iota(jnp.int32, parts.ids.shape, 0).ravel()
        listed = Selection.at(shape, {0: steps} | own)
        rows = rows.replaced(ids=listed.ids, row_dims=listed.row_dims)
        return dataclasses.replace(rows, axes=listed.axes)


def _may_list(exit: Exit) -> bool:
    """Whether a `scan`'s output may be sparse, with few enough rows for int32 ids."""
    aval = exit.aval
    if not (exit.interp.may_be_sparse(aval) and isinstance(aval.size, int)):
        return False
    return aval.size // max(aval.shape[-1], 1) <= MAX_ROWS


def _while(interp: Interpreter, eqn: Eqn, *operands: Value) -> Results:
    if not interp.has_work_in(eqn):
        return None
    params, exits = eqn.params, boundaries.exits(interp, eqn)
    if params["cond_jaxpr"].out_avals[0].ndim:  # `while_loop` needs a scalar condition
        return None
    split = params["cond_nconsts"]
    start = split + params["body_nconsts"]

    def run(jaxpr: Jaxpr, consts: Sequence[Value], carry: list) -> list[Value]:
        inputs = map(boundaries.inside, operands[start:], carry)
        return interp.run(jaxpr, *consts, *inputs)

    def goes_on(carry: list[jax.Array]) -> jax.Array:
        return values.dense(run(params["cond_jaxpr"], operands[:split], carry)[0])

    def body(carry: list[jax.Array]) -> list[jax.Array]:
        results = run(params["body_jaxpr"], operands[split:start], carry)
        return list(map(Exit.send_array, exits, results))

    initial = list(map(Exit.send_array, exits, operands[start:]))
    final = jax.lax.while_loop(goes_on, body, initial)
    return list(map(Exit.receive_array, exits, final))


EVALUATORS = {"scan": _scan, "while": _while}
