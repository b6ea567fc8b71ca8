"""One primitive for the row operations of several tables, which then travel together.

The primitive is a call, whose body holds independent row operations. So analyses see
each operation as before. Only its lowering differs: it runs them all in one function on
each device, where `collectives.py` can merge what they send.
"""

import functools
import itertools
from collections.abc import Hashable, Sequence
from typing import Any

import jax

from sparse_optax._src.base import jax_internals, kinds
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.base.jax_internals import Eqn, Jaxpr
from sparse_optax._src.base.merging import Merger, in_lists
from sparse_optax._src.rows import dispatch, shards, split


def _kind_of(eqn: Eqn) -> Hashable:
    if eqn.primitive is _joint_p:
        return id(eqn)  # a kind of its own, so that it is never merged again
    if not dispatch.operands_of(eqn).parts:
        return None
    meshes = (x.aval.sharding.mesh for x in eqn.invars)
    return next((mesh for mesh in meshes if not mesh.empty), None)


def _run(eqns: Sequence[Eqn], operands: list[list[jax.Array]]) -> list[list[jax.Array]]:
    def body(operands: list[list[jax.Array]]) -> list[list[jax.Array]]:
        results = []
        for eqn, own in zip(eqns, operands, strict=True):
            with jax_internals.context_of(eqn):
                results.append(jax_internals.bind(eqn, *own))
        return results

    jaxpr = jax.make_jaxpr(body)(operands)
    flat = _joint_p.bind(*itertools.chain(*operands), jaxpr=jaxpr)
    return in_lists(flat, (len(eqn.outvars) for eqn in eqns))


_MERGER = Merger(_kind_of, _run)
joined = _MERGER.merged  # joins the row operations of a jaxpr
together = _MERGER.call  # returns `fn()`, with its row operations joined


def may_join(arrays: PyTree) -> bool:
    """Whether `arrays` are traced on a mesh where operations on them can be joined."""
    flat = [x for x in jax.tree.leaves(arrays) if isinstance(x, jax.Array)]
    return jax_internals.is_traced(flat) and split.may_be_split(shards.mesh_of(*flat))


def _lower(*flat: jax.Array, jaxpr: Jaxpr, **target: Any) -> list[jax.Array]:
    body, _ = jax_internals.open_up(jaxpr)
    arrays = dict(zip(body.invars, flat, strict=True))
    operands = [[arrays[x] for x in eqn.invars] for eqn in body.eqns]
    results = dispatch.lowered([eqn.params for eqn in body.eqns], operands, **target)
    for eqn, own in zip(body.eqns, results, strict=True):
        arrays.update(zip(eqn.outvars, own, strict=True))
    return [arrays[x] for x in body.outvars]


def _separately(*operands: jax.Array, jaxpr: Jaxpr) -> list[jax.Array]:
    return jax_internals.evaluate(jaxpr, *operands)


def _batch(operands: tuple, axes: tuple, jaxpr: Jaxpr) -> list[jax.Array]:
    return shards.vmapped(functools.partial(_separately, jaxpr=jaxpr), operands, axes)


def _drop_results(is_read: list[bool], jaxpr: Jaxpr) -> dict[str, Jaxpr]:
    kept = [i for i, x in enumerate(is_read) if x]
    return dict(jaxpr=jax_internals.without_dead_code(jaxpr, kept))


_joint_p: jax_internals.Primitive = jax_internals.define_primitive(
    kinds.JOINT_CALL,
    lambda *_, jaxpr: jaxpr.out_avals,
    run=_separately,
    lower=_lower,
    for_jvp=_separately,
    batch=_batch,
    drop_results=_drop_results,
)
