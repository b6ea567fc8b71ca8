"""Loops, whose bodies the interpreter runs in turn."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jaxprs
from sparse_optax._src.base.ids import MAX_ROWS
from sparse_optax._src.base.jax_internals import Aval, Eqn, Jaxpr
from sparse_optax._src.jaxpr import carries
from sparse_optax._src.jaxpr.selection import Selection
from sparse_optax._src.rewrite import boundaries, recipes, values
from sparse_optax._src.rewrite.boundaries import Exit
from sparse_optax._src.rewrite.dense_values import Table
from sparse_optax._src.rewrite.forms import Parts
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.values import Sparse, Summands


def _carry_in(initial: Any, array: Any) -> Any:
    """What a loop's body may assume of a carry that started as `initial`."""
    return Table(array, initial.name) if isinstance(initial, Table) else array


def _scan(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any] | None:
    """Turns each carry that only sums up rows into a stack of those rows."""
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

    def survey() -> None:
        _run_scan(interp, eqn, operands, sums)

    if sums:
        jax.eval_shape(survey)
    return _run_scan(interp, eqn, operands, sums)


def _run_scan(
    interp: Interpreter, eqn: Eqn, operands: Sequence[Any], sums: set[int]
) -> list[Any]:
    """Runs `eqn` with the carries in `sums` stacked.

    Those whose terms turn out to be dense are removed from `sums`. The results
    are then wrong, and the caller must run it again.
    """
    num_consts, num_carries = jaxprs.scan_arity(eqn)
    consts, rest = operands[:num_consts], operands[num_consts:]
    initial, exits = rest[:num_carries], boundaries.exits(interp, eqn)
    stacked = frozenset(sums)
    carried = [i for i in range(num_carries) if i not in stacked]

    xs, ys = _Scanned(interp, eqn, rest[num_carries:]), exits[num_carries:]
    stacks = [_Stack(exit, [*consts, *xs.values]) for exit in ys]
    keys: dict[int, tuple] = {}

    def body(carry: dict[int, Any], slices: Any) -> tuple[dict, Any]:
        inputs = [
            _carry_in(start, carry[i])
            if i in carry
            else values.filled(exits[i].aval, 0)
            for i, start in enumerate(initial)
        ]
        results = interp.run(eqn.params["jaxpr"], *consts, *inputs, *xs.parts(slices))
        terms, pieces = {}, {}
        for i in stacked:
            if isinstance(rows := results[i], Sparse):
                exits[i].send_rows(rows)
                if summands := rows.summands:
                    keys[i], pieces[i] = zip(*summands.pieces.items(), strict=True)
                    others = summands.others or [values.no_rows(rows.aval, rows.axes)]
                    rows = values.concatenate(rows.aval, *others)
                terms[i] = Parts(rows.values, rows.ids, rows.known.pooled), rows.stamp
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

    def final(i: int) -> Any:
        if i in carry:
            return exits[i].receive_array(carry[i])
        if i not in terms:
            return initial[i]
        stacked, stamps = terms[i]
        if (pooled := stacked.pooled) and pooled.bags is not None:
            steps, count = pooled.values.shape[:2]
            bags = pooled.bags + jnp.arange(steps, dtype=jnp.int32)[:, None] * count
            stacked = stacked._replace(pooled=pooled._replace(bags=bags))
        parts = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), stacked)._replace(
            stamp=None if stamps is None else stamps.max(initial=0)
        )
        rows = exits[i].receive_rows(
            parts._replace(pooled=None) if parts.ids.size == 0 else parts
        )
        if i in pieces and eqn.params["length"]:
            joined = jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), pieces[i])
            summands = Summands(dict(zip(keys[i], joined, strict=True)), (rows,))
            rows = values.of_summands(rows, [summands])
        if values.is_zero(initial[i]):
            return rows
        total = values.sum_of(rows.aval, initial[i], rows)
        if total is None:
            leak = interp.new_leak(rows, interp.blamed(eqn))
            return interp.computed(
                initial[i].dense() + rows.dense(), rows.aval, eqn, leak
            )
        return total

    return [*map(final, range(num_carries)), *map(_Stack.receive, stacks, sent)]


