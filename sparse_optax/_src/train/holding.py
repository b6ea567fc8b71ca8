"""How a `TrainState` holds its fields.

It *stores* arrays whose rows may be waiting. Reading a field *shows* it: computes the
arrays that training with the dense optimizer would have given.
"""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self, TypeVar, dataclass_transform

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.state import flags
from sparse_optax._src.train import owning, saving, tripwire
from sparse_optax._src.train.choices import Choices
from sparse_optax._src.train.owning import Shown
from sparse_optax._src.train.run import Run

_RUN = "params", "opt_state"
# Waiting rows must not be mistaken for weights, so they are saved as `stored_params`.
# The tripwire is saved as `params`: if nothing were, a partial Orbax restore of that
# name would silently return its template.
_TRIPWIRE = "tripwire"
_T = TypeVar("_T")


class _Origin:
    """A weak link from a treedef to the state that was flattened. All compare equal."""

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

    The pytree's leaves are the stored arrays. The first read of a field shows it and
    caches the result, and `replace` turns such a value back into stored arrays.
    """

    _static_names: ClassVar[tuple[str, ...]]
    _data_names: ClassVar[tuple[str, ...]]
    if TYPE_CHECKING:
        _stored: dict[str, PyTree]  # the fields that hold arrays, and the tripwire
        _lags: bool  # whether any stored rows may be waiting
        _shown: dict[str, Shown]  # the fields that have been read
        _trace: object  # the JAX trace that the state was made in
        _is_mapped: bool  # whether it comes from a `tree.map` outside any trace

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        _make_state_class(cls)

    def __getattr__(self, name: str) -> Any:
        """Shows a field that holds arrays. Such fields are not in `vars(self)`."""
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
                return shown.tree  # caching it would leak a tracer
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

    def _plain(self, name: str) -> PyTree:
        """A field with the stock structure, but with its rows not caught up."""
        stored = self._stored[name]
        return waiting.unwrapped(stored) if name == "opt_state" else stored

    def _dense(self, name: str) -> PyTree:
        if not (name in _RUN and self._lags and self._has_arrays):
            return self._plain(name)
        show = Run.dense_params if name == "params" else Run.dense_state
        return self._for_each_replica(lambda run, _: show(run), self._checked_run)

    @property
    def _checked_run(self) -> Run:
        """`_run`, but a broken tripwire raises, or under a trace makes tables NaN."""
        if self._lags:
            tripwire.check(self._wire)
            if jax_internals.is_traced(self._wire):
                return self._run.nan_if(tripwire.is_broken(self._wire))
        return self._run

    @property
    def _wire(self) -> Any:
        """The leaf of `tripwire.py`, or None if no rows can wait."""
        return self._stored.get(_TRIPWIRE)

    def _check_if_mapped(self) -> None:
        """Checks the tripwire only after a `tree.map`: after a step it would block."""
        if self._is_mapped and self._has_arrays:
            tripwire.check(self._wire)
            vars(self)["_is_mapped"] = False

    @property
    def _has_arrays(self) -> bool:
        """False for a state whose leaves are shapes or shardings."""
        return owning.has_arrays([self._stored[x] for x in _RUN])

    def _for_each_replica(self, fn: Callable[[Run, ArrayLike], _T], run: Run) -> _T:
        """`fn(run, step)`, mapped over the axes that `pmap` or `vmap` gave `step`."""
        step, arrays = self._stored["step"], [run.params, run.opt_state]
        call = lambda step, arrays: fn(Run(self.tx, self.tables, *arrays), step)
        batch = getattr(step, "shape", ())
        if all(jnp.shape(x)[: len(batch)] == batch for x in jax.tree.leaves(arrays)):
            for _ in batch:
                call = jax.vmap(call)
        return call(step, arrays)

    def _hold(self, stored: dict[str, PyTree], lags: bool) -> None:
        trace = jax_internals.current_trace()
        vars(self).update(_stored=stored, _lags=lags, _shown={}, _trace=trace)
        vars(self)["_is_mapped"] = False

    def _remember(self, given: Mapping[str, PyTree]) -> None:
        """Keeps the caller's containers, so that assigning into them edits `self`."""
        for name, tree in given.items():
            if owning.has_arrays(tree):
                self._shown[name] = Shown.given(tree, self._shown.get(name))

    def _restart(self) -> None:
        """Turns the stored stock optimizer state into one whose rows can wait."""
        if self._has_arrays:
            self._stored["opt_state"] = self._for_each_replica(Run.started, self._run)
            vars(self)["_lags"] = self._run.lags
            if self._lags:
                self._stored[_TRIPWIRE] = tripwire.fresh(self._stored["step"])

    def _with(self, stored: Mapping[str, PyTree], **static: object) -> Self:
        new = object.__new__(type(self))
        vars(new).update({x: vars(self)[x] for x in self._static_names} | static)
        new._hold(self._stored | dict(stored), self._lags)
        if self._trace == new._trace:
            new._shown.update({k: x for k, x in self._shown.items() if k not in stored})
        return new

    def _with_run(self, run: Run, digest: ArrayLike = 0, **stored: PyTree) -> Self:
        """`digest` is `tripwire.digest_of` the gradients, if there were any."""
        if self._lags:
            stored[_TRIPWIRE] = tripwire.advanced(self._wire, digest)
        return self._with(dict(params=run.params, opt_state=run.opt_state, **stored))

    def _with_edits(self) -> Self:
        """The state after assignments like `state.opt_state.hyperparams[name] = x`."""
        edits = {name: x.tree for name, x in self._shown.items() if x.is_edited}
        return self._replaced(edits) if edits else self

    def _replaced(self, changes: dict[str, PyTree]) -> Self:
        for name in changes.keys() - {*self._data_names, *self._static_names}:
            raise TypeError(f"{type(self).__name__} has no field '{name}' to replace.")
        static = {x: changes[x] for x in self._static_names if x in changes}
        if "tables" in static:
            params = changes.get("params", self._stored["params"])
            static["tables"] = Choices.of(static["tables"], params)
        given = {x: changes[x] for x in self._data_names if x in changes}
        run = {x: given.pop(x) for x in _RUN if x in given}
        new = self._with(owning.copied(given), **static)
        is_same_setup = (new.tx, new.tables) == (self.tx, self.tables)
        if not owning.has_arrays(run) or not (self._has_arrays or len(run) == 2):
            new._stored.update(self._as_stored(run))  # shapes or shardings
            new._shown.clear()
        elif is_same_setup and (kept := self._keeping_rows(run)) is not None:
            new._stored.update(self._as_stored(kept))
            new._remember(run)
        else:  # catch all rows up, and start waiting anew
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

    def _as_stored(self, fields: Mapping[str, PyTree]) -> dict[str, PyTree]:
        """The inverse of `_plain`."""
        like = self._stored["opt_state"]
        return {
            k: waiting.rewrapped(like, x) if k == "opt_state" else x
            for k, x in fields.items()
        }

    def _keeping_rows(self, run: Mapping[str, PyTree]) -> dict[str, PyTree] | None:
        """The new fields with the stored rows, or None if rows must catch up first."""
        shown = self._shown
        if not run.keys() <= shown.keys():
            return None
        kept = {k: shown[k].carried_over(x, self._plain(k)) for k, x in run.items()}
        return None if any(x is None for x in kept.values()) else kept

    @classmethod
    def _child_names(cls, lags: bool) -> tuple[str, ...]:
        return (*cls._data_names, _TRIPWIRE) if lags else cls._data_names

    def _flatten(self) -> tuple[list[PyTree], tuple]:
        state = self._with_edits() if self._shown else self
        static = tuple(map(vars(state).get, self._static_names))
        children = map(state._stored.get, self._child_names(state._lags))
        return list(children), (static, state._lags, _Origin(state))

    def _flatten_with_keys(self) -> tuple[list[tuple[object, PyTree]], tuple]:
        children, layout = self._flatten()
        lags = layout[1]
        renamed = {"params": saving.STORED_PARAMS, _TRIPWIRE: "params"} if lags else {}
        names = (renamed.get(x, x) for x in self._child_names(lags))
        keys = map(jax.tree_util.GetAttrKey, names)
        return list(zip(keys, children, strict=True)), layout

    @classmethod
    def _unflatten(cls, layout: tuple, children: Iterable[PyTree]) -> Self:
        state, (static, lags, origin) = object.__new__(cls), layout
        vars(state).update(zip(cls._static_names, static, strict=True))
        state._hold(dict(zip(cls._child_names(lags), children, strict=True)), lags)
        if lags and (source := origin.state()) is not None:
            state._note_mapped_from(source)
        return state

    def _note_mapped_from(self, source: "Holder") -> None:
        """Breaks the tripwire if a `tree.map` skipped it but changed waiting rows."""
        vars(self)["_is_mapped"] = not jax_internals.is_traced(source._wire)
        arrays = [source._stored[x] for x in _RUN], [self._stored[x] for x in _RUN]
        is_alike = jax.tree.structure(arrays[0]) == jax.tree.structure(arrays[1])
        if self._wire is source._wire and is_alike and source._has_arrays:
            old, new = (x._run.waiting_arrays for x in (source, self))
            self._stored[_TRIPWIRE] = tripwire.broken_if_changed(self._wire, old, new)
