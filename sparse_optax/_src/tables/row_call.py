"""What `read_rows`, `write_rows` and `reset_rows` share."""

import dataclasses
import math
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import ids as ids_lib
from sparse_optax._src.base.aliases import PrefixTree, PyTree
from sparse_optax._src.base.trees import Shapes
from sparse_optax._src.exact import current
from sparse_optax._src.rows import ops, shards
from sparse_optax._src.tables import arguments
from sparse_optax._src.tables import owners as owners_lib


@dataclasses.dataclass(frozen=True)
class RowCall:
    """The static arguments of a call such as `read_rows`, whose name is `where`.

    `is_clean` promises flat int32 ids that are in range or -1, and that do not repeat.
    """

    where: str
    tx: optax.GradientTransformation
    tables: tuple[tuple[str, tuple[int, ...]], ...]
    is_clean: bool = False

    @property
    def row_dims(self) -> arguments.RowDims:
        return dict(self.tables)

    def owners(self, params: optax.Params, opt_state: optax.OptState) -> dict[str, str]:
        """Maps the name of each per-row state array to the name of its table."""
        shapes, row_dims = (Shapes.of(params), Shapes.of(opt_state)), self.row_dims
        all_dims, found = owners_lib.find_all(self.tx, *shapes)
        if not row_dims.items() <= all_dims.items():
            return owners_lib.find(self.tx, params, opt_state, row_dims, self.where)
        return {name: table for name, table in found.items() if table in row_dims}

    def distinct(self, ids: Mapping[str, jax.Array]) -> dict[str, jax.Array]:
        return {k: x if self.is_clean else distinct_ids(x) for k, x in ids.items()}

    def gather(self, ids: Mapping, table: str, array: jax.Array) -> jax.Array:
        return ops.gather(array, flat(ids[table]), len(self.row_dims[table]))


def checked(
    where: str,
    tx: optax.GradientTransformation,
    params: optax.Params,
    opt_state: optax.OptState,
    ids: PyTree,
    row_axes: PrefixTree,
) -> tuple[RowCall, dict[str, jax.Array]]:
    current.refuse_caught_up(params, opt_state, where)
    ids = arguments.for_tables(ids, params, f"{where}: `ids`")
    row_dims = arguments.row_dims_of(params, opt_state, ids, row_axes, where)
    for name, dims in row_dims.items():
        what = f"{where}: ids for {arguments.describe(name)}"
        own = ids_lib.as_integers(ids[name], what)
        ids[name] = ids_lib.checked(own, math.prod(dims))
    return RowCall(where, tx, tuple(row_dims.items())), ids


def flat(array: jax.Array, ndim: int | None = None) -> jax.Array:
    """Merges the first `ndim` axes, by default all, into one unsharded axis."""
    ndim = array.ndim if ndim is None else ndim
    return jax.lax.collapse(shards.replicate_leading(array, ndim), 0, ndim)


def distinct_ids(ids: jax.Array) -> jax.Array:
    """Flattens `ids`, and replaces all but the first copy of each id with padding."""
    if not (ids := flat(ids)).size:
        return ids
    return ops.coalesce(ids, jnp.zeros_like(ids, jnp.float32))[0]


def pending_name(number: str, table: str, field: str) -> str:
    return ".".join(filter(None, (number, table.replace("/", "."), field)))
