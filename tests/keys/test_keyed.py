"""Keyed tables: a vocabulary, its table and its optimizer state stay in step."""

import warnings

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from keyed_runs import (
    ADAMW,
    INIT,
    ROWS,
    WIDTH,
    counts,
    keys_of,
    loss,
    plain_step,
    start,
    step,
    stream,
    trained,
)
from support import BACKENDS, assert_close, assert_same_bits, on_backend

STOCK = {
    "adamw": (ADAMW, ADAMW),
    "momentum": (optax.sgd(0.001, 0.9),) * 2,
    "exact.adamw": (so.exact.adamw(0.1, eps=1e-3), optax.adamw(0.1, eps=1e-3)),
    "adagrad": (so.lazy(optax.adagrad(0.1)), optax.adagrad(0.1)),
}


class Oracle:
    """A dictionary from keys to rows, and dense optax on a table with a zero row."""

    def __init__(self, tx, params):
        self.tx, self.params, self.rows = tx, params, {}
        self.state = self.fresh = tx.init(params)
        self.times, self.step, self.removed = {}, 0, 0

    def _reset(self, rows, values):
        rows = np.array(rows, int)
        self.params = self.params | dict(
            table=self.params["table"].at[rows].set(values)
        )
        reset = lambda x, new: (
            x.at[rows].set(new[rows]) if x.shape[:1] == (ROWS,) else x
        )
        self.state = jax.tree.map(reset, self.state, self.fresh)

    def insert(self, keys, rows, first_values):
        """Checks the rows that `keys` got. Only a full table may evict."""
        pairs = dict(zip(keys.compressed(), rows[~keys.mask], strict=True))
        assert (rows[keys.mask] == -1).all() and len({*pairs.values()}) == len(pairs)
        assert list(map(pairs.get, keys.compressed())) == list(rows[~keys.mask])
        new = {key: row for key, row in pairs.items() if key not in self.rows}
        assert all(self.rows[key] == pairs[key] for key in pairs.keys() - new.keys())
        most = min(len(self.rows) + len(new), ROWS - 1)
        taken = set(new.values())
        self.rows = {k: x for k, x in self.rows.items() if x not in taken} | new
        assert len(self.rows) == most and ROWS - 1 not in taken
        self.times |= dict.fromkeys(pairs, self.step)
        self._reset(list(new.values()), first_values(list(new)))

    def train(self, rows):
        grads = jax.grad(loss)(self.params, dict(table=rows))
        grads["table"] = grads["table"].at[-1].set(0)
        updates, self.state = self.tx.update(grads, self.state, self.params)
        self.params, self.step = (
            optax.apply_updates(self.params, updates),
            self.step + 1,
        )

    def remove(self, keys):
        rows = [self.rows.pop(key) for key in keys if key in self.rows]
        self.removed += len(rows)
        self._reset(rows, 0.0)


def first_values(keys):
    """What a new state gives these keys, whatever their batch."""
    state, rows = start(optax.sgd(0.1)).insert(
        keys_of([*keys, *[None] * (256 - len(keys))])
    )
    return state.params["table"][rows["table"][: len(keys)]]


@pytest.mark.parametrize(("seed", "name"), list(enumerate(STOCK)))
def test_a_run_follows_a_dictionary_and_dense_optax(seed, name):
    tx, stock = STOCK[name]
    state = start(tx, eviction=("lru", "lfu")[seed % 2])
    oracle, rng = Oracle(stock, state.params), np.random.default_rng(seed)
    remove = so.jit(lambda state, keys: state.remove(keys))
    for number, keys in enumerate(stream(seed, 14)):
        state, rows = step(state, keys)
        rows = np.asarray(rows["table"])
        oracle.insert(so.from_keys(keys["table"]), rows, first_values)
        oracle.train(rows)
        if number % 4 == 2:
            leaving = [*rng.choice(list(oracle.rows), 40), 12345]
            state = remove(state, keys_of(leaving))
            oracle.remove(leaving)
        if number == 9:
            state = state.remove_idle(3)
            oracle.remove(
                [k for k, time in oracle.times.items() if oracle.step - time > 3]
            )
    assert_close(state.params, oracle.params, 2e-4)
    assert not state.params["table"][-1].any()
    held = so.from_keys(state.vocabularies["table"].keys_at(np.arange(ROWS)))
    assert {
        key: row for row, key in enumerate(held.tolist()) if key is not None
    } == oracle.rows
    np.testing.assert_array_equal(state.vocabularies["table"].has_key, ~held.mask)
    found = counts(state)
    assert (found["size"], found["removed"]) == (len(oracle.rows), oracle.removed)
    assert found["evicted"] > 0 == found["refused"] == found["waiting"]


