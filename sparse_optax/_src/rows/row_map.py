"""A function that is applied to each row of a table alone, as one JAX primitive.

Being one primitive lets `rewrite/` turn `row_map(fn, table)[ids]` into
`row_map(fn, table[ids])` for any `fn`, and interpret only one equation for each table.
"""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax

from sparse_optax._src.base import jax_internals
from sparse_optax._src.base.aliases import PyTree, TreeDef
from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.rows.arrays import Arrays, Mapped

NAME = "sparse_optax_row_map"


@dataclasses.dataclass(frozen=True)
class _Call:
    """The primitive's parameter. `batch_ndim` counts the axes that `vmap` has added."""

    fn: Callable
    operands: TreeDef  # the tree structure of `row_map`'s arguments `(rows, shared)`
    batch_ndim: int = 0

    def __repr__(self) -> str:
        return getattr(self.fn, "__name__", type(self.fn).__name__)


def row_map(fn: Callable, rows: PyTree, shared: PyTree) -> jax.Array:
    """Returns `fn(rows, shared)`, where `fn` must be elementwise in the tree `rows`.

    The result has the shape and dtype of the first array in `rows`, and is
    differentiated as if it were that array. The other arrays in `rows` have that shape
    or a prefix of it. `shared` is a tree of small arrays that all rows use.
    """
    operands, tree = jax.tree.flatten((rows, shared))
    return _row_map_p.bind(*operands, call=_Call(fn, tree))[0]


def operand_axes(eqn: Eqn, axis: int) -> list[int | None]:
    """Returns each operand's axis that lines up with the result's `axis`, or None."""
    call = eqn.params["call"]
    rows = call.operands.children()[0].num_leaves
    return [
        axis if axis < (var.aval.ndim if i < rows else call.batch_ndim) else None
        for i, var in enumerate(eqn.invars)
    ]


def as_mapped(eqn: Eqn, operands: Sequence[jax.Array], row_axes: int) -> Mapped | None:
    """Returns the result of the `row_map` equation `eqn` as a `Mapped` table.

    Returns None under `vmap`, or if a per-row operand has fewer than `row_axes` axes.
    """
    call = eqn.params["call"]
    count = call.operands.children()[0].num_leaves
    table, *slots = operands[:count]
    if call.batch_ndim or any(x.ndim < row_axes for x in slots):
        return None
    given = Arrays(table, tuple(slots), scalars=tuple(operands[count:]))
    return Mapped(_OnListedRows(call), given)


@dataclasses.dataclass(frozen=True)
class _OnListedRows:
    """A `row_map` call as a `RowFn`, in plain JAX so that it can become a program."""

    call: _Call

    def __call__(self, rows: Arrays) -> Arrays:
        return Arrays(values=_like_the_first(self.call, *rows.stored, *rows.scalars))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _like_the_first(call: _Call, *operands: jax.Array) -> jax.Array:
    return _run(*operands, call=call)[0]


@_like_the_first.defjvp
def _first_tangent(call: _Call, primals: tuple, tangents: tuple) -> tuple:
    return _like_the_first(call, *primals), tangents[0]


@functools.partial(jax.jit, static_argnames="call", inline=True)
def _run(*operands: jax.Array, call: _Call) -> list[jax.Array]:
    fn = lambda *operands: call.fn(*call.operands.unflatten(operands))
    for _ in range(call.batch_ndim):
        fn = jax.vmap(fn)
    return [fn(*operands)]


def _result_types(*avals: Aval, call: _Call) -> list[Aval]:
    if all(x.sharding.mesh.empty for x in avals):
        return [avals[0].update(weak_type=False)]
    return jax.make_jaxpr(functools.partial(_run, call=call))(*avals).out_avals


def _batch(operands: tuple, axes: tuple, *, call: _Call) -> list[jax.Array]:
    rows = call.operands.children()[0].num_leaves
    if call.batch_ndim or any(axis is not None for axis in axes[rows:]):
        call = dataclasses.replace(call, batch_ndim=call.batch_ndim + 1)
        rows = len(operands)
    in_front = jax.vmap(lambda *xs: xs, axes[:rows])(*operands[:rows])
    return _row_map_p.bind(*in_front, *operands[rows:], call=call)


_row_map_p: jax_internals.Primitive = jax_internals.define_primitive(
    NAME,
    _result_types,
    run=_run,
    lower=lambda *operands, call, **_: _run(*operands, call=call),
    for_jvp=None,
    batch=_batch,
)
