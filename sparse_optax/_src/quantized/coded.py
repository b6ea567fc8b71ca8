"""Running any row operation on a matrix of float32 that is stored as 8-bit codes.

The operation sees a `Coded` in place of its table. Its kernels decode the rows that
they read, and encode those that they write.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from sparse_optax._src.quantized import codes as codes_lib
from sparse_optax._src.quantized import quantize
from sparse_optax._src.rows import dispatch, rounding
from sparse_optax._src.rows.arrays import Arrays, Listing, RowFn, listed_only, per_entry
from sparse_optax._src.rows.backends import xla
from sparse_optax._src.rows.shards import Shard


class Coded(NamedTuple):
    """Stands for the table `dense()`.

    Saved states have these field names.

    Attributes:
        codes: int8 of the table's shape.
        scales: A float32 for each row.
        counter: A uint32 that seeds the rounding of the next write. Inside a row
            operation it is None, since the kernels hold the key.
    """

    codes: Any
    scales: Any
    counter: Any = None

    @property
    def dtype(self) -> np.dtype:
        return jnp.dtype(jnp.float32)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.codes.shape

    @property
    def ndim(self) -> int:
        return self.codes.ndim

    def dense(self) -> jax.Array:
        return codes_lib.decoded(self.codes, self.scales)


def is_coded(x: object) -> bool:
    return isinstance(x, Coded)


def checked(table: Coded, what: str) -> Coded:
    """Returns `table` with JAX arrays. Raises if they have been cast or cut."""
    codes, scales, counter = table = Coded(*map(jnp.asarray, table))
    found = codes.dtype, scales.dtype, counter.dtype, scales.shape, counter.shape
    if found != ("int8", "float32", "uint32", codes.shape[:-1], codes.shape[:-2]):
        raise ValueError(
            f"The state stores {what} as int8, but its codes, scales and counter are "
            f"{[str(jax.typeof(x)) for x in table]}. Do not compute with the leaves of "
            "such a state. Change `state.params`, and pass them to `state.replace`."
        )
    return table


def first_counter(name: str, step: ArrayLike) -> jax.Array:
    return rounding.subkey(rounding.mix(jnp.max(step).astype(jnp.uint32)), name)


def nearest(table: ArrayLike, counter: jax.Array) -> Coded:
    small = quantize.quantize(table)
    return Coded(small.codes, small.scales, counter)


@jax.jit
def encoded(table: jax.Array, counter: jax.Array) -> Coded:
    """Rounds all of `table` stochastically. It may have leading batch axes."""
    counter = jnp.broadcast_to(counter, table.shape[:-2])
    if table.ndim > 2:
        return jax.vmap(encoded)(table, counter)
    # `run` may have used this counter already, so derive another key from it.
    codes, scales = quantize.encoded(table, 8, rounding.mix(~counter))
    return Coded(codes, scales, counter + 1)


@jax.jit(static_argnums=1)
def whole(table: Coded, dtype: np.dtype | str) -> jax.Array:
    return table.dense().astype(dtype)


def run(op: dispatch.RowOp, given: Arrays, wanted: Arrays, row_axes: int) -> Arrays:
    """Like `dispatch.run`, but the table is `Coded`, in `given` and in the result."""
    table, flat = given.table, _flattened(given)
    if not wanted.table:
        return dispatch.run(_OnCodes(op), flat, wanted, row_axes)
    flat = flat._replace(scalars=(*given.scalars, rounding.mix(table.counter.max())))
    slots = wanted.slots or (None,) * len(given.slots)
    wanted = wanted._replace(slots=(*slots, True))
    new = _unflattened(dispatch.run(_OnCodes(op, writes=True), flat, wanted, row_axes))
    return new._replace(table=new.table._replace(counter=table.counter + 1))


def _flattened(given: Arrays) -> Arrays:
    """Makes the codes the table, and the scales the last slot."""
    table = given.table
    return given._replace(table=table.codes, slots=(*given.slots, table.scales))


def _unflattened(given: Arrays) -> Arrays:
    *slots, scales = given.slots
    return given._replace(table=Coded(given.table, scales), slots=tuple(slots))


@dataclasses.dataclass(frozen=True)
class _Decoding:
    """Runs the `RowFn` `fn` on the decoded rows of `_flattened` arrays."""

    fn: RowFn

    def __call__(self, rows: Arrays) -> Arrays:
        rows = _unflattened(rows)
        return self.fn(rows._replace(table=rows.table.dense()))


@dataclasses.dataclass(frozen=True)
class _Recoding:
    """Like `_Decoding`, but also encodes the new rows. The last scalar is the key."""

    fn: RowFn

    def __call__(self, rows: Arrays) -> Arrays:
        *scalars, key = rows.scalars
        new = _Decoding(self.fn)(rows._replace(scalars=tuple(scalars)))
        noise = rounding.noise(key, per_entry(rows.ids, new.table), rows.columns)
        table = Coded(*codes_lib.encoded(new.table, 8, noise=noise))
        return _flattened(new._replace(table=table))


@dataclasses.dataclass(frozen=True)
class _OnCodes:
    """Runs `op` on `_flattened` arrays. If it `writes`, the last scalar is the key."""

    op: Any
    writes: bool = False
    listing: Listing | None = None  # if set, it replaces that of `op`

    @property
    def fn(self) -> RowFn:
        """See `dispatch.MappedLookup`."""
        return _Decoding(getattr(self.op, "fn", xla.as_stored))

    def __call__(self, site: dispatch.Site, given: Arrays) -> Arrays:
        op, wanted, key = self.op, site.wanted, None
        if self.listing is not None:
            op = dataclasses.replace(op, listing=self.listing)
        if self.writes:
            *scalars, key = given.scalars
            key = rounding.skip_rows(key, site.shard.first_row(given.table))
            given = given._replace(scalars=tuple(scalars))
            *slots, wants_scales = wanted.slots
            wanted = wanted._replace(
                table=wanted.table or wants_scales, slots=tuple(slots)
            )
        kernels: Any = _CodedKernels(site.kernels, site.shard, key)
        new = op(dispatch.Site(kernels, site.shard, wanted), _unflattened(given))
        if not self.writes:
            return new
        return _flattened(new._replace(table=new.table or Coded(None, None)))


@dataclasses.dataclass(frozen=True)
class _CodedKernels:
    """The `kernels` of a back end, extended to tables that are `Coded`."""

    kernels: xla.Kernels
    shard: Shard
    key: Any

    def __getattr__(self, name: str) -> Any:
        return getattr(self.kernels, name)

    def gather(self, table: Any, ids: jax.Array, row_axes: int = 1) -> jax.Array:
        if not isinstance(table, Coded):
            return self.kernels.gather(table, ids, row_axes)
        return self.gather_through(xla.as_stored, Arrays(table, ids=ids), row_axes)

    def gather_through(self, fn: RowFn, given: Arrays, row_axes: int) -> jax.Array:
        return self.kernels.gather_through(_Decoding(fn), _flattened(given), row_axes)

    def pool(self, fn: RowFn, given: Arrays) -> jax.Array:
        if not isinstance(given.table, Coded):
            return self.kernels.pool(fn, given)
        return self.kernels.pool(_Decoding(fn), _flattened(given))

    def scatter(self, table: Any, ids: jax.Array, rows: jax.Array) -> Any:
        if not isinstance(table, Coded):
            return self.kernels.scatter(table, ids, rows)
        rows = listed_only(ids, rows)  # XLA takes minutes to fold large constant rows
        noise = rounding.noise_for(rows, self.key, ids, self.shard)
        new = codes_lib.encoded(rows, 8, self.shard.column_mesh_axes, noise)
        write = lambda old, own: self.kernels.scatter(old, ids, own)
        return Coded(*map(write, table, new))

    def add(self, table: Coded, ids: jax.Array, rows: jax.Array) -> Coded:
        return self.scatter(table, ids, self.gather(table, ids) + rows)

    def run_in_one_pass(
        self, fn: RowFn, given: Arrays, wanted: Arrays, listing: Listing, row_axes: int
    ) -> Arrays | None:
        run = functools.partial(
            self.kernels.run_in_one_pass, listing=listing, row_axes=row_axes
        )
        if not isinstance(given.table, Coded):
            return run(fn, given, wanted)
        if not wanted.table:
            return run(_Decoding(fn), _flattened(given), wanted)
        given = _flattened(given)._replace(scalars=(*given.scalars, self.key))
        new = run(_Recoding(fn), given, wanted._replace(slots=(*wanted.slots, True)))
        return new and _unflattened(new)
