"""The runs whose state is saved, and a program that saves or resumes all of them.

    cd tests
    python -m checkpoints.saved_runs resume FOLDER   # used by the tests
    python -m checkpoints.saved_runs release checkpoints/released   # adds missing files

The files in `released/` were written by a release. They must open in every later
one, so they are never rewritten.
"""

import pathlib
import sys

import flax.serialization
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp

import sparse_optax as so
from support import ALL_OPTIMIZERS, mixed_grads, mixed_params, normal, train

MAX_IDS = {"table": 10, "vector": 10, "dense": 0, "scalar": 0}
_FROZEN = np.arange(len(mixed_params()["table"])) % 3 == 0
_EXACT = so.exact.adamw(0.1, weight_decay=0.1)
RUNS = {name: make("bfloat16", seed=7) for name, make in ALL_OPTIMIZERS.items()} | {
    "accumulate": so.apply_if_finite(
        so.accumulate(so.adam(0.1), 2, max_ids=MAX_IDS), 3
    ),
    "flags": so.track_changes(so.freeze_rows(so.adam(0.1), {"table": _FROZEN})),
    "exact_adam": so.exact.adam(0.1, nesterov=True, eps_root=1e-8),
    "exact_sgd": so.exact.sgd(0.1, momentum=0.9),
    "exact_rmsprop": so.exact.rmsprop(0.1, centered=True),
    "exact_rowwise_adagrad": so.exact.rowwise_adagrad(0.1, weight_decay=0.1),
    "lazy_average": so.exact.average(so.adagrad(0.1), 0.9),
    "exact_flags": so.track_changes(so.freeze_rows(_EXACT, {"table": _FROZEN})),
    "exact_accumulate": so.accumulate(_EXACT, 2, max_ids=MAX_IDS),
}
# One of each kind. For the others, the released files show that a process adds nothing.
RESUMED = "adam", "ftrl", "lazy_adamw", "exact_average", "accumulate", "flags"


def _injected(seed, **options):
    inject = optax.inject_hyperparams(so.sgd, hyperparam_dtype=jnp.float32)
    return inject(0.1, seed=seed, **options)


_PARTS = {"table": "a", "vector": "b", "dense": "a", "scalar": "b"}
# Pipelines in which a rounding is made after the stage that asks for it.
LATE_ROUNDINGS = {
    "then_stock": so.chain(so.adagrad(0.1, seed=1), optax.scale(0.3)),
    "injected": so.chain(_injected(2), optax.clip(0.05)),
    "nearest": so.chain(_injected(2, rounding="nearest"), optax.scale(0.3)),
    "stock_chain": so.chain(optax.chain(so.sgd(0.1, seed=3), so.max_row_norm(seed=4))),
    "partition": so.chain(
        so.partition({"a": so.adam(0.1, seed=5), "b": optax.sgd(0.1)}, _PARTS),
        optax.scale(0.3),
    ),
}


def fresh(name):
    params = mixed_params(jnp.bfloat16)
    return params, RUNS[name].init(params)


def advance(name, run, steps, step=None):
    return train(RUNS[name], run[0], map(mixed_grads, steps), run[1], step)


def late_rounding(name):
    """Two steps, with enough dense elements to tell one set of bits from another."""
    params = mixed_params(jnp.bfloat16) | {"dense": normal(0, 12, 13, dtype="bfloat16")}
    grads = [mixed_grads(t, jnp.bfloat16) | {"dense": params["dense"]} for t in (0, 1)]
    return train(LATE_ROUNDINGS[name], params, grads)[0]


VOCABULARIES = {"lru": ("lru", 2), "lfu": ("lfu", 2), "fixed": (None, 1)}


def filled_vocabulary(name):
    """Its arrays, after it has counted, admitted and evicted keys."""
    vocabulary = so.Vocabulary.create(
        40, VOCABULARIES[name][0], min_count=VOCABULARIES[name][1]
    )
    for step in range(6):
        keys = [
            f"key {i}" if i % 2 else -i << 40 for i in range(10 * step, 10 * step + 25)
        ]
        vocabulary = vocabulary.insert(so.as_keys(keys))[0]
    pairs = jax.tree.leaves_with_path(vocabulary)
    return {jax.tree_util.keystr(path): x for path, x in pairs}


STACK = normal(0, 3, 20, 2)


def on_stack(steps, run=None, **options):
    """In format 2, `accumulate` held whole tables of a stack unless told otherwise."""
    tx = so.accumulate(so.rowwise_adagrad(0.1, row_axes=2), 2, max_ids=3, **options)
    grads = [so.SparseGrad([t, 41], normal(t, 2, 2), (3, 20)) for t in steps]
    params, state = run or (STACK, None)
    return train(tx, params, grads, state)


ROW_IDS = {"table": np.array([1, 9])}


def exact_rows(run):
    return so.read_rows(RUNS["exact_flags"], *run, ROW_IDS)