@pytest.mark.in_place
@pytest.mark.parametrize("tx", [ADAMW, so.rowwise_adagrad(0.1), so.exact.adamw(0.1)])
def test_a_step_and_a_removal_are_in_place(tx):
    state, (keys,) = start(tx, rows=50_000, min_count=2), stream(0, 1)
    so.assert_in_place(step, state, keys)
    before = lambda state, keys, old: plain_step(state.remove(old), keys)
    after = lambda state, keys, old: plain_step(state, keys)[0].remove(old)
    for both in before, after:
        so.assert_in_place(so.jit(both), state, keys, keys)


@pytest.mark.parametrize("backend", [*BACKENDS, "accelerator"])
def test_frozen_rows_are_neither_evicted_nor_handed_out(backend):
    def run():
        is_frozen = np.arange(ROWS) < 32  # these have no keys
        tx = so.freeze_rows(so.adagrad(0.1), dict(table=is_frozen))
        state = start(tx, eviction="lfu")
        state, rows = step(state, first := stream(1, 1)[0])
        is_frozen[np.asarray(rows["table"])[4:36]] = True
        masks = dict(table=jnp.asarray(is_frozen), bias=None)
        state = state.replace(opt_state=state.opt_state._replace(frozen=masks))
        before = state.params["table"][is_frozen]
        state = trained(state, stream(2, 12))
        assert counts(state)["size"] == ROWS - 33 and counts(state)["evicted"] > 500
        flooded, state = jax.device_get(state), state.remove_idle(0)
        np.testing.assert_array_equal(state.params["table"][is_frozen], before)
        np.testing.assert_array_equal(
            state.find(first)["table"][4:36], rows["table"][4:36]
        )
        assert counts(state)["size"] == is_frozen.sum() - 32
        return flooded.vocabularies

    with on_backend(backend):
        found = run()
    assert_same_bits(found, run())


@pytest.mark.parametrize("jit", [so.jit, lambda step: step])
@pytest.mark.parametrize("tx", [optax.adam(0.1), optax.noisy_sgd(0.1, key=0)])
def test_keys_without_a_row_read_zeros_through_flax_and_train_nothing(tx, jit):
    model = nn.Embed(5, WIDTH)
    params = model.init(jax.random.key(0), jnp.zeros(1, int))
    keyed = dict(params=dict(embedding=so.Keyed(INIT, eviction=None)))
    state = so.TrainState.create(params=params, tx=tx, keyed=keyed)
    keys = dict(params=dict(embedding=so.as_keys([1, 2, 3, 4, 5, None])))

    @jit
    def step(state):
        state, rows = state.insert(keys)
        read = lambda params: model.apply(params, rows["params"]["embedding"])
        grads = jax.grad(lambda params: read(params).sum())(state.params)
        state = state.apply_gradients(grads=grads)
        return state, read(state.params)

    state, rows = step(step(state)[0])
    assert rows[:4].all() and not rows[4:].any()
    assert state.key_counts()["params"]["embedding"]["refused"] == 2


def test_padding_does_not_count_in_a_bag():
    state, rows = start().insert(keys_of([[7, None, None], [7, 7, 7]]))
    means = so.embedding_bag(state.params["table"], rows["table"], combiner="mean")
    assert_close(means[0], means[1])


def test_features_share_a_table_and_do_not_evict_each_other():
    users, items = (so.as_keys(np.arange(3), feature=x) for x in ("user", "item"))
    np.testing.assert_array_equal(so.from_keys(users, "user"), np.arange(3))
    state, rows = start(rows=7).insert(dict(table=dict(user=users, item=items[None])))
    assert sorted([*rows["table"]["user"], *rows["table"]["item"][0]]) == [*range(6)]
    state, late = state.insert(keys_of([99]))
    assert late["table"] == 6 and counts(state)["refused"] == 1
    state, late = step(step(state, keys_of([None]))[0], keys_of([99]))
    assert late["table"] < 6 and counts(state)["evicted"] == 1


