"""Making rules of a stock transformation, so that `lazy` needs no gathered copies."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import dtypes, jaxprs, sparse_grad
from sparse_optax._src.autodiff import tracing
from sparse_optax._src.engine import step, together
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.engine.program_rule import (
    FIRST_SLOT,
    GRADIENT,
    TABLE,
    ProgramRule,
)
from sparse_optax._src.engine.queue import Queue
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.rows.programs.program import Node, NotLocalError, Program
from sparse_optax._src.rows.programs.splitting import Shared
from sparse_optax._src.sparse_grad import is_sparse


def total(node: Node, leaf: Leaf) -> jax.Array:
    """The sum, over the listed rows, of an expression of a sparse gradient."""
    part = step.Part(ProgramRule.of([node], is_total=True))
    sums = sparse_grad.entries(step.step_sparse([part], leaf, False)[0])
    return (sums.known.summed or sums).values.sum()


class StockRules:
    """A stock `update`, split into a rule for each sparse leaf, and all else.

    Args:
        update: `(grads, state, params) -> (updates, state)`.
        flat: The leaves, in the order of `tree`.
        tree: Their structure.
        state: The transformation's state.
        owners: The leaf that each per-row array of `state` follows, by its path.

    Raises:
        NotLocalError: Unless `update` treats each row alone, but for sums over
            whole gradients.
    """

    def __init__(
        self,
        update: Callable,
        flat: list[Leaf],
        tree: Any,
        state: Any,
        owners: dict,
    ) -> None:
        length = splitting.unused_length([x.grad for x in flat], state)
        self._flat, self._tree = flat, tree
        arrays, state_tree = jax.tree.flatten_with_path(state)
        params = [x.param for x in flat if x.param is not None]
        self._slots: dict[int, dict] = {
            i: {} for i, x in enumerate(flat) if is_sparse(x.grad)
        }
        nodes, stand_ins = [], []

        def stand_in(array: Any, i: Any, number: int) -> Any:
            """Rows become arguments of the trace. It closes over all other arrays."""
            is_state = number >= FIRST_SLOT
            if i not in self._slots:
                return array if is_state else dtypes.widen(array)
            own, shape = flat[i].grad.row_axes, flat[i].grad.shape
            dtype = array.dtype if is_state else dtypes.widened_dtype(array.dtype)
            if array.shape not in (shape, shape[:own]) or dtype.kind == "c":
                raise NotLocalError(array.shape)
            # The transformation may tell leaves apart by their number of axes.
            rows = (length, *[1] * (own - 1), *array.shape[own:])
            stand_ins.append(jax.ShapeDtypeStruct(rows, dtype))
            nodes.append(splitting.input_node(number, stand_ins[-1], i))
            return stand_ins[-1]

        given = [stand_in(x.grad, i, GRADIENT) for i, x in enumerate(flat)]
        for path, array in arrays:
            slots = self._slots.get(owners.get(path, -1), {})
            given.append(stand_in(array, owners.get(path), FIRST_SLOT + len(slots)))
            slots[path] = array
        given += [stand_in(x, i, TABLE) for i, x in enumerate(params)]

        trees = (
            tree.unflatten(given[: len(flat)]),
            state_tree.unflatten(given[len(flat) :][: len(arrays)]),
        )
        tables = tree.unflatten(given[len(flat) + len(arrays) :]) if params else None
        is_rows = lambda x: isinstance(x, jax.ShapeDtypeStruct)
        skeleton, _ = tracing.Skeleton.of((*trees, tables), is_rows)
        on_rows = lambda *rows: update(*skeleton.filled(rows))
        jaxpr, shapes = jax.make_jaxpr(on_rows, return_shape=True)(*stand_ins)
        # A custom derivative would be lost in a program, so it is not inlined.
        self._split = splitting.Split(jaxpr, nodes, jaxprs.CALLS, length)
        outputs = self._checked_outputs(owners, trees, shapes)
        steps, self._state = jax.tree.structure(shapes).unflatten(outputs)
        self._steps = tree.flatten_up_to(steps)

    def _checked_outputs(self, owners: dict, before: tuple, after: tuple) -> list:
        """Raises unless the rows of each result are those of its own leaf."""
        if jax.tree.structure(before) != jax.tree.structure(after):
            raise NotLocalError("another structure")
        tables = [i if i in self._slots else None for i in range(len(self._flat))]
        tables += [owners.get(path) for path, _ in jax.tree.leaves_with_path(before[1])]
        shapes, outputs = map(jax.tree.leaves, (before, after)), []
        for i, x, old, new in zip(tables, self._split.outputs, *shapes, strict=True):
            outputs.append(x := x if i is None else splitting.as_node(x, new))
            is_own = (
                isinstance(x, Node) and x.table in (i, None) and old.shape == new.shape
            )
            if not (isinstance(x, Shared) if i is None else is_own):
                raise NotLocalError("a result with other rows")
        # XLA would copy an array that both a sum and the step read.
        for total in self._split.totals:
            program, _ = Program.of([total])
            if program.inputs != {GRADIENT}:
                raise NotLocalError("a sum of stored rows")
        return outputs

    def add_to(self, queue: Queue) -> tuple[Any, Any]:
        """Does the shared work. Returns updates and state as `Queue.add` gives them."""
        flat = list(self._flat)
        if self._split.totals:
            flat = together.with_sums(queue.run_on_all(flat))

        self._split.run(lambda node: total(node, flat[node.table]))
        value = lambda x: jnp.asarray(x.value) if isinstance(x, Shared) else x
        updates, state = jax.tree.map(value, (self._steps, self._state))
        new = dict(jax.tree.leaves_with_path(state))
        for i, slots in self._slots.items():
            own = ProgramRule.of([updates[i], *(new[path] for path in slots)])
            part = step.Part(
                own, [*slots.values()], reads_table=TABLE in own.program.inputs
            )
            stamp = sparse_grad.entries(flat[i].grad).stamp
            updates[i], later = queue.add(part, flat[i], stamp)
            new.update(zip(slots, later, strict=True))
        state = jax.tree.structure(state).unflatten(new.values())
        return self._tree.unflatten(updates), state