TRAIN_STATES = {
    "adamw": optax.chain(
        optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.1)
    ),
    "injected": optax.inject_hyperparams(optax.adam, hyperparam_dtype=jnp.float32)(0.1),
    "frozen_lion": so.freeze_rows(optax.lion(0.1), {"table": np.arange(12) % 4 == 0}),
    "nadam": optax.nadam(0.1),
    "momentum": optax.chain(optax.add_decayed_weights(0.1), optax.sgd(0.1, 0.9)),
}


def train_state(name, steps, state=None):
    """A run of our `TrainState`, with a 16-bit table and a float32 one that wait."""
    params = {"table": normal(0, 12, 13, dtype=jnp.bfloat16), "vector": normal(1, 12)}
    state = state or so.TrainState.create(
        params=params, tx=TRAIN_STATES[name], tables=True
    )
    step = so.jit(lambda state, grads: state.apply_gradients(grads=grads))
    for t in steps:
        rows = {k: normal(t, 2, *x.shape[1:], dtype=x.dtype) for k, x in params.items()}
        state = step(state, {k: so.SparseGrad([t, 11], x, 12) for k, x in rows.items()})
    return state


def train_state_goes_on(name, saved):
    state = flax.serialization.from_bytes(train_state(name, []), saved)
    return train_state(name, [3], state).to_dense()


def keyed_state(steps, state=None):
    """A run on a keyed table that fills up, evicts, and has keys removed."""
    keyed = so.Keyed(jax.nn.initializers.constant(0.5), "lfu", 2)
    tx = so.track_changes(so.sgd(0.5))
    state = state or so.TrainState.create(params=jnp.ones((12, 2)), tx=tx, keyed=keyed)
    for t in steps:
        state, rows = state.insert(so.as_keys(np.arange(12) // 2 + 4 * t, "user"))
        state = state.apply_gradients(grads=so.SparseGrad(rows, jnp.ones((12, 2)), 12))
        state = state.remove(so.as_keys([4 * t], "user"))
    return state


def keyed_delta():
    return keyed_state([3], keyed_state(range(3)).take_delta()[1]).take_delta()[0]


def int8_state(steps, state=None):
    table, grad = jnp.sin(jnp.arange(96.0)).reshape(12, 8), jnp.full((2, 8), 0.1)
    state = state or so.TrainState.create(params=table, tx=so.sgd(0.5), storage="int8")
    for t in steps:
        state = state.apply_gradients(grads=so.SparseGrad([t, 11], grad, 12))
    return state


def pickled_runs():
    """By name, the optimizers of the runs in the released pickles."""
    frozen = {"table": np.arange(12) == 0}
    average = so.exact.average(so.exact.adamw(0.1), 0.9)
    return {
        "adam": so.chain(optax.clip_by_global_norm(1.0), so.adam(0.1)),
        "accumulate": so.accumulate(so.rowwise_adagrad(0.1), 2, max_ids=2),
        "exact": so.track_changes(so.freeze_rows(average, frozen)),
    }


def resume(folder):
    """Takes three more steps from each checkpoint, and saves where they end."""
    with ocp.StandardCheckpointer() as orbax:
        restored = orbax.restore(
            folder / "orbax", {name: fresh(name) for name in RESUMED}
        )
    ends = {name: advance(name, restored[name], range(3, 6)) for name in RESUMED}
    (folder / "ends").write_bytes(flax.serialization.to_bytes(ends))


def release(folder):
    def add(name, make):
        if not (path := folder / f"{name}.msgpack").exists():
            path.write_bytes(flax.serialization.to_bytes(make()))

    def goes_on(name):
        saved = (folder / f"{name}.msgpack").read_bytes()
        return advance(name, flax.serialization.from_bytes(fresh(name), saved), [3])

    for name in RUNS:
        add(name, lambda name=name: advance(name, fresh(name), range(3)))
        add(f"{name}.next", lambda name=name: goes_on(name))
    for name in VOCABULARIES:
        add(f"vocabulary.{name}", lambda name=name: filled_vocabulary(name))
    add("rows", lambda: exact_rows(advance("exact_flags", fresh("exact_flags"), [0])))
    add("stack", lambda: on_stack(range(3), row_axes=1))
    for name in TRAIN_STATES:
        add(
            file := f"train_state.{name}", lambda name=name: train_state(name, range(3))
        )
        saved = (folder / f"{file}.msgpack").read_bytes()
        add(
            f"{file}.next",
            lambda name=name, saved=saved: train_state_goes_on(name, saved),
        )
    add("keyed", lambda: keyed_state(range(3)).take_delta()[1])
    add("keyed.delta", keyed_delta)
    add("int8", lambda: int8_state(range(3)))
    add("int8.next", lambda: int8_state(range(4)))
    add(
        "keyed.next",
        lambda: keyed_state(
            [4], keyed_state([3], keyed_state(range(3)).take_delta()[1]).take_delta()[1]
        ),
    )
    for name in LATE_ROUNDINGS:
        add(f"late_rounding.{name}", lambda name=name: late_rounding(name))


if __name__ == "__main__":
    {"resume": resume, "release": release}[sys.argv[1]](pathlib.Path(sys.argv[2]))
