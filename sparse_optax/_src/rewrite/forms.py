"""Splitting a sparse array into plain arrays, and working out their types."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike

from sparse_optax._src.base import dtypes, jax_internals
from sparse_optax._src.base.aliases import Shape, Size
from sparse_optax._src.base.jax_internals import Aval
from sparse_optax._src.jaxpr.selection import without
from sparse_optax._src.rewrite import values
from sparse_optax._src.rewrite.dense_values import Narrowed
from sparse_optax._src.rewrite.values import Sparse, Value
from sparse_optax._src.rows import placement, shards
from sparse_optax._src.rows.arrays import Arrays, Pooled


@dataclasses.dataclass(frozen=True)
class Form:
    """What is needed, besides a value's shape, to know the types of its `Parts`.

    Attributes:
        count: The number of ids, or None if the value is dense.
        pooled: If the value is the gradient of bags, the length of each `Pooled` array.
        split: `(number of ids, number of rows)` of each batch split over a mesh.
        mesh: That mesh. The type of a gradient that leaves a `scan` may not name it.
    """

    dtype: np.dtype
    count: Size | None = None
    pooled: Pooled | None = None
    unique: bool = False
    stamped: bool = False
    axes: tuple[int, ...] = (0,)
    split: tuple[tuple[int, int], ...] = ()
    mesh: jax.sharding.AbstractMesh | None = None


class Parts(NamedTuple):
    """The plain arrays that make up a value. A dense value has only `values`."""

    values: Any
    ids: Any = None
    pooled: Any = None
    stamp: Any = None
    split: Any = ()


def form_of(value: Value, aval: Aval) -> Form:
    if not isinstance(value, Sparse):
        return Form(value.wide.dtype if isinstance(value, Narrowed) else aval.dtype)
    dtype, known, stamped = value.values.dtype, value.known, value.stamp is not None
    lengths = jax.tree.map(lambda x: x.shape[0], known.pooled)
    form = Form(dtype, value.ids.size, lengths, known.unique, stamped, value.axes)
    parts = value.entries.split_parts() if value.entries.noted_parts else ()
    return dataclasses.replace(
        form,
        split=tuple((len(x.ids), len(x.values)) for x in parts),
        mesh=shards.mesh_of(*jax.tree.leaves(parts)) if parts else None,
    )


def covering(a: Form, b: Form) -> Form:
    """Returns a form that is large enough for values of form `a` and of form `b`."""
    if a == b:
        return a
    dtype = a.dtype if a.dtype == b.dtype else dtypes.wide_dtype(a.dtype, b.dtype)
    if a.count is None or b.count is None:
        return Form(dtype)
    if a.axes != b.axes and a.count != 0 != b.count:
        return Form(dtype)
    count = jax_internals.larger_size(a.count, b.count)
    axes = b.axes if a.count == 0 else a.axes
    return Form(dtype, count, None, a.unique and b.unique, a.stamped or b.stamped, axes)


def part_types(aval: Aval, form: Form) -> Parts:
    if form.count is None:
        return Parts(aval.update(dtype=form.dtype))
    if form.mesh is not None and aval.sharding.mesh.empty:
        aval = aval.update(sharding=jax.NamedSharding(form.mesh, jax.P()))

    def part(shape: Shape, dtype: DTypeLike, *spec: object) -> Aval:
        sharding = aval.sharding.update(spec=jax.P(*spec))
        dtype = np.dtype(dtype)
        return aval.update(shape=shape, dtype=dtype, weak_type=False, sharding=sharding)

    def rows(count: Size) -> Aval:
        columns = without(placement.partitions(aval), form.axes)
        shape = count, *without(aval.shape, form.axes)
        return part(shape, form.dtype, None, *columns)

    def for_each_id(count: Size | None, dtype: DTypeLike) -> Aval | None:
        return None if count is None else part((count,), dtype, None)

    pooled = form.pooled and Pooled(
        rows(form.pooled.values),
        for_each_id(form.pooled.bags, np.int32),
        for_each_id(form.pooled.weights, form.dtype),
    )
    ids = for_each_id(form.count, np.int32)
    stamp = part((), np.uint32) if form.stamped else None
    row_shape, devices = rows(0).shape[1:], aval.sharding.mesh.explicit_axes or None
    split = tuple(
        Arrays(
            ids=part((num_ids,), np.int32, devices),
            values=part((num_rows, *row_shape), form.dtype, devices),
        )
        for num_ids, num_rows in form.split
    )
    return Parts(rows(form.count), ids, pooled, stamp, split)


def take_apart(value: Value, aval: Aval, form: Form) -> Parts:
    """Splits `value` into plain arrays, padded and cast to fit `form`."""
    if form.count is None:
        if form.dtype == aval.dtype:
            return Parts(value)
        array = value.wide if isinstance(value, Narrowed) else values.dense(value)
        return Parts(jnp.asarray(array, form.dtype))
    assert isinstance(value, Sparse)
    rows = value if value.axes == form.axes else values.no_rows(aval, form.axes)
    rows = rows.padded(form.count)
    entries, pooled = rows.values.astype(form.dtype), form.pooled and rows.known.pooled
    split = value.entries.split_parts() if form.split else ()
    split = tuple(x._replace(values=x.values.astype(form.dtype)) for x in split)
    parts = Parts(entries, rows.ids, pooled, split=split)
    if form.stamped:
        stamp = jnp.uint32(0) if rows.stamp is None else rows.stamp
        parts = parts._replace(stamp=stamp)
    return jax.tree.map(placement.like, parts, part_types(aval, form))
