"""Keeping each keyed table, its optimizer state and its vocabulary in step."""

import collections
import dataclasses
import functools
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, NamedTuple, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import checks, dtypes, jax_internals, trees
from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.ids import MAX_ROWS
from sparse_optax._src.catch_up import waiting
from sparse_optax._src.keys import first_rows, replicas
from sparse_optax._src.keys import keys as keys_lib
from sparse_optax._src.keys.keyed import Keyed, KeyedVocabulary, Stored, check_intact
from sparse_optax._src.keys.vocabulary import flat_keys
from sparse_optax._src.rows import last_row, ops, shards
from sparse_optax._src.rows.arrays import Pooled
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.state import boxes, flags
from sparse_optax._src.state.flags import FreezeRowsState, TrackChangesState
from sparse_optax._src.tables import arguments, row_call
from sparse_optax._src.tables.arguments import describe
from sparse_optax._src.train import editing
from sparse_optax._src.train.run import Run

# Each keyed table's name, with its `Keyed`. It is hashable, as a static field must be.
Specs = tuple[tuple[str, Keyed], ...]


def specs_of(keyed: PyTree, params: optax.Params) -> Specs:
    tables, specs = trees.by_name(params), trees.by_name(keyed)
    for name, spec in specs.items():
        if not isinstance(spec, Keyed):
            raise TypeError(f"`keyed` must hold Keyed or None, but has {spec!r:.60}.")
        if name not in tables:
            raise ValueError(
                f"`keyed` has a Keyed at '{name}', but the parameters are "
                f"{list(tables)[:8]}. Give a tree like the parameters."
            )
        shape, dtype = jnp.shape(tables[name]), jnp.result_type(tables[name])
        if not (dtypes.is_float(dtype) and shape and 2 <= shape[0] <= MAX_ROWS):
            raise ValueError(
                f"`keyed`: {describe(name)} is {dtype} of shape {shape}. A keyed table "
                "has floats, and at least two rows: its last is for keys without one."
            )
        first_rows.check(spec.init, describe(name), shape[1:], dtype)
    return tuple(specs.items())


def empty_vocabularies(keyed: PyTree, params: optax.Params) -> PyTree:
    """Returns a vocabulary without keys for each `Keyed` in the tree `keyed`."""
    tables = trees.by_name(params)

    def start(path: tuple, spec: Keyed) -> KeyedVocabulary:
        table = tables[trees.name_of(path)]
        return _beside(table, Stored.empty(spec, table).packed())

    return jax.tree.map_with_path(start, keyed)


def map_vocabularies(change: Callable, vocabularies: PyTree) -> PyTree:
    """Replaces each vocabulary with `change(name of its table, vocabulary)`."""
    is_one = lambda x: isinstance(x, KeyedVocabulary)
    visit = lambda path, x: change(trees.name_of(path), x)
    return jax.tree.map_with_path(visit, vocabularies, is_leaf=is_one)


def with_zero_last_rows(params: optax.Params, names: Collection[str]) -> optax.Params:
    def zeroed(table: Any) -> jax.Array:
        last, zeros = jnp.int32([len(table) - 1]), jnp.zeros((1, *table.shape[1:]))
        return ops.scatter(jnp.asarray(table), last, zeros)

    tables = trees.by_name(params)
    return (
        boxes.with_params(params, {x: zeroed(tables[x]) for x in names})
        if names
        else params
    )


def zeroing_last_rows(run: Run, names: Collection[str]) -> Run:
    zeroed = lambda own: own._replace(params=with_zero_last_rows(own.params, names))
    return run.writing(zeroed) if names else run


def without_last_rows(grads: optax.Updates, names: Collection[str]) -> optax.Updates:
    """Drops the gradient of each keyed table's last row, so that no norm counts it."""

    def dropped(path: tuple, grad: optax.Updates) -> optax.Updates:
        if trees.name_of(path) not in names:
            return grad
        if not sparse_grad.is_sparse(grad):
            return last_row.dropped(jnp.asarray(grad))
        return sparse_grad.from_entries(sparse_grad.entries(grad).without_last_row())

    if not names:
        return grads
    return jax.tree.map_with_path(dropped, grads, is_leaf=sparse_grad.is_sparse)


