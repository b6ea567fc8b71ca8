"""How a `TrainState` holds its fields: it stores some arrays, and shows others."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, dataclass_transform

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.state import flags
from sparse_optax._src.train import owning, saving, tripwire
from sparse_optax._src.train.choices import Choices
from sparse_optax._src.train.owning import Shown
from sparse_optax._src.train.run import Run

_RUN = "params", "opt_state"
# Rows that wait must not be taken for weights, so they are saved under another name.
# The tripwire is saved as `params`. With nothing there, a partial restore of that name
# from Orbax would give its template back.
_TRIPWIRE = "tripwire"


class _Origin:
    """Leads from a flattened state back to that state, and counts in no comparison."""

    def __init__(self, state: "Holder | None" = None) -> None:
        self.state = (lambda: None) if state is None else weakref.ref(state)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Origin)

    def __hash__(self) -> int:
        return 0

    def __reduce__(self) -> tuple:
        return _Origin, ()

    def __repr__(self) -> str:
        return "origin"


def _make_state_class(cls: Any) -> None:
    """Makes `cls` a frozen dataclass and a pytree, as Flax does with a subclass."""
    dataclasses.dataclass(frozen=True, eq=False)(cls)
    fields = dataclasses.fields(cls)
    is_static = lambda x: (
        x.metadata.get("static") or not x.metadata.get("pytree_node", True)
    )
    cls._static_names = tuple(x.name for x in fields if is_static(x))
    cls._data_names = tuple(x.name for x in fields if not is_static(x))
    for name in vars(cls).keys() & cls._data_names:
        delattr(cls, name)  # a default would hide the field from `__getattr__`
    set_fields = cls.__init__

    @functools.wraps(set_fields)
    def init(self: Any, *args: Any, **kwargs: Any) -> None:
        set_fields(self, *args, **kwargs)
        given = {name: vars(self).pop(name) for name in self._data_names}
        vars(self)["tables"] = Choices.of(self.tables, given["params"])
        self._hold(owning.copied(given), lags=False)
        self._restart()
        self._remember({k: x for k, x in given.items() if k != "opt_state"})
        saving.register_with_flax(self.__class__)

    cls.__init__, cls._flax_dataclass = init, True
    jax.tree_util.register_pytree_with_keys(
        cls, cls._flatten_with_keys, cls._unflatten, cls._flatten
    )


@dataclass_transform(frozen_default=True, field_specifiers=(dataclasses.field,))
class Holder:
    """The base of `TrainState`, whose subclasses are frozen dataclasses and pytrees.

    The pytree's leaves are the stored arrays. Reading a field computes the dense run's
    from them, once, and `replace` goes the other way.
    """

    _static_names: ClassVar[tuple[str, ...]]
    _data_names: ClassVar[tuple[str, ...]]
    if TYPE_CHECKING:
        _stored: dict[str, Any]  # each field that holds arrays
        _lags: bool  # whether rows of those may wait
        _shown: dict[str, Shown]  # the fields that have been read
        _trace: Any  # the trace that the state was made in
        _is_mapped: bool  # whether it comes from a `tree.map` outside any trace

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _make_state_class(cls)

    def __getattr__(self, name: str) -> Any:
        """Gives each field that holds arrays, since those are not in `vars(self)`."""
        if name not in self._data_names or "_stored" not in vars(self):
            raise AttributeError(f"{type(self).__name__} has no attribute '{name}'.")
        if name in self._shown:
            return self._shown[name].tree
        stored = [self._stored[x] for x in (_RUN if name in _RUN else [name])]
        if jax_internals.is_traced(stored):
            if name in _RUN and self._lags:
                owning.note_traced_read(name, stored)
            shown = Shown.of(self._dense(name), self._plain(name))
            if self._trace != jax_internals.current_trace():
                return shown.tree  # kept, it would outlive its trace
        else:
            owning.check_alive(stored, name)
            owning.note_whole_read(self.tx, name, self._stored["step"], stored[0])
            with jax_internals.outside_traces():
                shown = Shown.of(self._dense(name), self._plain(name))
        return self._shown.setdefault(name, shown).tree

    def __reduce__(self) -> tuple:
        children, layout = self._flatten()
        return self._unflatten, (layout, children)

    @property
    def _run(self) -> Run:
        return Run(self.tx, self.tables, *map(self._stored.get, _RUN))

    def _plain(self, name: str) -> Any:
        """A field in the form that the stock run has, but with the stored rows."""
        stored = self._stored[name]
        return waiting.unwrapped(stored) if name == "opt_state" else stored

    def _dense(self, name: str) -> Any:
        if not (name in _RUN and self._lags and self._has_arrays):
            return self._plain(name)
        show = Run.dense_params if name == "params" else Run.dense_state
        return self._for_each_replica(lambda run, _: show(run), self._checked_run)

    @property
    def _checked_run(self) -> Run:
        """`_run`, to read from. A compiled function cannot raise, so it gets NaN."""
        if self._lags:
            tripwire.check(self._wire)
        if not (self._lags and jax_internals.is_traced(self._wire)):
            return self._run
        return self._run.nan_if(tripwire.is_broken(self._wire))

    @property
    def _wire(self) -> Any:
        """The tripwire, if rows may wait."""
        return self._stored.get(_TRIPWIRE)

    def _check_if_mapped(self) -> None:
        """Other states come from a step, and to look at them would wait for it."""
        if self._is_mapped and self._has_arrays:
            tripwire.check(self._wire)
            vars(self)["_is_mapped"] = False

    @property
    def _has_arrays(self) -> bool:
        """False for a tree like a state, which holds shapes or shardings."""
        return owning.has_arrays([self._stored[x] for x in _RUN])

    def _for_each_replica(self, fn: Callable[[Run, Any], Any], run: Run) -> Any:
        """`fn(run, step)`. Outside `pmap` or `vmap`, all arrays have their axis too."""
        step, arrays = self._stored["step"], [run.params, run.opt_state]
        call = lambda step, arrays: fn(Run(self.tx, self.tables, *arrays), step)
        batch = getattr(step, "shape", ())
        if all(jnp.shape(x)[: len(batch)] == batch for x in jax.tree.leaves(arrays)):
            for _ in batch:
                call = jax.vmap(call)
        return call(step, arrays)

    def _hold(self, stored: dict[str, Any], lags: bool) -> None:
        trace = jax_internals.current_trace()
        vars(self).update(_stored=stored, _lags=lags, _shown={}, _trace=trace)
        vars(self)["_is_mapped"] = False

    def _remember(self, given: Mapping[str, Any]) -> None:
        """As in Flax, a later assignment into these containers changes the state."""
        for name, tree in given.items():
            if owning.has_arrays(tree):
                self._shown[name] = Shown.given(tree, self._shown.get(name))

    def _restart(self) -> None:
        """Makes the state that it holds, which is a stock run's, one that can wait."""
        if self._has_arrays:
            self._stored["opt_state"] = self._for_each_replica(Run.started, self._run)
            vars(self)["_lags"] = self._run.lags
            if self._lags:
                self._stored[_TRIPWIRE] = tripwire.fresh(self._stored["step"])

    def _with(self, stored: Mapping[str, Any], **static: Any) -> Self:
        new = object.__new__(type(self))
        vars(new).update({x: vars(self)[x] for x in self._static_names} | static)
        new._hold(self._stored | dict(stored), self._lags)
        if self._trace == new._trace:
            new._shown.update({k: x for k, x in self._shown.items() if k not in stored})
        return new

    def _with_run(self, run: Run, digest: Any = 0, **stored: Any) -> Self:
        """`digest` is `tripwire.digest_of` the gradients, if there were any."""
        if self._lags:
            stored[_TRIPWIRE] = tripwire.advanced(self._wire, digest)
        return self._with(dict(params=run.params, opt_state=run.opt_state, **stored))

    def _with_edits(self) -> Self:
        """With assignments such as `state.opt_state.hyperparams[name] = x`."""
        edits = {name: x.tree for name, x in self._shown.items() if x.is_edited}
        return self._replaced(edits) if edits else self

    def _replaced(self, changes: dict[str, Any]) -> Self:
        for name in changes.keys() - {*self._data_names, *self._static_names}:
            raise TypeError(f"{type(self).__name__} has no field '{name}' to replace.")
        static = {x: changes[x] for x in self._static_names if x in changes}
        if "tables" in static:
            params = changes.get("params", self._stored["params"])
            static["tables"] = Choices.of(static["tables"], params)
        given = {x: changes[x] for x in self._data_names if x in changes}
        run = {x: given.pop(x) for x in _RUN if x in given}
        new = self._with(owning.copied(given), **static)
        if not owning.has_arrays(run) or not (self._has_arrays or len(run) == 2):
            new._stored.update(self._as_stored(run))  # shapes or shardings
            new._shown.clear()
        elif (new.tx, new.tables) == (self.tx, self.tables) and (
            kept := self._keeping_rows(run)
        ) is not None:
            new._stored.update(self._as_stored(kept))
            new._remember(run)
        else:
            for name in _RUN:
                new._shown.pop(name, None)
                new._stored[name] = (
                    owning.copied(run[name]) if name in run else self._dense(name)
                )
            if self._lags:
                new._stored["opt_state"] = flags.all_changed(new._stored["opt_state"])
            vars(new)["_lags"] = False
            new._restart()
            new._remember({k: x for k, x in run.items() if k == "params"})
        new._remember(given)
        return new

    def _as_stored(self, fields: Mapping[str, Any]) -> dict[str, Any]:
        """The inverse of `_plain`."""
        like = self._stored["opt_state"]
        return {
            k: waiting.rewrapped(like, x) if k == "opt_state" else x
            for k, x in fields.items()
        }

    def _keeping_rows(self, run: Mapping[str, Any]) -> dict[str, Any] | None:
        """These fields with their stored rows, if all rows can go on waiting."""
        if not run.keys() <= self._shown.keys():
            return None
        kept = {
            k: self._shown[k].carried_over(x, self._plain(k)) for k, x in run.items()
        }
        return None if any(x is None for x in kept.values()) else kept

    @classmethod
    def _child_names(cls, lags: bool) -> tuple[str, ...]:
        return (*cls._data_names, _TRIPWIRE) if lags else cls._data_names

    def _flatten(self) -> tuple[list[Any], tuple]:
        state = self._with_edits() if self._shown else self
        static = tuple(map(vars(state).get, self._static_names))
        children = map(state._stored.get, self._child_names(state._lags))
        return list(children), (static, state._lags, _Origin(state))

    def _flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple]:
        children, layout = self._flatten()
        lags = layout[1]
        renamed = {"params": saving.STORED_PARAMS, _TRIPWIRE: "params"} if lags else {}
        keys = (
            jax.tree_util.GetAttrKey(renamed.get(x, x)) for x in self._child_names(lags)
        )
        return list(zip(keys, children, strict=True)), layout

    @classmethod
    def _unflatten(cls, layout: tuple, children: Any) -> Self:
        state, (static, lags, origin) = object.__new__(cls), layout
        vars(state).update(zip(cls._static_names, static, strict=True))
        state._hold(dict(zip(cls._child_names(lags), children, strict=True)), lags)
        if lags and (source := origin.state()) is not None:
            state._note_mapped_from(source)
        return state

    def _note_mapped_from(self, source: "Holder") -> None:
        vars(self)["_is_mapped"] = not jax_internals.is_traced(source._wire)
        arrays = [source._stored[x] for x in _RUN], [self._stored[x] for x in _RUN]
        is_alike = jax.tree.structure(arrays[0]) == jax.tree.structure(arrays[1])
        if self._wire is source._wire and is_alike and source._has_arrays:
            old, new = (x._run.waiting_arrays for x in (source, self))
            self._stored[_TRIPWIRE] = tripwire.broken_if_changed(self._wire, old, new)