def test_counts_of_keys_that_wait():
    state = trained(
        start(min_count=3), [keys_of([1, 2, 2, None]), keys_of([1, 2, 3, 3])]
    )
    zeros = dict.fromkeys(("evicted", "removed", "refused"), 0)
    assert counts(state) == dict(size=1, admitted=1, waiting=6) | zeros


@pytest.mark.parametrize("eviction", ["lru", "lfu"])
def test_idle_keys_are_those_that_the_last_steps_did_not_insert(eviction):
    state = trained(start(eviction=eviction), [keys_of([1])]).replace(step=2**16)
    state = trained(state, [keys_of([2]), keys_of([3])])
    assert [counts(state.remove_idle(n))["size"] for n in (1, 2, 1000)] == [1, 2, 2]


def test_an_ensemble_has_counts_for_each_member():
    counted = jax.vmap(lambda keys: start().insert(keys)[0])(keys_of([[1, 1], [1, 2]]))
    assert counted.key_counts()["table"]["size"].tolist() == [1, 2]


def test_setting_the_step_back_makes_no_key_idle():
    state = trained(start(), stream(0, 3)).replace(step=0)
    assert counts(state.remove_idle(dict(table=10))) == counts(state)


@pytest.mark.parametrize("tx", [ADAMW, so.freeze_rows(so.adam(0.1), dict(table=None))])
def test_a_table_grows_and_every_key_keeps_its_row(tx):
    state = trained(start(tx, min_count=2, eviction=None), batches := stream(0, 30))
    assert (refused := counts(state)["refused"]) > 0
    keys = dict(table=state.vocabularies["table"].keys_at(np.arange(ROWS - 1)))
    grown = state.resize(dict(table=jnp.ones((4 * ROWS, WIDTH))))
    np.testing.assert_array_equal(grown.find(keys)["table"], np.arange(ROWS - 1))
    assert_same_bits(grown.params["table"][: ROWS - 1], state.params["table"][:-1])
    assert not grown.params["table"][-1].any()
    grown = trained(grown, batches)
    assert counts(grown)["refused"] == refused
    assert counts(grown)["size"] > 2 * ROWS


def test_rows_cannot_be_written_to_keys_that_have_none():
    state, rows = start(min_count=2).insert(keys_of([1, 1, 2]))
    state = state.reset_rows(rows, dict(table=5.0))
    state = state.write_rows(dict(table=[ROWS - 1]), state.read_rows(dict(table=[0])))
    assert state.params["table"][rows["table"], 0].tolist() == [5, 5, 0]


def test_a_grown_last_row_stays_zero_if_the_optimizer_remembers_parameters():
    state = start(optax.contrib.schedule_free_adamw(0.1))
    state = state.resize(dict(table=jnp.ones((2 * ROWS, WIDTH))))
    assert not trained(state, stream(0, 3)).params["table"][-1].any()


def test_params_may_be_read_before_an_insert_and_again_in_a_loop():
    @so.jit
    def predicting(state, keys):
        before = loss(state.params, state.find(keys))
        state, rows = state.insert(keys)
        grad_of = lambda _: jax.grad(loss)(state.params, rows)
        grads = jax.tree.map(lambda x: x[0], jax.lax.map(grad_of, jnp.zeros(1)))
        return state.apply_gradients(grads=grads), before

    with warnings.catch_warnings(action="ignore", category=so.DenseGradientWarning):
        found, _ = predicting(start(), keys_of([1]))
    assert_close(found.params, step(start(), keys_of([1]))[0].params)


def test_new_parameters_get_a_zero_last_row():
    state = start()
    new = state.replace(params=jax.tree.map(jnp.ones_like, state.params))
    assert new.params["table"].sum() == (ROWS - 1) * WIDTH


def test_steps_in_a_scan_and_by_hand_match_single_steps():
    def by_hand(state, keys):
        state, rows = state.insert(keys)
        return state.apply_gradients(grads=so.grad(loss)(state.params, rows)), rows

    batches, tx = stream(0, 8), so.chain(optax.clip_by_global_norm(1.0), so.adam(0.1))
    stacked = jax.tree.map(lambda *x: np.stack(x), *batches)
    expected = trained(start(tx), batches)
    for jit, one in (so.jit, plain_step), (jax.jit, by_hand):
        found, _ = jit(lambda *given, one=one: jax.lax.scan(one, *given))(
            start(tx), stacked
        )
        assert_close(found.params, expected.params, 1e-4)