class KeyedRun(NamedTuple):
    """A `Run` with the vocabularies of its keyed tables."""

    run: Run
    specs: Specs
    vocabularies: PyTree

    def _frozen(self, name: str) -> jax.Array | None:
        """Marks the rows that `freeze_rows` freezes, even partly. Omits the last."""
        states: list[FreezeRowsState] = []
        flags.mapped(states.append, FreezeRowsState, self.run.opt_state)
        masks = (trees.by_name(state.frozen).get(name) for state in states)
        whole = (
            shards.replicate_leading(jnp.asarray(x), x.ndim)
            for x in masks
            if x is not None
        )
        rows = [x.any(range(1, x.ndim))[:-1] for x in whole]
        return functools.reduce(jnp.logical_or, rows) if rows else None

    def _stored(self) -> dict[str, Stored]:
        found: dict[str, Stored] = {}
        note = lambda name, x: found.update({name: Stored.of(x)})
        map_vocabularies(note, self.vocabularies)
        return found

    def _checked(self, where: str) -> dict[str, Stored]:
        if not self.specs:
            raise ValueError(
                f"{where}: this state has no keyed table. Pass `keyed=` to "
                "TrainState.create, with a sparse_optax.Keyed for each."
            )
        stored, tables = self._stored(), trees.by_name(self.run.layout)
        for name, own in stored.items():
            if len(tables[name]) != len(own.slots) + 1:
                raise ValueError(
                    f"{where}: {describe(name)} has {len(tables[name])} rows, but its "
                    f"keys are for {len(own.slots) + 1}. Change its size with "
                    "`resize`, and in a shard_map, do not split a keyed table."
                )
        return stored

    def _with(self, stored: Mapping[str, Stored], run: Run | None = None) -> Self:
        change = lambda name, old: stored[name].packed() if name in stored else old
        vocabularies = map_vocabularies(change, self.vocabularies)
        return self._replace(run=run or self.run, vocabularies=vocabularies)

    def _batches(self, keys: PyTree, where: str) -> "_Batches":
        pairs, tree = jax.tree.flatten_with_path(keys)
        names = [name for name, _ in self.specs]

        def table_of(path: tuple) -> str:
            prefixes = (trees.name_of(path[:i]) for i in range(len(path) + 1))
            if (name := next((x for x in prefixes if x in names), None)) is None:
                raise ValueError(
                    f"{where} has keys at '{trees.name_of(path)}', but the keyed "
                    f"tables are {names[:8]}. Give a tree like `keyed`."
                )
            return name

        given = [keys_lib.checked(x, where) for _, x in pairs]
        flat = [flat_keys(x, where) for x in replicas.from_mesh(given)]
        return _Batches(tree, [table_of(path) for path, _ in pairs], given, flat)

    def writable(self, ids: PyTree, row_axes: PyTree) -> PyTree:
        """Turns the ids in a keyed table's last row into padding. It must stay zero."""
        params, names = self.run.types, dict(self.specs)
        given = arguments.for_tables(ids, params, "`ids`") if names else {}
        if not (names.keys() & given.keys()):
            return ids
        state = waiting.unwrapped(self.run.opt_state)
        row_dims = arguments.row_dims_of(params, state, given, row_axes, "`ids`")

        def kept(name: str, _: object) -> Any:
            if name not in names:
                return given[name]
            own, (length, *inner) = (
                ids_lib.as_integers(given[name], "ids"),
                row_dims[name],
            )
            own = ids_lib.checked(own, length * math.prod(inner))
            return jnp.where(own < (length - 1) * math.prod(inner), own, -1)

        return trees.changed(kept, given, params, keep=False)

    def find(self, keys: PyTree) -> PyTree:
        stored, batches = self._checked("find"), self._batches(keys, "find")
        rows = {name: stored[name].find(x) for name, x in batches.by_table().items()}
        return batches.as_given(stored, rows)

    def insert(self, keys: PyTree, step: Any) -> tuple[Self, PyTree]:
        stored, batches = self._checked("insert"), self._batches(keys, "insert")
        rows, listed, fresh, shared = {}, {}, {}, {}
        for name, own in batches.by_table().items():
            own, share_of = replicas.from_replicas(own)
            stored[name], listed[name], fresh[name] = stored[name].inserted(
                own, jnp.asarray(step).astype(jnp.uint32)
            )
            rows[name], shared[name] = share_of(listed[name]), own
        fresh = {name: x for name, x in fresh.items() if x.size}
        run = editing.reset_clean(self.run, fresh, self._first_rows(shared, fresh))
        # A key's time has changed even if no step follows, so a delta must have it.
        mark = lambda name, x: flags.raised(x, listed[name], x.shape[:1])
        noted = lambda x: x._replace(changed=trees.changed(mark, fresh, x.changed))
        run = run._replace(
            opt_state=flags.mapped(noted, TrackChangesState, run.opt_state)
        )
        return self._with(stored, run), batches.as_given(stored, rows)

    def _first_rows(self, keys: dict, fresh: dict) -> dict[str, Pooled]:
        """Makes new rows, for alike tables at once: a generator is slow to compile."""
        tables, specs = trees.by_name(self.run.types), dict(self.specs)
        alike, values = collections.defaultdict(list), dict[str, Pooled]()
        for name in fresh:
            alike[specs[name].init, tables[name].shape[1:], tables[name].dtype].append(
                name
            )
        for kind, names in alike.items():
            seeds = first_rows.seeds_of({name: keys[name] for name in names})
            is_new = jnp.concatenate([fresh[name] for name in names]) >= 0
            rows = first_rows.made(*kind, seeds, is_new)
            start = 0
            for name in names:
                own = jnp.arange(len(fresh[name]), dtype=jnp.int32)
                values[name] = Pooled(rows, own + ids_lib.as_operand(start, own))
                start += len(own)
        return values

    def remove(self, keys: PyTree) -> Self:
        stored, rows = self._checked("remove"), {}
        for name, own in self._batches(keys, "remove").by_table().items():
            found = stored[name].find(replicas.from_replicas(own)[0])
            rows[name] = row_call.distinct_ids(found)
        return self._without(stored, rows)

    def remove_idle(self, steps: PyTree, step: Any) -> Self:
        stored, rows = self._checked("remove_idle"), {}
        limits = trees.by_name(steps)
        limits = dict.fromkeys(stored, limits[""]) if "" in limits else limits
        for name, limit in limits.items():
            if name not in stored:
                raise ValueError(
                    f"remove_idle has a number at '{name}', but the keyed tables are "
                    f"{list(stored)[:8]}. Give one number, or a tree like `keyed`."
                )
            own = stored[name]
            if isinstance(limit, numbers.Number):
                most = int(own.time_mask)
                checks.check_count("remove_idle: steps", limit, 0, most)
            is_idle = own.idle_rows(jnp.asarray(step).astype(jnp.uint32), limit)
            rows[name] = _marked(is_idle)
        return self._without(stored, rows)

    def _without(self, stored: dict[str, Stored], rows: dict[str, jax.Array]) -> Self:
        rows = {name: x for name, x in rows.items() if x.size}
        new = {k: stored[k].without(x) for k, x in rows.items()}
        tables = trees.by_name(self.run.types)
        zeros = lambda name: jnp.zeros((1, *tables[name].shape[1:]), tables[name].dtype)
        values = {k: Pooled(zeros(k), jnp.zeros_like(x)) for k, x in rows.items()}
        run = editing.reset_clean(self.run, rows, values)
        return self._with(new, run)

    def rebuilt(self) -> Self:
        """Fits the vocabularies to their tables, which may have grown."""
        tables, new = trees.by_name(self.run.layout), {}
        for name, own in self._stored().items():
            if len(tables[name]) <= len(own.slots):
                raise ValueError(
                    f"resize: {describe(name)} is keyed and cannot shrink, as keys "
                    f"would lose their rows. Give it {len(own.slots) + 1} or more."
                )
            own = own.rebuilt(tables[name], self._frozen(name))
            new[name] = Stored.of(_beside(tables[name], own.packed()))
        return self._with(new)

    def following_masks(self) -> Self:
        """Keeps frozen rows off the free lists, after their masks may have changed."""
        tables = trees.by_name(self.run.layout)

        def followed(name: str, own: KeyedVocabulary) -> KeyedVocabulary:
            check_intact(own)
            mask, (arrays,) = self._frozen(name), own.by_policy.values()
            if mask is None and "frozen" not in arrays:
                return own
            if mask is not None and len(mask) != len(arrays["slots"]):
                return own  # `resize` has yet to grow the vocabulary
            return _beside(tables[name], Stored.of(own).following(mask).packed())

        return self._replace(vocabularies=map_vocabularies(followed, self.vocabularies))


