"""Running a stock transformation as rules, which avoids copying out the listed rows."""

import optax

from sparse_optax._src.base import dtypes, kinds, trees
from sparse_optax._src.engine import step, together
from sparse_optax._src.engine.leaves import Leaves
from sparse_optax._src.engine.program_rule import TABLE, ProgramRule
from sparse_optax._src.engine.queue import Later, Queue
from sparse_optax._src.lazy.stock_call import Probe
from sparse_optax._src.lazy.traced_update import RowPrograms
from sparse_optax._src.rows.programs.program import NotLocalError


class StockRules:
    """Turns the traced update in `probe` into a rule for each sparse leaf.

    Raises:
        NotLocalError: If the update of some leaf cannot be written as a program.
    """

    def __init__(self, probe: Probe) -> None:
        traced, tables, self._slot_paths = probe
        lengths: set[int] = set()
        for table in tables.values():
            arrays = [traced.arrays[i] for i in table.inputs]
            row_dims = arrays[0].shape[: table.row_axes]
            shapes = arrays[0].shape, row_dims
            if any(x.shape not in shapes or x.dtype.kind == "c" for x in arrays):
                raise NotLocalError("complex rows, or state of another shape")
            lengths.update(row_dims)
        # Inline only `kinds.CALLS`: an inlined `custom_jvp` would lose its derivative.
        self._programs = RowPrograms(traced, tables, kinds.CALLS, lengths)
        self._results = {i: self._programs.results_of(i) for i in tables}

    def add_to(
        self, queue: Queue, flat: Leaves, state: optax.OptState
    ) -> tuple[Leaves, optax.OptState]:
        """Steps the dense leaves, and adds the rules of sparse leaves to `queue`."""
        if self._programs.totals:
            flat = flat.with_grads(together.with_sums(queue.run(flat).grads))
        wide = lambda leaf, x: None if leaf.is_sparse else dtypes.widen(x)
        grads = flat.tree.unflatten(wide(x, x.grad) for x in flat)
        params = None
        if flat.params is not None:
            params = flat.tree.unflatten(wide(x, x.param) for x in flat)
        arguments, numbered = (grads, state, params), dict(enumerate(flat))
        steps, new_state = self._programs.run(arguments, numbered, self._results)

        updates, old = flat.tree.flatten_up_to(steps), trees.by_path(state)
        new: dict[str, Later] = {}
        for i, results in self._results.items():
            rule, paths = ProgramRule.of(results), self._slot_paths[i]
            reads_table = TABLE in rule.program.inputs
            part = step.Part(rule, [old[x] for x in paths], reads_table=reads_table)
            updates[i], later = queue.add(part, flat[i], flat[i].grad.stamp)
            new.update(zip(paths, later, strict=True))
        return flat.with_grads(updates), trees.map_by_path(new.get, new_state)
