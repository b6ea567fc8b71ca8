"""An `nnx.Optimizer` that takes the step of a `TrainState` on NNX's variables."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.catch_up.idle import PARAMS
from sparse_optax._src.catch_up.waiting import WaitingState, WaitingTable
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.train import owning
from sparse_optax._src.train.choices import Choices
from sparse_optax._src.train.run import Run
from sparse_optax.nnx import _variables
from sparse_optax.nnx._variables import Cell, Lazy, Pending, dense, is_variable


class Optimizer(nnx.Optimizer):
    """`nnx.Optimizer`, whose step under `sparse_optax.nnx.jit` costs only listed rows.

    It is to NNX what `TrainState` is to Linen. The model and the optimizer always give
    the arrays of dense training, and are saved as usual. Outside
    `sparse_optax.nnx.jit`, the first read of a table after a step costs all of it.

    Args:
        model: The module. The class of its table variables changes to a subclass, so
            a clone made before this call no longer has the same tree structure.
        tx: Any optax optimizer, or a lazy one of ours.
        wrt: A filter for the variables to train, such as `nnx.Param`.
        tables: As in `TrainState.create`, for `nnx.to_pure_dict` of the `wrt` state.
        **kwargs: Passed on to `nnx.Optimizer`.

    Examples:
        >>> from flax import nnx
        >>> ones = nnx.initializers.ones
        >>> model = nnx.Embed(2000, 1, embedding_init=ones, rngs=nnx.Rngs(0))
        >>> tx = optax.adamw(0.1, weight_decay=1.0)
        >>> optimizer = so.nnx.Optimizer(model, tx, wrt=nnx.Param)
        >>> @so.nnx.jit
        ... def step(model, optimizer, ids):
        ...     optimizer.update(model, nnx.grad(lambda m: m(ids).sum())(model))
        >>> step(model, optimizer, jnp.array([1]))
        >>> [round(x, 3) for x in model(jnp.arange(3))[:, 0].tolist()]
        [0.9, 0.8, 0.9]
    """

    def __init__(
        self,
        model: PyTree,
        tx: optax.GradientTransformation,
        *,
        wrt: nnx.filterlib.Filter,
        tables: PrefixTree = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(model, tx, wrt=wrt, **kwargs)
        if exact_state.find(self.opt_state):
            raise ValueError(
                "sparse_optax.nnx.Optimizer takes no optimizer of sparse_optax.exact. "
                "Give it the optax one, such as optax.adamw, which it makes exact."
            )
        variables = self._variables(model)
        self.tables = nnx.static(Choices.of(tables, nnx.to_pure_dict(variables[0])))
        run = self._run(_peeked(variables))
        lengths = {x.shape[:1] for x in run.tables.values()}
        for variable in jax.tree.leaves(variables, is_variable):
            if jnp.shape(variable.get_raw_value())[:1] in lengths:
                _variables.make_lazy(variable)
        # Copy the arrays, since a step deletes them and the caller may still hold them.
        fresh = owning.Fresh(run.opt_state, run.params)
        params, state = owning.copied((run.params, fresh))
        _store(variables, run._replace(params=params, opt_state=state))
        # `nnx.jit` would copy a table that is not trained on every call. So put such
        # tables in a `Cell` too: our `jit` donates the arrays of every `Cell`.
        for path, variable in nnx.to_flat_state(nnx.state(model, nnx.Not(wrt))):
            if is_variable(variable) and not isinstance(variable, Lazy):
                array = variable.get_raw_value()
                named = {str(path[-1]): array}
                if isinstance(array, jax.Array) and Choices().tables_in(named):
                    _variables.make_lazy(variable)
                    _variables.put(variable, _alone(owning.copy_of(array)))

    def update(self, model: PyTree, grads: PyTree, /, **kwargs: Any) -> optax.Updates:
        """Steps the model in place. Using the returned updates reads whole tables.

        Args:
            model: The module.
            grads: From `nnx.grad`.
            **kwargs: Passed on to `tx.update`.
        """
        variables = self._variables(model)
        held = _peeked(variables)
        shown = jax.tree.map(_if_shown, held[0])
        grads, extra = _values((nnx.state(grads, self.wrt), kwargs))
        _store(variables, self._run(held).stepped(grads, extra, shown))
        self.step[...] += 1
        for cell in _variables.whole_cells(held):
            cell.is_spent = True
        change = lambda new, old: new.get_raw_value() - dense(old)
        return jax.tree.map(change, variables[0], held[0], is_leaf=is_variable)

    def _variables(self, model: PyTree) -> tuple[nnx.State, optax.OptState]:
        return nnx.state(model, self.wrt), self.opt_state

    def _run(self, held: tuple) -> Run:
        """Builds a `Run` from `held`, catching up any table that the user edited."""
        whole = _variables.whole_cells(held)
        cells = {
            name: x.cell
            for name, x in trees.by_name(held[0]).items()
            if isinstance(x, Pending)
            and x.cell.table.missed is not None
            and x.cell in whole
        }

        def started(kept: dict[str, Cell]) -> Run:
            is_kept = lambda x: isinstance(x, Pending) and x.cell in kept.values()
            array = lambda x: x.stored if is_kept(x) else dense(x)
            run = Run(self.tx, self.tables, *jax.tree.map(array, held))
            return run._replace(opt_state=run.started(self.step[...]))

        def resumed(state: WaitingState) -> WaitingState:
            names = trees.by_name(state.last_step).keys() & cells.keys()
            time_of = lambda name, _: cells[name].table.last_step
            last_step = trees.changed(time_of, names, state.last_step)
            missed = {waiting.key_of(x): cells[x].table.missed for x in names}
            return state._replace(last_step=last_step, missed=state.missed | missed)

        run = started(cells)
        fresh = {x.name: x for x in waiting.all_tables(run.params, run.opt_state)}
        form = lambda table: jax.tree.map(jnp.shape, table.missed)
        # If a new `tx` records missed steps in another form, catch all rows up first.
        if any(x not in fresh or form(fresh[x]) != form(cells[x].table) for x in cells):
            return started({})
        return run._replace(opt_state=waiting.map_waiting(resumed, run.opt_state))


def _peeked(variables: PyTree) -> PyTree:
    return jax.tree.map(_variables.peek, variables, is_leaf=is_variable)


def _values(tree: PyTree) -> PyTree:
    return trees.map_nodes(lambda x: x.get_raw_value(), nnx.Variable, tree)


def _if_shown(x: object) -> jax.Array | None:
    return x.cell.shown.get(x.key) if isinstance(x, Pending) else None


def _alone(array: jax.Array) -> Pending:
    """Wraps an array with no waiting rows in a `Cell`, so that a step may donate it."""
    return Pending(Cell(WaitingTable(None, {PARAMS: array}, None, None)), PARAMS)  # type: ignore[arg-type]


def _store(variables: tuple, run: Run) -> None:
    pending: dict[int, Pending] = {}
    for table in waiting.all_tables(run.params, run.opt_state):
        cell = Cell(table._replace(name=None))  # type: ignore[arg-type]
        pending |= {id(x): Pending(cell, key) for key, x in table.arrays.items()}

    def store(variable: nnx.Variable, array: jax.Array) -> None:
        held = pending.get(id(array))
        if held is None and isinstance(variable, Lazy):
            held = _alone(array)
        _variables.put(variable, held or array)

    arrays = run.params, waiting.unwrapped(run.opt_state)
    jax.tree.map(store, variables, arrays, is_leaf=is_variable)