def with_field_named_vocabularies():
    class State(so.TrainState):
        vocabularies: dict


def with_stale_params(state, keys):
    params, (state, rows) = state.params, state.insert(keys)
    state = state.insert(keys)[0].replace(step=1)
    return state.apply_gradients(grads=jax.grad(loss)(params, rows))


def averaged():
    mean = lambda x, y: jnp.asarray((x + y) / 2, jnp.result_type(x))
    return jax.tree.map(mean, state := start(), state)


def created(keyed, params=None):
    params = dict(table=jnp.ones((9, 2))) if params is None else params
    return so.TrainState.create(params=params, tx=ADAMW, keyed=keyed)


BAD_CALLS = {
    "must hold Keyed": lambda: created(dict(table=True)),
    "has a Keyed at 'users'": lambda: created(dict(users=so.Keyed(INIT))),
    "at least two rows": lambda: created(so.Keyed(INIT), jnp.ones((1, 2))),
    "make each row alone": lambda: created(
        dict(table=so.Keyed(jax.nn.initializers.xavier_normal()))
    ),
    "Give a function": lambda: so.Keyed(0.01),
    "eviction is 'fifo'": lambda: so.Keyed(INIT, "fifo"),
    "no keyed table": lambda: created(None).insert(keys_of([1])),
    "keys at 'bias'": lambda: start().insert(dict(bias=so.as_keys([1]))),
    "needs the result of sparse_optax.as_keys": lambda: start().find(
        dict(table=np.arange(3))
    ),
    "cannot shrink": lambda: start().resize(dict(table=jnp.ones((9, WIDTH)))),
    "Change its size with `resize`": lambda: (
        start(optax.sgd(0.1))
        .replace(params=dict(table=jnp.ones((9, WIDTH)), bias=jnp.ones(WIDTH)))
        .find(keys_of([1]))
    ),
    "remove_idle: steps": lambda: start(eviction="lfu").remove_idle(2**28),
    "has a number at 'bias'": lambda: start().remove_idle(dict(bias=1)),
    "cannot tell which keys": lambda: so.TrainState.from_dense(
        params=jnp.ones((9, 2)), tx=ADAMW, opt_state=(), keyed=so.Keyed(INIT)
    ),
    "look like keys already": lambda: so.as_keys(so.as_keys([5, 6])),
    "only before `insert`": lambda: so.jit(with_stale_params)(start(), keys_of([1])),
    "computed on": lambda: step(averaged(), keys_of([1])),
    "average of states": lambda: averaged().find(keys_of([1])),
    "Rename yours": with_field_named_vocabularies,
    "feature must be one name": lambda: so.as_keys([[1, 2]], ["user", "item"]),
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_calls(message):
    with pytest.raises((TypeError, ValueError), match=message):
        BAD_CALLS[message]()


def _sum_of_two(key, shape, dtype):
    keys = jax.random.split(key)[0], jax.random.fold_in(key, 0)
    return sum(jax.random.normal(x, shape, dtype) for x in keys) / 2**0.5


@pytest.mark.parametrize("init", [jax.nn.initializers.normal(1.0), _sum_of_two])
def test_first_rows_are_independent_between_keys_columns_and_tables(init):
    count, width = 4096, 64
    params = {name: jnp.zeros((count + 1, width)) for name in "ab"}
    keyed = dict.fromkeys(params, so.Keyed(init))
    state = so.TrainState.create(params=params, tx=optax.sgd(0.1), keyed=keyed)
    state, rows = state.insert(dict.fromkeys(params, so.as_keys(np.arange(count))))
    a, b = (np.asarray(state.params[x][rows[x]], float) for x in params)
    error = 4 / np.sqrt(a.size)
    assert abs(a.mean()) < error and abs(a.std() - 1) < error
    assert abs(np.mean(a**4) - 3) < 10 * error
    assert abs(np.mean(a * b)) < error and abs(np.mean(a[1:] * a[:-1])) < error
    assert abs(np.corrcoef(a.T) - np.eye(width)).max() < 5 / np.sqrt(count)
    assert abs(np.corrcoef(a) - np.eye(count)).max() < 0.7
