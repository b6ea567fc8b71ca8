"""Checkpoints that hold only the rows and the keys that have changed.

A delta is a flat dict of arrays, named after the leaves of the state's dense form. If a
leaf has an entry for each row of a table, `"ids/<leaf>"` says which rows the delta has.
A vocabulary's chains and free list are left out: both sides build them anew, alike.
"""

from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base import jax_internals, trees
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.trees import Shapes
from sparse_optax._src.rows import ops, rounding
from sparse_optax._src.state import flags
from sparse_optax._src.state.flags import TrackChangesState
from sparse_optax._src.tables import owners, tracking
from sparse_optax._src.train import keyed_tables, owning, storage

Fields = dict[str, PyTree]  # the data fields of a `TrainState`, in the dense form
_IDS, _CHECKSUM = "ids/", "checksum"


def check_is_concrete(fields: Fields, where: str) -> None:
    if jax_internals.is_traced(fields):
        raise ValueError(f"{where} must be called outside jit.")


def _is_rng(x: Any) -> bool:
    return isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jax.dtypes.prng_key)


def _read(saved: Any, old: Any) -> Any:
    """Restores the dtypes that a file of NumPy's cannot name."""
    if _is_rng(old):
        return jax.random.wrap_key_data(saved, impl=jax.random.key_impl(old))
    is_raw = isinstance(saved, np.ndarray) and saved.dtype.type is np.void
    return saved.view(old.dtype) if is_raw else saved


def _named(field: str, name: str) -> str:
    return f"{field}/{name}".rstrip("/")


def _without_derived(fields: Fields) -> Fields:
    """Drops the arrays that a delta leaves out: marks of changes, chains and lists."""
    unmarked = lambda own: own._replace(changed=None)
    opt_state = flags.mapped(unmarked, TrackChangesState, fields["opt_state"])
    is_derived = lambda path: trees.name_of(path[-1:]) in ("heads", "free", "frozen")
    drop = lambda path, x: None if is_derived(path) else x
    vocabularies = jax.tree.map_with_path(drop, fields.get("vocabularies"))
    return fields | dict(opt_state=opt_state, vocabularies=vocabularies)


def taken(
    tx: optax.GradientTransformation, fields: Fields
) -> tuple[dict, optax.OptState]:
    """Returns the delta, and the optimizer's state with no row marked as changed."""
    params, found = fields["params"], list[TrackChangesState]()
    flags.mapped(found.append, TrackChangesState, fields["opt_state"])
    if not found:
        raise ValueError(
            "take_delta needs to know which rows have changed. Make the state with "
            "tx=sparse_optax.track_changes(optimizer)."
        )
    ids, opt_state = tracking.take_changes(fields["opt_state"])
    ids, marks = trees.by_name(ids), trees.by_name(found[0].changed)
    shapes = Shapes.of(storage.as_types(params)), Shapes.of(opt_state)
    row_dims, of_state = owners.find_all(tx, *shapes)
    leaves = storage.tables_of_leaves(params).items()
    table_of = {_named("params", leaf): name for leaf, name in leaves if name in ids}
    for leaf, table in of_state.items():
        if len(row_dims[table]) >= marks[table].ndim:
            table_of[_named("opt_state", leaf)] = table
    slots: dict[str, str] = {}

    def note(table: str, own: PyTree) -> None:
        (leaf,) = (x for x in trees.by_name(own) if x.endswith("/slots"))
        slots[f"{_named('vocabularies', table)}/{leaf}"] = table

    keyed_tables.map_vocabularies(note, fields.get("vocabularies"))
    table_of |= {leaf: x for leaf, x in slots.items() if marks[x].ndim == 1}

    fields = fields | dict(opt_state=opt_state)
    delta: dict[str, Any] = {_CHECKSUM: checksum(fields)}
    for name, array in trees.by_name(_without_derived(fields)).items():
        table = table_of.get(name)
        if table is None or ids[table].size == marks[table].size:
            delta[name] = owning.copy_of(
                jax.random.key_data(array) if _is_rng(array) else array
            )
            continue
        own = ids[table][ids[table] < len(array)] if name in slots else ids[table]
        padded = ids_lib.padded_to_power_of_two(own)
        rows = ops.gather(jnp.asarray(array), jnp.asarray(padded), marks[table].ndim)
        # Keep at least one row, since Orbax cannot save an empty array.
        delta[_IDS + name] = padded[: max(own.size, 1)]
        delta[name] = jax_internals.on_host(rows)[: max(own.size, 1)]
    return delta, opt_state


