"""What may come before an exact optimizer in a chain.

Its closed form is for rows whose gradient is zero. So an earlier stage must leave such
rows at zero, and must not depend on anything else that they would have done.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src import dtypes, interception, jax_internals, sparse_grad
from sparse_optax._src.autodiff import tracing, values
from sparse_optax._src.autodiff.graph import Graph
from sparse_optax._src.autodiff.interpreter import Interpreter
from sparse_optax._src.autodiff.primitives import EVALUATORS
from sparse_optax._src.autodiff.survey import Survey
from sparse_optax._src.engine import leaves
from sparse_optax._src.engine.leaves import Leaf
from sparse_optax._src.jax_internals import Jaxpr
from sparse_optax._src.pipeline import probing
from sparse_optax._src.sparse_grad import is_sparse


def checker(tx: optax.GradientTransformationExtraArgs) -> Callable[..., None]:
    """Gives `check(updates, state, params, extra, paths)` for the stage `tx`.

    `paths` are those of the leaves that an exact optimizer steps afterwards.
    """
    passed = set()

    def check(updates: Any, state: Any, params: Any, extra: dict, paths: set) -> None:
        if not paths:
            return
        flat, tree = leaves.flatten(updates, params)
        chosen = [
            i for i, x in enumerate(flat) if x.path in paths and is_sparse(x.grad)
        ]
        case = tree, *((i, flat[i].grad.shape) for i in chosen)
        if not chosen or case in passed:
            return
        for i in probing.row_owners(tx, flat, tree, state).values():
            if i in chosen:
                raise _refusal(flat[i], "keeps state for each row")
        update = lambda grads, params: tx.update(grads, state, params, **extra)[0]
        _check_program(update, flat, tree, chosen)
        passed.add(case)

    return check


def with_caution(updates: Any, check: Callable, *arguments: Any) -> Any:
    """`updates`, which will have `check` run if they reach an exact optimizer.

    That is for `optax.chain`, where no stage knows of the next.
    """
    skeleton, arrays = tracing.Skeleton.of(arguments, tracing.is_array)
    avals = list(map(jax.typeof, arrays))

    def caution(paths: set[str]) -> None:
        with interception.interceptor(None):
            jax.make_jaxpr(lambda *xs: check(*skeleton.filled(xs), paths))(*avals)

    def marked(path: tuple, update: Any, given: Any) -> Any:
        if not is_sparse(update) or sparse_grad.is_final(update):
            return update
        earlier = sparse_grad.entries(given).cautions
        cautions = *earlier, (caution, jax.tree_util.keystr(path))
        listed = dataclasses.replace(sparse_grad.entries(update), cautions=cautions)
        return sparse_grad.from_entries(listed)

    return jax.tree.map_with_path(marked, updates, arguments[0], is_leaf=is_sparse)


def _refusal(leaf: Leaf, fault: str) -> ValueError:
    return ValueError(
        f"{leaf.where} is stepped by a sparse_optax.exact optimizer, but a stage "
        f"before it {fault}, so the rows that a batch skips would not follow the dense "
        "run. For weight decay, use the `weight_decay` of exact.adamw. Else keep the "
        "stage off this leaf with sparse_optax.masked, or use a lazy optimizer, such "
        "as sparse_optax.lazy(optax.adamw(...))."
    )


def _check_program(update: Callable, flat: list[Leaf], tree: Any, chosen: list) -> None:
    """Traces `update` with dense arrays in place of the `chosen` leaves."""

    def on_dense(grads: dict, tables: dict) -> tuple:
        grads = tree.unflatten(grads.get(i, x.grad) for i, x in enumerate(flat))
        params = tree.unflatten(tables.get(i, x.param) for i, x in enumerate(flat))
        results = update(grads, None if flat[0].param is None else params)
        return [tree.flatten_up_to(results)[i] for i in chosen], results

    wide = lambda x: jax.ShapeDtypeStruct(x.shape, dtypes.widened_dtype(x.dtype))
    stand_ins = {i: wide(flat[i].grad) for i in chosen}
    closed = jax.make_jaxpr(on_dense)(stand_ins, stand_ins)
    closed = jax_internals.without_dead_code(closed)
    jaxpr, _ = jax_internals.open_up(closed)
    read = {id(x) for eqn in jaxpr.eqns for x in eqn.invars} | {*map(id, jaxpr.outvars)}
    stays_zero = _stays_zero(closed, len(chosen))
    for position, i in enumerate(chosen):
        if not stays_zero[position]:
            raise _refusal(flat[i], "may move a row whose gradient is zero")
        if id(jaxpr.invars[len(chosen) + position]) in read:
            raise _refusal(flat[i], "reads the stored parameters")


def _stays_zero(jaxpr: Jaxpr, count: int) -> list[bool]:
    """Which results are sparse, if the first `count` inputs are."""
    avals = jaxpr.in_avals[:count]
    found: list[bool] = []
    shapes = frozenset(aval.shape for aval in avals)
    interp = Interpreter(EVALUATORS, shapes, Survey(Graph(jaxpr), set()))

    def run(*inputs: jax.Array) -> None:
        one_row = lambda x: values.Sparse(jax.typeof(x), jnp.zeros(1, jnp.int32), x[:1])
        results = interp.run(jaxpr, *map(one_row, inputs[:count]), *inputs[count:])
        found.extend(map(values.is_sparse, results))

    jax.eval_shape(run, *jaxpr.in_avals)
    return found