def _marked(is_listed: jax.Array) -> jax.Array:
    """Returns the marked rows. Under `jit`, that takes an id or -1 for every row."""
    if jax_internals.is_traced(is_listed):
        return jnp.where(is_listed, jnp.arange(len(is_listed), dtype=jnp.int32), -1)
    rows = np.flatnonzero(is_listed).astype(np.int32)
    return jnp.asarray(ids_lib.padded_to_power_of_two(rows))


def _beside(table: Any, own: KeyedVocabulary) -> KeyedVocabulary:
    """Replicates `own` on the mesh of `table`, if that has one."""
    is_placed = not jax_internals.is_traced(table, own) and isinstance(table, jax.Array)
    if is_placed and isinstance(table.sharding, jax.NamedSharding):
        return jax.device_put(own, table.sharding.update(spec=jax.P()))
    return own


@dataclasses.dataclass(frozen=True)
class _Batches:
    """The leaves of a tree of keys. Several leaves may be for the same table."""

    tree: Any
    tables: list[str]
    given: list[Any]
    flat: list[jax.Array]

    def by_table(self) -> dict[str, jax.Array]:
        lists = collections.defaultdict(list)
        for name, keys in zip(self.tables, self.flat, strict=True):
            lists[name].append(keys)
        return {name: jnp.concatenate(keys) for name, keys in lists.items()}

    def as_given(
        self, stored: Mapping[str, Stored], rows: Mapping[str, jax.Array]
    ) -> PyTree:
        """Cuts each table's `rows` into a tree like that of the keys."""
        starts, leaves = dict.fromkeys(rows, 0), []
        for name, keys, flat in zip(self.tables, self.given, self.flat, strict=True):
            own = jax.lax.slice_in_dim(
                rows[name], starts[name], starts[name] + flat.shape[0]
            )
            leaves.append(stored[name].rows_for(keys, own))
            starts[name] += flat.shape[0]
        return self.tree.unflatten(leaves)