def applied(fields: Fields, delta: Mapping[str, Any]) -> Fields:
    """Returns `fields` with the arrays of `delta`. Its vocabularies must be rebuilt."""
    own = trees.by_name(_without_derived(fields)).keys()
    given = {x for x in delta if not x.startswith(_IDS)} - {_CHECKSUM}
    if own != given or _CHECKSUM not in delta:
        odd = min(own ^ given, default=_CHECKSUM)
        raise ValueError(
            "apply_delta: the delta is from another kind of state, or not from "
            f"`take_delta`. Only one of them has '{odd}'."
        )
    if np.any(delta["step"] < np.asarray(fields["step"])):
        # The checksum cannot tell, if the delta holds every row.
        raise ValueError(
            f"apply_delta: the delta is from step {delta['step']}, but the state is at "
            f"step {fields['step']}. Apply every later delta in order. If the run set "
            "its step back, do so here too."
        )

    def new(name: str, old: Any) -> Any:
        saved = _read(delta[name], old)
        if (ids := delta.get(_IDS + name)) is None:
            if not isinstance(old, jax.Array):
                return owning.copy_of(saved)
            sharding = old.sharding if old.committed else None
            return jax.device_put(saved, sharding, may_alias=False)
        rows = np.asarray(saved)
        padded = ids_lib.padded_to_power_of_two(np.asarray(ids, np.int32))
        rows = np.pad(rows, [(0, len(padded) - len(ids))] + [(0, 0)] * (rows.ndim - 1))
        return ops.scatter(*map(jnp.asarray, (old, padded, rows)))

    fields = trees.changed(new, own, fields)

    def unmarked(state: TrackChangesState) -> TrackChangesState:
        tables = trees.by_name(storage.as_codes(fields["params"]))
        clear = lambda k, x: ops.full_like(
            jnp.asarray(tables[k]), False, bool, row_axes=x.ndim
        )
        return state._replace(changed=trees.changed(clear, tables, state.changed))

    return fields | dict(
        opt_state=flags.mapped(unmarked, TrackChangesState, fields["opt_state"])
    )


def check_result(fields: Fields, delta: Mapping[str, Any]) -> None:
    if checksum(fields) != delta[_CHECKSUM]:
        raise ValueError(
            "apply_delta: the result is not the state that the delta was taken from. "
            "Start from the last full checkpoint, and apply every later delta in order."
        )


def checksum(fields: Fields) -> np.ndarray:
    """Hashes the arrays that a delta may hold only in part, alike on any mesh."""
    parts = _without_derived(fields)
    arrays = jax.tree.leaves(
        [parts[x] for x in ("params", "opt_state", "vocabularies")]
    )
    sums = [_hashed(x) for x in arrays if jnp.ndim(x)]
    return np.array([np.sum(jax.device_get(sums), dtype=np.uint32)])


@jax.jit
def _hashed(x: jax.Array) -> jax.Array:
    if _is_rng(x):
        x = jax.random.key_data(x)
    x = x.real + x.imag if jnp.iscomplexobj(x) else x
    x = jnp.where(x == x, x, 0)  # devices differ in the bits of NaN
    words = jax.lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    words = words if jnp.issubdtype(x.dtype, jnp.inexact) else x.astype(jnp.uint32)
    for axis in range(x.ndim):  # so that equal values in other places count
        place = jnp.expand_dims(
            jnp.arange(x.shape[axis], dtype=jnp.uint32), range(1, x.ndim - axis)
        )
        words = rounding.mix(words + place)
    return words.sum(dtype=jnp.uint32)
