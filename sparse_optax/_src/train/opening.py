"""Opening the int8 tables of a function's `TrainState`s. See `storage.py`."""

from collections.abc import Callable

import jax

from sparse_optax._src.base import trees
from sparse_optax._src.base.aliases import PyTree, Shape
from sparse_optax._src.quantized.coded import Coded
from sparse_optax._src.sparsify import recoding
from sparse_optax._src.train import donation, storage
from sparse_optax._src.train.state import TrainState


def call(fn: Callable[[PyTree, set[Shape]], PyTree], given: PyTree) -> PyTree:
    """Returns `fn(given, shapes)`, where the int8 tables of these `shapes` are open.

    They are closed again in the states that `fn` returns.
    """
    states = donation.states_in(given)
    closed = [x.tables.storage.closed_in(x._stored["params"]) for x in states]
    shapes = {x.shape for state in states for x in _tables_of(state).values()}
    if storage.are_open.get() or not any(closed):
        return fn(given, shapes)

    def on_floats(floats: list[dict[str, jax.Array]]) -> tuple:
        remaining = iter(floats)

        def opened(state: TrainState) -> TrainState:
            own, params = next(remaining), state._stored["params"]
            return state._with(
                dict(params=state.tables.storage.changed(own.get, params))
            )

        token = storage.are_open.set(True)
        try:
            result = fn(trees.map_nodes(opened, TrainState, given), shapes)
        finally:
            storage.are_open.reset(token)
        return result, list(map(_tables_of, donation.states_in(result)))

    def finished(node: TrainState | Coded) -> PyTree:
        if isinstance(node, Coded):
            return node.dense()
        own, params = node.tables.storage, node._stored["params"]
        # A table that was computed whole has lost its counter. Go on from those given.
        counters = own.counters(None, node._stored["step"])
        for name in counters:
            counters[name] += sum(x[name].counter.max() for x in closed if name in x)
        others = {k: x for k, x in node._stored.items() if k != "params"}
        others = trees.map_nodes(finished, TrainState | Coded, others)
        return node._with(others | dict(params=own.closed(params, counters)))

    result = recoding.call(on_floats, closed)
    return trees.map_nodes(finished, TrainState | Coded, result)


def _tables_of(state: TrainState) -> dict:
    return state.tables.storage.tables_in(state._stored["params"])
