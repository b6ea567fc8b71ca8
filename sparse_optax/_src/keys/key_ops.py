"""The primitive for `find` and `insert`, which picks their kernels at lowering."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import jax_internals, jaxprs
from sparse_optax._src.base.jax_internals import Aval
from sparse_optax._src.keys import admission, key_index
from sparse_optax._src.keys import keys as keys_lib
from sparse_optax._src.keys.key_index import Index, Placing
from sparse_optax._src.keys.loops import Loops, with_one_wait
from sparse_optax._src.rows import shards
from sparse_optax._src.rows.backends import choice
from sparse_optax._src.rows.backends.native import library

_ANYWHERE = Placing()
WAITING = -2  # the row that `insert` gives a key that has not reached `min_count`


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's one parameter. `name` is "find" or "insert"."""

    name: str
    backend: str
    evicts: bool = False
    time_mask: Any = None
    min_count: int = 1
    placing: Placing = _ANYWHERE  # True for its arrays that are operands

    @property
    def num_stored(self) -> int:
        """The number of arrays that an insert changes: the index, and any sketch."""
        return 5 if self.min_count > 1 else 3

    @property
    def policy(self) -> dict[str, Any]:
        return dict(evicts=self.evicts, time_mask=self.time_mask)


def find(index: Index, keys: jax.Array) -> jax.Array:
    if keys.shape[0] == 0:
        return jnp.zeros(0, jnp.int32)
    return _keys_p.bind(*index[:2], keys, call=_Call("find", choice.backend()))[0]


def insert(
    index: Index,
    sketch: Sequence,
    keys: jax.Array,
    evicts: bool,
    time_mask: np.uint32,
    min_count: int,
    placing: Placing = _ANYWHERE,
) -> tuple:
    """Returns `(index, sketch, rows, fresh, evicted)`. See `key_index.insert`.

    `sketch` counts keys that have no row yet. It is empty if `min_count` is 1.
    """
    if not len(keys):
        return index, sketch, jnp.zeros(0, jnp.int32), jnp.zeros(0, jnp.int32), keys
    call = _Call(
        "insert",
        choice.backend(),
        evicts,
        time_mask,
        min_count,
        jax.tree.map(lambda _: True, placing),
    )
    results = _keys_p.bind(*index, *sketch, *jax.tree.leaves(placing), keys, call=call)
    return Index(*results[:3]), results[3:-3], *results[-3:]


def _for_each_key(keys: Aval) -> list[Aval]:
    """Returns the types of an insert's `rows`, `fresh` and `evicted`."""
    whole = keys.sharding.update(spec=jax.P())
    rows = keys.update(shape=keys.shape[:1], dtype=jnp.dtype("int32"), sharding=whole)
    return [rows, rows, keys]


def _result_types(*avals: Aval, call: _Call) -> list[Aval]:
    if len({(x.sharding.mesh, x.manual_axis_type) for x in avals}) > 1:
        return _plain.trace(*avals, call=call).jaxpr.out_avals  # this is slow
    results = _for_each_key(avals[-1])
    return results[:1] if call.name == "find" else [*avals[: call.num_stored], *results]


def _run(
    operands: Sequence[jax.Array], call: _Call, backend: str, loops: Loops
) -> list:
    *stored, keys = operands

    def find(keys: jax.Array) -> jax.Array:
        if backend != "native":
            return key_index.find(stored[0], stored[1], keys, loops)
        rows = jax.ShapeDtypeStruct(keys.shape[:1], jnp.int32)
        return jax.ffi.ffi_call(library.target("find"), rows)(*stored[:2], keys)

    if call.name == "find":
        return [find(keys)]
    end = call.num_stored
    index, sketch, is_waiting = Index(*stored[:3]), stored[3:end], None
    placing = jax.tree.structure(call.placing).unflatten(stored[end:])
    if sketch:
        is_known = find(keys) >= 0
        unknown = jnp.where(is_known[:, None], 0, keys)
        with choice.forced(backend):
            *sketch, seen = admission.counted(sketch[0], sketch[1], unknown, loops)
        is_waiting = keys_lib.is_key(unknown) & (seen < call.min_count)
        keys = jnp.where(is_waiting[:, None], 0, keys)
    insert: Callable = functools.partial(key_index.insert, loops=loops, **call.policy)
    if backend == "native":
        types = [*map(jax.typeof, index), *_for_each_key(jax.typeof(keys))]
        aliases = {i: i for i in range(len(index))}
        own = jax.ffi.ffi_call(
            library.target("insert"), types, input_output_aliases=aliases
        )
        limits = (jnp.zeros(0, jnp.int32) if x is None else x for x in placing)
        results = list(own(*index, keys, *limits, **call.policy))
    else:
        results = jax.tree.leaves(insert(index, keys, placing))
    if is_waiting is not None:
        results[3] = jnp.where(is_waiting, WAITING, results[3])
    return [*results[:3], *sketch, *results[3:]]


@jax.jit(static_argnames="call", inline=True)
def _plain(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    return _run(operands, call, "accelerator", Loops())


def _lower(
    *operands: jax.Array, call: _Call, platform: str, exporting: bool, **_: object
) -> list[jax.Array]:
    mesh = shards.mesh_of(*operands)
    if not exporting and (axes := frozenset(mesh.auto_axes + mesh.explicit_axes)):
        # Every device does all the work, on its own copy of the vocabulary.
        on_one = functools.partial(
            _lower, call=call, platform=platform, exporting=False
        )
        with jax.sharding.use_abstract_mesh(mesh):
            specs = dict[str, Any](in_specs=jax.P(), out_specs=jax.P())
            return jax.shard_map(on_one, **specs, axis_names=axes, check_vma=False)(
                *operands
            )
    backend = "accelerator" if exporting else choice.on(platform, call.backend)
    if platform != "cuda" and call.backend != "accelerator":
        return _run(operands, call, backend, Loops())
    # An insert writes operands 0, 1 and 3 (slots, heads and sketch cells) in place. So
    # if `with_one_wait` runs `work` again, it must get their new values, not the old.
    written = [0, 1, 3][: 2 + (call.min_count > 1)] if call.name == "insert" else []

    def work(stored: dict, loops: Loops) -> tuple[dict, dict]:
        own = [stored.get(i, x) for i, x in enumerate(operands)]
        results = dict(enumerate(_run(own, call, backend, loops)))
        return {i: results.pop(i) for i in written}, results

    stored, others = with_one_wait(work, {i: operands[i] for i in written})
    return jax.tree.leaves(stored | others)


def _batch(operands: tuple, axes: tuple, *, call: _Call) -> list[jax.Array]:
    return jax.vmap(functools.partial(_plain, call=call), axes)(*operands)


_keys_p: jax_internals.Primitive = jax_internals.define_primitive(
    jaxprs.KEY_OPERATION,
    _result_types,
    lower=_lower,
    for_jvp=_plain,
    batch=_batch,
)