class _Scanned:
    """The arrays that a `scan` runs over.

    A stack of tables stays whole, and the body looks up its own part. What an earlier
    `scan` stacked is computed again from its recipe.
    """

    def __init__(self, interp: Interpreter, eqn: Eqn, xs: Sequence[Any]) -> None:
        self._interp, self._eqn, self.values = interp, eqn, xs
        self._avals = [var.aval for var in eqn.invars[len(eqn.invars) - len(xs) :]]

    def arrays(self) -> list[Any]:
        def array(value: Any, aval: Aval) -> Any:
            if isinstance(value, recipes.Stacked):
                return value.inputs
            if self._stays_whole(value, aval):
                return jnp.arange(self._eqn.params["length"])
            return boundaries.arrays(self._interp, self._eqn, [value])[0]

        return list(map(array, self.values, self._avals))

    def parts(self, slices: Sequence[Any]) -> list[Any]:
        """Inside the body: each one's part, from the slices of `arrays()`."""

        def part(value: Any, aval: Aval, given: Any) -> Any:
            if isinstance(value, recipes.Stacked):
                return value.recipe.follow(self._interp, given)
            if not self._stays_whole(value, aval):
                return given
            jaxpr = jax.make_jaxpr(_part_of_stack)(aval, given)
            return self._interp.run(jaxpr, value, given)[0]

        return list(map(part, self.values, self._avals, slices))

    def _stays_whole(self, value: Any, aval: Aval) -> bool:
        has_rows = isinstance(value, Table | Sparse) or recipes.has_recipe(value)
        return has_rows and not self._interp.survey.lengths.isdisjoint(aval.shape[1:])


@dataclasses.dataclass
class _Stack:
    """One of the results that a `scan` stacks."""

    exit: Exit
    outside: Sequence[Any]
    _recipe: recipes.Recipe | None = None

    def send(self, value: Any) -> tuple[Parts, list[jax.Array]]:
        interp, aval, inputs = self.exit.interp, self.exit.aval, list[Any]()
        is_listed = isinstance(value, Sparse) and value.stamp is None
        if is_listed and interp.may_be_sparse(aval) and _fits_ids(aval):
            self.exit.send_rows(value)
            return Parts(value.values, value.ids), inputs
        if interp.survey.lengths and recipes.has_recipe(value):
            self._recipe, inputs = recipes.Recipe.of(value, self.outside)
        return Parts(self.exit.send_array(value)), inputs

    def receive(self, sent: tuple[Parts, list[jax.Array]]) -> Any:
        (parts, inputs), shape = sent, self.exit.aval.shape
        if self._recipe:
            origin = self.exit.interp.blamed(self.exit.eqn)
            return recipes.Stacked(
                parts.values, origin, recipe=self._recipe, inputs=inputs
            )
        if parts.ids is None:
            return self.exit.receive_array(parts.values)
        rows = self.exit.receive_rows(
            jax.tree.map(lambda x: jax.lax.collapse(x, 0, 2), parts)
        )
        own = Selection(
            shape, tuple(1 + axis for axis in rows.axes), rows.ids
        ).indices()
        steps = jax.lax.broadcasted_iota(jnp.int32, parts.ids.shape, 0).ravel()
        listed = Selection.at(shape, {0: steps} | own)
        rows = rows.replaced(ids=listed.ids, row_dims=listed.row_dims)
        return dataclasses.replace(rows, axes=listed.axes)


def _part_of_stack(stack: jax.Array, step: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(stack, step, keepdims=False)


def _fits_ids(aval: Aval) -> bool:
    return (
        isinstance(aval.size, int) and aval.size // max(aval.shape[-1], 1) <= MAX_ROWS
    )


def _while(interp: Interpreter, eqn: Eqn, *operands: Any) -> list[Any] | None:
    if not interp.has_work_in(eqn):
        return None
    params, exits = eqn.params, boundaries.exits(interp, eqn)
    if params["cond_jaxpr"].out_avals[0].ndim:  # batched, which `while_loop` refuses
        return None
    split = params["cond_nconsts"]
    start = split + params["body_nconsts"]

    def run(jaxpr: Jaxpr, consts: Sequence[Any], carry: list[Any]) -> list[Any]:
        return interp.run(jaxpr, *consts, *map(_carry_in, operands[start:], carry))

    def goes_on(carry: list[Any]) -> Any:
        return values.dense(run(params["cond_jaxpr"], operands[:split], carry)[0])

    def body(carry: list[Any]) -> list[Any]:
        results = run(params["body_jaxpr"], operands[split:start], carry)
        return list(map(Exit.send_array, exits, results))

    initial = list(map(Exit.send_array, exits, operands[start:]))
    final = jax.lax.while_loop(goes_on, body, initial)
    return list(map(Exit.receive_array, exits, final))


EVALUATORS = {"scan": _scan, "while": _while}
