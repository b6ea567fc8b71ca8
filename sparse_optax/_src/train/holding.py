"""How a `TrainState` stores waiting rows, and catches them up when a field is read."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from sparse_optax._src.base import jax_internals, serialization, trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.trees import Shapes
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.exact import state as exact_state
from sparse_optax._src.state import flags
from sparse_optax._src.train import flattening, owning, saving, starting
from sparse_optax._src.train.choices import Choices
from sparse_optax._src.train.keyed_tables import KeyedRun
from sparse_optax._src.train.owning import Shown
from sparse_optax._src.train.run import Run

_RUN = "params", "opt_state"
# The values that these attributes of a `Holder` have until `_restart` has run.
_NOT_STARTED = dict[str, object](
    _is_started=False, _lags=False, _has_missed=False, _outline=None, _stale_reads=()
)
_T = TypeVar("_T")


def _present(names: tuple[str, ...], keyed: object) -> tuple[str, ...]:
    """Returns the fields that are children of the pytree. Flax's state has no keys."""
    return names if keyed else tuple(x for x in names if x != "vocabularies")


def _make_state_class(cls: Any) -> None:
    """Makes `cls` a frozen dataclass and a pytree, as Flax does with a subclass."""
    inherited = getattr(cls, "_static_names", ()) + getattr(cls, "_data_names", ())
    for name in {"keyed", "vocabularies"} & {*inherited} & {*cls.__annotations__}:
        raise TypeError(f"TrainState has a field '{name}' of its own. Rename yours.")
    dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)
    is_data = lambda meta: meta.get("pytree_node", True) and not meta.get("static")
    cls._static_names = tuple(x.name for x in fields if not is_data(x.metadata))
    cls._data_names = tuple(x.name for x in fields if is_data(x.metadata))
    for name in vars(cls).keys() & cls._data_names:
        delattr(cls, name)  # a default would hide the field from `__getattr__`
    set_fields = cls.__init__

    @functools.wraps(set_fields)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        set_fields(self, *args, **kwargs)
        given = {name: vars(self).pop(name) for name in self._data_names}
        vars(self)["tables"] = Choices.of(self.tables, given["params"])
        given["params"] = self._taken(given["params"], None, given["step"])
        # Copy tracers too, or a `vmap` outside `jit` would return the caller's own
        # arrays in the state, and the next step would delete them.
        apart = lambda x: jnp.copy(x) if jax_internals.is_traced(x) else x
        self._hold(jax.tree.map(apart, owning.copied(given)))
        self._restart()
        self._remember({k: x for k, x in given.items() if k != "opt_state"})
        serialization.register_with_flax(self.__class__, saving.restore)

    cls.__init__, cls._flax_dataclass = init, True
    jax.tree_util.register_pytree_with_keys(
        cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
    )


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Holder:
    """The base of `TrainState`, whose subclasses are frozen dataclasses and pytrees.

    The first read of a field catches up its rows and caches the result. `replace` turns
    such values back into stored arrays. `flattening.py` describes the pytree's leaves.
    """

    _static_names: ClassVar[tuple[str, ...]]
    _data_names: ClassVar[tuple[str, ...]]
    if TYPE_CHECKING:
        _stored: dict[str, PyTree]  # the fields that hold arrays
        _is_started: bool  # whether `_restart` has converted the stock optimizer state
        _outline: Shapes | None  # see `flattening.TreeNotes`
        _lags: bool  # whether the optimizer lets rows wait
        _has_missed: bool  # whether any stored row may be behind the dense run
        _shown: dict[str, Shown]  # the fields that have been read
        # Holds "params" if they were read before an `insert`, and not since.
        # The states that derive from one another share the set.
        _stale_reads: set[str]
        _trace: object  # the JAX trace that the state was made in

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _make_state_class(cls)

    def __getattr__(self, name: str) -> Any:
        """Returns an array field, caught up. Such fields are not in `vars(self)`."""
        if name not in self._data_names or "_stored" not in vars(self):
            raise AttributeError(f"{type(self).__name__} has no attribute '{name}'.")
        if name in self._stale_reads:
            self._stale_reads.clear()
        if name in self._shown:
            return self._shown[name].tree
        stored = [self._stored[x] for x in (_RUN if name in _RUN else [name])]
        if jax_internals.is_traced(stored):
            shown = self._show(name)
            if not self._is_in_own_trace:
                return shown.tree  # caching it would leak a tracer
        else:
            owning.check_alive(stored, name)
            what = f"`state.{name}` is read"
            owning.note_whole_read(self.tx, what, self._stored["step"], stored[0])
            with jax_internals.outside_traces():
                shown = self._show(name)
        return self._shown.setdefault(name, shown).tree

    def __reduce__(self) -> tuple:
        static = tuple(map(vars(self).get, self._static_names))
        children = list(
            map(self._with_edits()._dense_fields().get, self._present_names)
        )
        return self._unflatten, ((static, False, flattening.TreeNotes()), children)

    @property
    def _run(self) -> Run:
        return Run(self.tx, self.tables, *map(self._stored.get, _RUN))

    @property
    def _keyed_run(self) -> KeyedRun:
        return KeyedRun(self._run, self.keyed, self._stored["vocabularies"])

    @property
    def _present_names(self) -> tuple[str, ...]:
        return _present(self._data_names, self.keyed)

    def _plain(self, name: str) -> PyTree:
        """Returns a field in its stock structure, without catching up any rows."""
        stored = self._stored[name]
        return waiting.unwrapped(stored) if name == "opt_state" else stored

    def _is_behind(self, name: str) -> bool:
        return name in _RUN and self._has_missed and self._has_arrays

    def _dense(self, name: str) -> PyTree:
        """Returns a field with its rows caught up, and its int8 tables as stored."""
        if not self._is_behind(name):
            return self._plain(name)
        if name == "opt_state":
            return self._for_each_replica(lambda run, _: run.reading(Run.dense_state))
        caught_up = lambda run: Run(run.tx, run.choices, run.dense_params(), None)
        return self._for_each_replica(lambda run, _: run.writing(caught_up).params)

    def _show(self, name: str) -> Shown:
        """Returns a field as the user sees it."""
        if not (name == "params" and self.tables.storage):
            return Shown.of(self._dense(name), self._plain(name))
        params = stored = self._stored[name]
        if self._is_behind(name):  # `_dense` would round the rows once more
            params = self._for_each_replica(
                lambda run, _: run.reading(Run.dense_params)
            )
        return Shown.of(self.tables.storage.shown(params), stored)

    def _taken(self, params: optax.Params, old: PyTree, step: ArrayLike) -> PyTree:
        """Returns the user's `params` as they are stored. See `Storage.taken`."""
        if not (self.tables.storage and owning.has_arrays(params)):
            return params
        if not owning.has_arrays(old):  # they replace shapes
            old, step = None, 0
        return self.tables.storage.taken(params, old, step)

    @property
    def _has_arrays(self) -> bool:
        run = [self._stored[x] for x in _RUN]
        return bool(jax.tree.leaves(run)) and owning.has_arrays(run)

    def _for_each_replica(self, fn: Callable[[Run, ArrayLike], _T]) -> _T:
        """Calls `fn(run, step)`, under `vmap` if the state has leading batch axes."""
        step, arrays = self._stored["step"], [self._stored[x] for x in _RUN]
        call = lambda step, arrays: fn(Run(self.tx, self.tables, *arrays), step)
        batch = getattr(step, "shape", ())
        if all(jnp.shape(x)[: len(batch)] == batch for x in jax.tree.leaves(arrays)):
            for _ in batch:
                call = jax.vmap(call)
        return call(step, arrays)

    def _hold(self, stored: dict[str, PyTree], **facts: object) -> None:
        trace = jax_internals.current_trace()
        vars(self).update(_NOT_STARTED | facts, _stored=stored, _shown={}, _trace=trace)

    def _remember(self, given: Mapping[str, PyTree]) -> None:
        """Caches the user's trees in `given`, so that later edits to them are seen."""
        for name, tree in given.items():
            if name == "params" and self.tables.storage:
                self._shown.pop(name, None)  # int8 tables are not stored as given
            elif owning.has_arrays(tree):
                self._shown[name] = Shown.given(tree, self._shown.get(name))

    def _restart(self) -> None:
        """Converts the stored optimizer state from stock to a form that can wait."""
        stored = self._stored

        def started(run: Run, step: ArrayLike) -> optax.OptState:
            run = run._replace(opt_state=run.started(step))
            is_stock = not (run.lags or waiting.find_waiting(run.opt_state))
            vars(self)["_outline"] = None if is_stock else Shapes.of(run.opt_state)
            return run.opt_state

        # `jax.tree.map` may give a state of Python numbers, such as a mask of bools.
        # It has no rows that could wait, so its optimizer state is not converted.
        is_number = lambda x: isinstance(x, int | float)
        if self._has_arrays:
            stored["opt_state"] = self._for_each_replica(started)
            if self.keyed and not jnp.ndim(stored["step"]):
                stored["vocabularies"] = self._keyed_run.following_masks().vocabularies
        elif any(map(is_number, jax.tree.leaves(stored["params"]))):
            vars(self)["_outline"] = None
        elif self._outline:
            arrays = self._run.layout, stored["opt_state"], stored["step"]
            stored["opt_state"] = starting.described(self._outline.tree(), *arrays)
        lags = bool(self._outline and exact_state.stepped_paths(self._outline.tree()))
        vars(self).update(_is_started=True, _lags=lags, _has_missed=False)

    def _started(self) -> Self:
        if self._is_started:
            return self
        if jax_internals.is_traced(self._stored):
            (state := self if self._is_in_own_trace else self._with({}))._restart()
            return state
        owning.check_alive(self._stored, "arrays")
        with jax_internals.outside_traces():
            self._restart()
        return self

    @property
    def _is_in_own_trace(self) -> bool:
        return self._trace == jax_internals.current_trace()

    def _with(self, stored: Mapping[str, PyTree], **static: object) -> Self:
        new = object.__new__(type(self))
        vars(new).update({x: vars(self)[x] for x in self._static_names} | static)
        facts = {name: vars(self)[name] for name in _NOT_STARTED}
        new._hold(self._stored | dict(stored), **facts)
        if self._is_in_own_trace:
            new._shown.update({k: x for k, x in self._shown.items() if k not in stored})
        return new

    def _with_run(self, run: Run, **stored: PyTree) -> Self:
        return self._with(dict(params=run.params, opt_state=run.opt_state, **stored))

    def _with_keyed(self, own: KeyedRun) -> Self:
        return self._with_run(own.run, vocabularies=own.vocabularies)

    def _with_edits(self) -> Self:
        """Returns the state with edits like `opt_state.hyperparams[k] = x` applied."""
        edits = {name: x.tree for name, x in self._shown.items() if x.is_edited}
        return self._replaced(edits) if edits else self

    def _replaced(self, changes: dict[str, PyTree]) -> Self:
        for name in changes.keys() - {*self._data_names, *self._static_names}:
            raise TypeError(f"{type(self).__name__} has no field '{name}' to replace.")
        static = {x: changes[x] for x in self._static_names if x in changes}
        if "tables" in static:
            params = changes.get("params", self._run.layout)
            choices = Choices.of(static["tables"], params)
            static["tables"] = dataclasses.replace(choices, storage=self.tables.storage)
        given = {x: changes[x] for x in self._data_names if x in changes}
        run = {x: given.pop(x) for x in _RUN if x in given}
        new = self._with(owning.copied(given), **static)
        taken = lambda x: self._taken(x, self._stored["params"], self._stored["step"])
        is_same_setup = (new.tx, new.tables) == (self.tx, self.tables)
        if not owning.has_arrays(run) or not (self._has_arrays or len(run) == 2):
            # The new state holds shapes or shardings, so it has no rows to catch up.
            new._stored.update({name: self._plain(name) for name in _RUN} | run)
            vars(new).update(_is_started=False, _has_missed=False, _shown={})
        elif is_same_setup and (kept := self._keeping_rows(run)) is not None:
            if "opt_state" in kept:
                like = self._stored["opt_state"]
                kept["opt_state"] = waiting.rewrapped(like, kept["opt_state"])
            if "params" in kept:
                kept["params"] = taken(kept["params"])
            new._stored.update(kept)
            new._stored["opt_state"] = new._run.with_edits_marked(self._run).opt_state
            new._remember(run)
        else:  # catch all rows up, and start waiting anew
            if "params" in run:
                run["params"] = taken(self._as_stored_if_shown(run["params"]))
            for name in _RUN:
                new._shown.pop(name, None)
                new._stored[name] = (
                    owning.copied(run[name]) if name in run else self._dense(name)
                )
            if new._has_arrays:
                new._stored["opt_state"] = flags.all_changed(new._stored["opt_state"])
            new._restart()
            new._remember({k: x for k, x in run.items() if k == "params"})
        new._remember(given)
        return new

    def _as_stored_if_shown(self, params: optax.Params) -> optax.Params:
        """Swaps each int8 table that is as it was shown for the finer, stored one."""
        storage, shown = self.tables.storage, self._shown.get("params")
        if not (storage and shown):
            return params
        dense = storage.tables_in(self._dense("params"))
        names = dict(
            zip(map(id, shown.leaves), trees.names_in(shown.structure), strict=True)
        )
        return storage.changed(
            lambda k, x: dense[k] if names.get(id(x)) == k else x, params
        )

    def _keeping_rows(self, run: Mapping[str, PyTree]) -> dict[str, PyTree] | None:
        """Applies the new fields in `run`, or returns None if rows must catch up."""
        shown = self._shown
        if not run.keys() <= shown.keys():
            return None
        kept = {k: shown[k].carried_over(x, self._plain(k)) for k, x in run.items()}
        return None if any(x is None for x in kept.values()) else kept

    def _dense_fields(self) -> dict[str, PyTree]:
        """Returns the fields with all rows caught up. Outside a trace, stores them too.

        Storing them avoids catching up twice. It also makes a run that was just saved
        continue from the same arrays as a run restored from that checkpoint.
        """
        if self._has_missed and self._has_arrays:
            if jax_internals.is_traced(self._stored):
                # Under our `jit`, leave the warning to `dense_work.py`.
                if not flattening.is_in_our_jit.get():
                    owning.warn_if_leaving_our_jit(self._run.waiting_tables)
                return self._stored | {name: self._dense(name) for name in _RUN}
            owning.check_alive(self._stored, "arrays")
            what, step = "The TrainState is used as a pytree", self._stored["step"]
            owning.note_whole_read(self.tx, what, step, self._stored["params"])
            with jax_internals.outside_traces():
                self._stored.update({name: self._dense(name) for name in _RUN})
                self._restart()
            if self.tables.storage:  # the rows have been rounded since they were read
                self._shown.pop("params", None)
        return self._stored | {"opt_state": self._plain("opt_state")}

    def _flatten(self, own_frames: int = 1) -> tuple[list[PyTree], tuple]:
        state = self._with_edits() if self._shown else self
        is_stored = flattening.wants_stored_form(own_frames)
        state = state._started() if is_stored else state
        fields = state._stored if is_stored else state._dense_fields()
        if state.tables.storage and not owning.has_arrays(fields["params"]):
            fields = fields | dict(
                params=state.tables.storage.described(fields["params"])
            )
        static = tuple(map(vars(state).get, self._static_names))
        notes = flattening.TreeNotes(is_stored, state._outline)
        layout = static, is_stored and state._lags, notes
        return [fields[name] for name in self._present_names], layout

    def _flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], tuple]:
        children, layout = self._flatten(own_frames=2)
        keys = map(jax.tree_util.GetAttrKey, self._present_names)
        return list(zip(keys, children, strict=True)), layout

    @classmethod
    def _unflatten(cls, layout: tuple, children: Iterable[PyTree]) -> Self:
        state, (static, lags, notes) = object.__new__(cls), layout
        vars(state).update(zip(cls._static_names, static, strict=True))
        stored = dict(vocabularies=None)
        stored.update(zip(state._present_names, children, strict=True))
        facts = dict(_is_started=notes.is_stored, _outline=notes.outline)
        state._hold(stored, _lags=lags, _has_missed=lags, **facts)
        return state
