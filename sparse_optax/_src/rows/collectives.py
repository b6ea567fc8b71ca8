"""Sharing collectives between the row operations of several tables, on one device.

Each collective has a latency, which a small batch pays for every table. So the arrays
of independent collectives are laid side by side, and sent as one. XLA does so itself
for sums and minima, but not for an `all_to_all`, nor on the CPU for an `all_gather`.
"""

import functools
import itertools
from collections.abc import Hashable, Iterator, Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.base import jax_internals, jaxprs
from sparse_optax._src.base.jax_internals import Eqn
from sparse_optax._src.base.merging import Merger, in_lists

_Lists = list[list[jax.Array]]


def _kind_of(eqn: Eqn) -> Hashable:
    name = eqn.primitive.name
    if name == "while":
        inside = (x.primitive.name for x in jaxprs.with_inner(eqn))
        return name if "all_to_all" in inside else None
    if name not in ("all_gather", "all_to_all", "ppermute"):
        return None
    # Ids and float32 rows go together, as raw bits. Complex numbers have no such form.
    dtype = eqn.invars[0].aval.dtype
    element = dtype if dtype.kind == "c" else dtype.itemsize
    return name, eqn.params["axis_name"], eqn.params.get("perm"), element


def _run(eqns: Sequence[Eqn], operands: _Lists) -> Iterator[Sequence[jax.Array]]:
    is_loop = eqns[0].primitive.name == "while"
    return iter(_one_loop(eqns, operands)) if is_loop else _one_send(eqns, operands)


def _one_send(eqns: Sequence[Eqn], operands: _Lists) -> Iterator[list[jax.Array]]:
    """Runs collectives along axis 0 as one, on a matrix with a row for each block."""
    first, dtype = eqns[0], operands[0][0].dtype
    is_scatter = first.primitive.name == "all_to_all"
    count = jax.lax.axis_size(first.params["axis_name"]) if is_scatter else 1
    bits = dtype if dtype.kind == "c" else jnp.dtype(f"uint{8 * dtype.itemsize}")
    blocks = [x.view(bits).reshape(count, x.size // count) for (x,) in operands]
    (received,) = jax_internals.bind(first, jnp.concatenate(blocks, 1))
    pieces = jax.lax.split(received, [x.shape[1] for x in blocks], 1)
    for eqn, piece in zip(eqns, pieces, strict=True):
        aval = eqn.outvars[0].aval
        yield [piece.reshape(aval.shape).view(aval.dtype)]


def _one_loop(eqns: Sequence[Eqn], operands: _Lists) -> _Lists:
    """Runs the later rounds of all exchanges, for as long as any has ids to send.

    An exchange that has finished sends only padding, which changes nothing.
    """
    tests, bodies, carries = [], [], []
    for eqn, own in zip(eqns, operands, strict=True):
        counts = eqn.params["cond_nconsts"], eqn.params["body_nconsts"], len(own)
        for_test, for_body, carry = in_lists(own, counts)
        bound = functools.partial(functools.partial, jax_internals.evaluate)
        tests.append(bound(eqn.params["cond_jaxpr"], *for_test))
        bodies.append(bound(eqn.params["body_jaxpr"], *for_body))
        carries.append(carry)

    def each(functions: list, carries: _Lists) -> _Lists:
        return [fn(*carry) for fn, carry in zip(functions, carries, strict=True)]

    goes_on = lambda x: jnp.stack(list(itertools.chain(*each(tests, x)))).any()
    one_round = lambda x: shared(lambda: each(bodies, x))
    return jax.lax.while_loop(goes_on, one_round, carries)


shared = Merger(_kind_of, _run).call
