"""The public methods of `TrainState`. `holding.py` says how it stores its fields."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, Self

import jax
import optax

from sparse_optax._src.base import interception, jax_internals, trees
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.keys.keyed import counts_of
from sparse_optax._src.tables import resizing
from sparse_optax._src.tables.editing import reset_rows, write_rows
from sparse_optax._src.train import deltas, editing, keyed_tables, owning, stock_step
from sparse_optax._src.train.choices import Choices
from sparse_optax._src.train.holding import Holder
from sparse_optax._src.train.run import Run, has_sparse

_STATIC = dict(pytree_node=False)


class TrainState(Holder):
    """Flax's `TrainState`, whose step costs only the table rows that its batch uses.

    Under `sparse_optax.jit`, a stock optax optimizer steps only the rows of a table
    that the batch uses. The other rows catch up in closed form when they are needed, so
    the results match dense training. If an optimizer's missed steps have no closed
    form, it takes the dense step, with a `DenseGradientWarning`.

    Subclass it to add fields. It needs no Flax, and `params` may be any pytree.

    Attributes:
        step: The number of calls of `apply_gradients` so far.
        apply_fn: Usually `model.apply`. The state stores it, but never calls it.
        params: The parameters, as dense training would have them. Outside `jit`,
            reading them copies the whole tables, and later steps leave the copy valid.
        tx: The optimizer.
        opt_state: The state of `tx`. Like `params`, it is caught up when it is read.
        tables: The leaves that were marked True or False in `tables=` of `create`.
        keyed: The state's record of `keyed=`, which `from_dense` takes.
        vocabularies: A tree like `keyed=` of `create`, with a `KeyedVocabulary` for
            each keyed table. Outside `jit`, reading them copies them.

    Examples:
        >>> tx = optax.adamw(0.1, weight_decay=1.0)
        >>> state = so.TrainState.create(params=jnp.ones((2000, 2)), tx=tx)
        >>> @so.jit
        ... def step(state, ids):
        ...     grads = jax.grad(lambda table: table[ids].sum())(state.params)
        ...     return state.apply_gradients(grads=grads)
        >>> [round(x, 3) for x in step(state, jnp.array([1])).params[:3, 0].tolist()]
        [0.9, 0.8, 0.9]
    """

    step: int | jax.Array
    apply_fn: Any = dataclasses.field(metadata=_STATIC)
    params: optax.Params
    tx: optax.GradientTransformation = dataclasses.field(metadata=_STATIC)
    opt_state: optax.OptState
    tables: Any = dataclasses.field(default=None, kw_only=True, metadata=_STATIC)
    keyed: Any = dataclasses.field(default=(), kw_only=True, metadata=_STATIC)
    vocabularies: Any = dataclasses.field(default=None, kw_only=True)

    @classmethod
    def create(
        cls,
        *,
        apply_fn: Callable | None = None,
        params: optax.Params,
        tx: optax.GradientTransformation,
        tables: PrefixTree = None,
        keyed: PyTree = None,
        storage: PrefixTree = None,
        **fields: Any,
    ) -> Self:
        """Returns a state at step 0, with its own copy of `params`.

        Args:
            apply_fn: Usually `model.apply`.
            params: Any pytree of arrays.
            tx: Any optax optimizer, or one of ours.
            tables: A prefix tree of `params`. True marks a table, whose rows may wait.
                False marks a leaf that may take the dense step with no warning. With
                None, the choice is guessed from the leaf's shape and name.
            keyed: A tree like `params`, with a `Keyed` for each table that is read by
                raw key. It may leave out the other leaves. See `insert`.
            storage: A prefix tree of `params`, of None or "int8". Such a table is kept
                as 8-bit codes with a scale for each row, and rounded stochastically.
                For a subtree, "int8" means the tables in it that have several columns.
            **fields: The fields that a subclass adds.
        """
        choices = Choices.of(tables, params).stored_as(storage, params)
        specs = keyed_tables.specs_of(keyed, params)
        params = keyed_tables.with_zero_last_rows(params, dict(specs))
        # The moments of a 16-bit table are kept in float32.
        wide = choices.storage.opened(params)
        state = tx.init(stock_step.widened(wide, choices.tables_in(params)))
        fresh = owning.Fresh(state, made_from=params)
        if specs:
            empty = keyed_tables.empty_vocabularies(keyed, params)
            fields |= dict(keyed=specs, vocabularies=empty)
        return cls.from_dense(
            apply_fn=apply_fn,
            params=choices.storage.first(params),
            tx=tx,
            opt_state=fresh,
            tables=choices,
            **fields,
        )

    @classmethod
    def from_dense(
        cls,
        *,
        apply_fn: Callable | None = None,
        params: optax.Params,
        tx: optax.GradientTransformation,
        opt_state: optax.OptState,
        step: int | jax.Array = 0,
        tables: PrefixTree = None,
        storage: PrefixTree = None,
        **fields: Any,
    ) -> Self:
        """Returns a state that resumes plain optax training. See `create`."""
        if fields.get("keyed") and "vocabularies" not in fields:
            raise ValueError(
                "from_dense cannot tell which keys a table's rows belong to. Pass "
                "the `keyed` and `vocabularies` of the state that they are from."
            )
        return cls(
            step=step,
            apply_fn=apply_fn,
            params=params,
            tx=tx,
            opt_state=opt_state,
            tables=Choices.of(tables, params).stored_as(storage, params),
            **fields,
        )

    def to_dense(self) -> tuple[optax.Params, optax.OptState]:
        """Returns the `(params, opt_state)` that plain optax training would have."""
        return self.params, self.opt_state

    def apply_gradients(
        self,
        *,
        grads: optax.Updates,
        extra_args: Mapping[str, Any] | None = None,
        **fields: Any,
    ) -> Self:
        """Returns the state after one step of the optimizer.

        Args:
            grads: A tree like `params`.
            extra_args: Keyword arguments for `tx.update`, such as `value`.
            **fields: Other fields to replace.
        """
        if self._stale_reads:
            raise ValueError(
                "The step reads `params` only before `insert`, when new keys' rows "
                "hold old values. Take the gradient at the state that it returns."
            )
        state = self._with_edits()._started()
        shown = state._shown.get("params")
        grads = keyed_tables.without_last_rows(grads, keyed := dict(self.keyed))
        grads = self.tables.storage.opened(grads)

        def stepped(run: Run) -> Run:
            run = run.stepped(grads, extra_args or {}, shown and shown.tree)
            # An optimizer may move a row that has no gradient, as `add_noise` does.
            return keyed_tables.zeroing_last_rows(run, keyed)

        state._run.warn_if_closed()
        run = state._run.writing(stepped)
        state = state._with_run(run, step=state._stored["step"] + 1)
        if interception.interceptor.value or has_sparse(grads):  # rows may be skipped
            vars(state)["_has_missed"] = state._lags
        return state.replace(**fields)

    def replace(self, **changes: Any) -> Self:
        """Returns a state with these fields changed. Training can continue from it.

        Changing a table, its optimizer state or `tx` costs the whole tables. To change
        only some rows, use `reset_rows` or `write_rows`.
        """
        if not changes:
            return self
        new = self._with_edits()._replaced(changes)
        if not (new.keyed and "params" in changes and new._has_arrays):
            return new
        old, tables = trees.by_name(self._run.layout), trees.by_name(new._run.layout)
        moved = {x for x, _ in new.keyed if tables[x] is not old.get(x)}
        run = keyed_tables.zeroing_last_rows(new._run, moved)
        return new._with_run(run) if moved else new

    def insert(self, keys: PyTree) -> tuple[Self, PyTree]:
        """Gives each new key a row, with new values and a fresh optimizer state.

        Once a table is full, a new key evicts an old one: never a frozen row's, and
        never one that was inserted since the last `apply_gradients`.

        Args:
            keys: A tree like `keyed=`, of results of `as_keys`. It may leave out a
                table, or have a tree of several arrays for one.

        Returns:
            `(state, rows)`. `rows` is a tree like `keys`. A key that got no row has the
            table's last row, which stays zero. Padding has -1, which reads as zero too.
        """
        state = self._with_edits()._started()
        keyed, rows = state._keyed_run.insert(keys, state._stored["step"])
        new = state._with_keyed(keyed)
        if "params" in state._shown and jax_internals.is_traced(state._stored):
            vars(new)["_stale_reads"] = {"params"}
        return new, rows

    def find(self, keys: PyTree) -> PyTree:
        """Returns the rows of `keys` as `insert` does, but admits no key."""
        return self._with_edits()._keyed_run.find(keys)

    def remove(self, keys: PyTree) -> Self:
        """Forgets `keys`, a tree as for `insert`. Zeroes their rows, frozen or not."""
        state = self._with_edits()._started()
        return state._with_keyed(state._keyed_run.remove(keys))

    def remove_idle(self, steps: PyTree) -> Self:
        """Removes the keys that have not been inserted in the last `steps` steps.

        `steps` is a number, or a tree like `keyed=` of numbers. Frozen rows keep their
        keys. The call goes over the whole tables.
        """
        state = self._with_edits()._started()
        keyed = state._keyed_run.remove_idle(steps, state._stored["step"])
        return state._with_keyed(keyed)

    def key_counts(self) -> PyTree:
        """Returns a tree like `keyed=`, with a dict of uint32 counts for each table.

        `size` keys have a row. Since the start, `admitted` keys got one, and `evicted`
        and `removed` keys lost it. `waiting` counts the times that `insert` gave a key
        no row since it was below `min_count`, and `refused` since there was no room.
        Totals wrap around at 2^32.
        """
        owning.check_alive(self._stored["vocabularies"], "counts")
        count = lambda _, own: counts_of(own)
        return keyed_tables.map_vocabularies(count, self._stored["vocabularies"])

    def read_rows(
        self, ids: PrefixTree, *, row_axes: PrefixTree = None
    ) -> dict[str, PyTree]:
        """Returns the rows at `ids`, caught up. See `sparse_optax.read_rows`."""
        return editing.read(self._with_edits()._run, ids, row_axes)

    def write_rows(
        self,
        ids: PrefixTree,
        rows: Mapping[str, PyTree],
        *,
        row_axes: PrefixTree = None,
    ) -> Self:
        """Writes `rows` at `ids` in a new state. See `sparse_optax.write_rows`."""
        state = self._with_edits()
        ids = state._keyed_run.writable(ids, row_axes)
        run = editing.edited(write_rows, state._run, ids, rows, row_axes)
        return state._with_run(run)

    def reset_rows(
        self, ids: PrefixTree, values: PyTree, *, row_axes: PrefixTree = None
    ) -> Self:
        """Returns the state with some rows reset. See `sparse_optax.reset_rows`."""
        state = self._with_edits()
        ids = state._keyed_run.writable(ids, row_axes)
        run = editing.edited(reset_rows, state._run, ids, values, row_axes)
        return state._with_run(run)

    def resize(self, tables: PyTree, *, row_axes: PrefixTree = None) -> Self:
        """Returns the state with resized tables. See `sparse_optax.resize`."""
        # Some optimizers start a row's state from its values.
        keyed = dict(self.keyed).keys() & trees.by_name(tables).keys()
        tables = keyed_tables.with_zero_last_rows(tables, keyed)
        owning.check_alive(self._stored, "arrays")
        state, opened = self._with_edits(), self.tables.storage.opened
        old = opened(state._dense("params")), state._dense("opt_state")
        params, opt_state = resizing.resize(
            self.tx, *old, opened(tables), row_axes=row_axes
        )
        new = self.replace(params=params, opt_state=opt_state)
        return new._with_keyed(new._keyed_run.rebuilt())

    def take_delta(self) -> tuple[dict[str, Any], Self]:
        """Returns what has changed since the last call, and the state to go on with.

        The optimizer must be inside `track_changes`. The delta is a flat dict of
        arrays: the changed rows with their optimizer state and keys, and all that has
        no rows. If the optimizer also moves skipped rows, every row has changed.
        """
        deltas.check_is_concrete(self._stored, "take_delta")
        state = self._with_edits()
        state._dense_fields()  # brings the stored rows up to date
        state = state._with_keyed(state._keyed_run.rebuilt())
        delta, opt_state = deltas.taken(self.tx, state._dense_fields())
        opt_state = waiting.rewrapped(state._stored["opt_state"], opt_state)
        return delta, state._with(dict(opt_state=opt_state))

    def apply_delta(self, delta: Mapping[str, Any]) -> Self:
        """Returns the state that `take_delta` returned with `delta`.

        This state must be a checkpoint from between that call and the one before, or
        the result of applying that one's delta. If it is not, the call raises.
        """
        deltas.check_is_concrete(self._stored, "apply_delta")
        state = self._with(deltas.applied(self._with_edits()._dense_fields(), delta))
        state = state._with_keyed(state._keyed_run.rebuilt())
        deltas.check_result(state._stored, delta)
        state._restart()
        return state
