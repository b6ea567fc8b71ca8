"""`explain` and `assert_in_place` pass good steps, and name the faults of bad ones."""

import re

import jax
import jax.numpy as jnp
import optax
import pytest
from jax.experimental.layout import Format, Layout

import sparse_optax as so
from sparse_optax._src.inspection import hlo
from support import CPU_BACKENDS, in_turn, jitted_step, on_backend

pytestmark = pytest.mark.in_place
TX = so.rowwise_adagrad(0.1)
PARAMS = {"table": jnp.ones((5000, 8)), "head": jnp.ones((8, 3))}
ARGUMENTS = PARAMS, TX.init(PARAMS), jnp.arange(16)


def loss(params, ids):
    return jnp.sum((params["table"][ids] @ params["head"]) ** 2)


def good(params, state, ids):
    return so.apply_gradients(TX, so.grad(loss)(params, ids), state, params)


def test_passes_a_donated_sparse_step_and_runs_nothing():
    so.assert_in_place(jax.jit(good, donate_argnums=(0, 1)), *ARGUMENTS)
    assert not PARAMS["table"].is_deleted()


@pytest.mark.parametrize("tx", [TX, so.with_lars(TX), so.chain(TX, optax.scale(0.5))])
def test_passes_steps_inside_loops(tx):
    def many(params, state, ids):
        def step(carry):
            return so.apply_gradients(tx, so.grad(loss)(carry[0], ids), *carry[::-1])

        carry = jax.lax.scan(lambda c, _: (step(c), None), (params, state), length=3)[0]
        return jax.lax.fori_loop(0, ids[3], lambda _, c: step(c), carry)

    step = jax.jit(many, donate_argnums=(0, 1))
    so.assert_in_place(step, PARAMS, tx.init(PARAMS), ARGUMENTS[2])


@pytest.mark.parametrize("every_k", [1, 4])
def test_the_entries_that_accumulate_holds_are_not_a_table(every_k):
    tx = so.accumulate(so.exact.adamw(0.1), every_k, max_ids={"table": 2048, "head": 0})

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, ids):
        grads = so.grad(loss, opt_state=state)(params, ids)
        return so.apply_gradients(tx, grads, state, params)

    params = PARAMS | {"table": jax.ShapeDtypeStruct((10**5, 8), jnp.float32)}
    report = so.explain(step, params, jax.eval_shape(tx.init, params), jnp.arange(2048))
    assert list(kinds(report).values()) == ["sparse"] * 4


def dense_gradient(params, state, ids):
    return so.apply_gradients(TX, jax.grad(loss)(params, ids), state, params)


def dense_decay(params, state, ids):
    params, state = good(params, state, ids)
    return jax.tree.map(lambda x: 0.99 * x, params), state


def keeps_the_old_table(params, state, ids):
    return good(params, state, ids), params["table"]


@pytest.mark.parametrize(
    ("step", "donated", "words"),
    [
        (good, 1, r"args\[0\]\['table'\].*not donated.*donate_argnums"),
        (good, 0, r"args\[1\].accumulator\['table'\].*not donated"),
        (dense_gradient, (0, 1), r"\['table'\].*writes an array of its size.*\.grad"),
        (dense_decay, (0, 1), r"\['table'\].*`multiply`"),
        (keeps_the_old_table, (0, 1), r"\['table'\].*old value is still needed"),
        (lambda params, *_: params["head"] + 1, (), "found no table"),
    ],
)
def test_names_the_cause(step, donated, words):
    with pytest.raises(AssertionError, match=words):
        so.assert_in_place(jax.jit(step, donate_argnums=donated), *ARGUMENTS)


def test_takes_static_and_keyword_arguments():
    step = lambda name, params, state, *, ids: good(params, state, ids)
    step = jax.jit(step, static_argnums=0, donate_argnums=(1, 2))
    so.assert_in_place(step, "train", *ARGUMENTS[:2], ids=ARGUMENTS[2])


def test_needs_a_jitted_function():
    with pytest.raises(TypeError, match=r"jax.jit"):
        so.assert_in_place(good, *ARGUMENTS)


def test_results_in_another_order_than_the_arguments():
    tx, table = so.adagrad(0.1), jnp.zeros((1000, 8))
    grad = so.SparseGrad([1], jnp.ones((1, 8)), 1000)
    step = jax.jit(lambda *a: so.apply_gradients(tx, grad, *a), donate_argnums=(0, 1))
    with pytest.raises(AssertionError, match="order in which the step takes them"):
        so.assert_in_place(step, tx.init(table), table)


@pytest.mark.parametrize("backend", CPU_BACKENDS)
def test_state_that_is_overwritten_without_regard_to_its_old_value(backend):
    tx, table = so.lazy(optax.optimistic_gradient_descent(0.1)), jnp.zeros((1000, 8))
    grad = so.SparseGrad([1, 5], jnp.ones((2, 8)), 1000)
    with on_backend(backend):
        so.assert_in_place(jitted_step(tx, donate=True), table, tx.init(table), grad)


def kinds(report):
    return {
        m[1]: m[2] for m in re.finditer(r"^(\S+) .*?B  (\w+( only)?)", report, re.M)
    }


OTHER_TABLES = {
    "tied": (lambda t, i: (t[i] @ t.T).sum(), "the loss uses all of it"),
    "mixed": (lambda t, i: jnp.sin(t.cumsum(0)[i]).sum(), "mixes its rows"),
    "penalised": (lambda t, i: jnp.sum(t**2), "the loss uses all of it"),
    "unused": (lambda t, i: 0.0, "never uses it.*True in `sparse=`"),
}


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
@pytest.mark.parametrize("rows", [5000, 3000])
@pytest.mark.parametrize("name", OTHER_TABLES)
def test_one_bad_table_among_good_ones(name, rows):
    term, words = OTHER_TABLES[name]

    @jax.jit(donate_argnums=(0, 1))
    def step(params, state, frozen, ids):
        total = lambda p: loss(p, ids) * frozen[ids].sum() + term(p["other"], ids)
        return so.apply_gradients(TX, so.grad(total)(params), state, params)

    params = PARAMS | {"other": jnp.ones((rows, 8))}
    arguments = params, TX.init(params), jnp.ones((5000, 8)), jnp.arange(16)
    report = so.explain(step, *arguments)
    assert kinds(report) == {
        "args[0]['other']": "dense",
        "args[0]['table']": "sparse",
        "args[1].accumulator['other']": "dense",
        "args[1].accumulator['table']": "sparse",
        "args[2]": "read only",
    }
    assert re.search(words, first := report.splitlines()[0])
    if name != "unused":
        assert f"test_in_place.py:{term.__code__.co_firstlineno}:" in first
    with pytest.raises(AssertionError, match=words) as caught:
        so.assert_in_place(step, *arguments)
    assert "['table']" not in str(caught.value)


def test_names_the_line_that_reads_the_old_table():
    def step(params, state, ids):
        return *good(params, state, ids), loss(params, ids + 1)

    report = so.explain(jax.jit(step, donate_argnums=(0, 1)), *ARGUMENTS)
    line = loss.__code__.co_firstlineno + 1
    assert re.search(f"copied: .*test_in_place.py:{line}:.*has_aux", report)
    assert list(kinds(report).values()) == ["copied", "sparse"]


def test_a_where_over_the_tables_names_its_cure():
    def step(params, state, ids):
        choose = lambda new, old: jnp.where(ids[0] > 0, new, old)
        return jax.tree.map(choose, good(params, state, ids), (params, state))

    with pytest.raises(AssertionError, match=r"`where` at .*apply_if_finite"):
        so.assert_in_place(jax.jit(step, donate_argnums=(0, 1)), *ARGUMENTS)


@pytest.mark.filterwarnings("ignore::sparse_optax.DenseGradientWarning")
def test_noise_for_every_row():
    def step(table, ids, key):
        kept = jax.random.bernoulli(key, 0.5, (len(table), 1))
        return table - so.grad(lambda t: (t * kept)[ids].sum())(table)

    arguments = PARAMS["table"], jnp.arange(16), jax.random.key(0)
    with pytest.raises(AssertionError, match=r"test_in_place.py.*as many rows"):
        so.assert_in_place(jax.jit(step, donate_argnums=0), *arguments)


def test_a_vmapped_ensemble():
    arguments = jax.tree.map(lambda x: jnp.stack([x] * 3), ARGUMENTS)
    so.assert_in_place(jax.jit(jax.vmap(good), donate_argnums=(0, 1)), *arguments)
    with pytest.raises(AssertionError, match=r"\(3, 5000, 8\).*not donated"):
        so.assert_in_place(jax.jit(jax.vmap(good)), *arguments)
    with pytest.raises(AssertionError, match=r"sparse_optax\.grad"):
        so.assert_in_place(
            jax.jit(jax.vmap(dense_gradient), donate_argnums=(0, 1)), *arguments
        )


def test_large_dense_layers_and_moved_lookups_pass():
    def model(p, ids):
        rows = jax.nn.softplus(p["table"])[ids] + so.lookup(jnp.exp(p["table"]), ids)
        return jnp.tanh(rows @ p["up"]) @ p["down"]

    def step(params, state, ids):
        grads = so.grad(lambda p: model(p, ids).sum())(params)
        return so.apply_gradients(TX, grads, state, params)

    params = {
        "table": PARAMS["table"],
        "up": jnp.ones((8, 4096)),
        "down": jnp.ones((4096, 8)),
    }
    step = jax.jit(step, donate_argnums=(0, 1))
    report = so.explain(step, params, TX.init(params), ARGUMENTS[2])
    assert list(kinds(report).values()) == ["sparse", "sparse"]


def test_a_table_stored_by_column_is_named_and_cured():
    def placed(order):
        layout = lambda x: Layout(tuple(range(x.ndim))[::order])
        stored = jax.tree.map(lambda x: Format(layout(x), x.sharding), ARGUMENTS[:2])
        step = jax.jit(good, donate_argnums=(0, 1), out_shardings=stored)
        copies = jax.tree.map(jnp.copy, ARGUMENTS[:2])
        return step, *jax.device_put(copies, stored), ARGUMENTS[2]

    with pytest.raises(AssertionError, match=r"'table'.*by column.*row-major"):
        so.assert_in_place(*placed(-1))
    so.assert_in_place(*placed(1))


OFF_CHIP, ON_CHIP = "f32[5000]{0:T(1024)}", "f32[5000]{0:T(1024)S(1)}"
HALF, FLAG = "f32[2500]{0:T(1024)S(1)}", "u32[]{:S(2)}"


@pytest.mark.parametrize(
    ("line", "is_a_write"),
    [
        (f"({ON_CHIP}, {OFF_CHIP}, {FLAG}) copy-start(%a)", False),
        (f"({OFF_CHIP}, {ON_CHIP}, {FLAG}) copy-start(%a)", False),
        (f"{OFF_CHIP} copy-done(%a)", False),
        (f"(({OFF_CHIP}), {HALF}, {FLAG}) slice-start(%a), slice={{[0:2500]}}", False),
        (f'{ON_CHIP} custom-call(%a, %b), custom_call_target="ConcatBitcast"', False),
        (f"({OFF_CHIP}, {OFF_CHIP}, {FLAG}) copy-start(%a)", True),
        (f"{OFF_CHIP} copy(%a)", True),
        (f"{ON_CHIP} add(%a, %b)", True),
    ],
)
def test_moves_to_the_memory_on_a_tpu_chip_are_not_copies(line, is_a_write):
    text = f"ENTRY %main () -> () {{\n  %result = {line}\n}}"
    assert len(hlo.parse(text)["main"]) == 1
    assert bool(list(hlo.whole_writes(text, {(5000,)}))) == is_a_write


@pytest.mark.parametrize(
    ("tx", "backend"),
    in_turn(
        [so.adagrad(0.1), so.adam(0.1), optax.adagrad(0.1)], ["xla", "accelerator"]
    ),
)
def test_a_batch_of_one_id(backend, tx):
    def step(state, ids):
        loss = lambda table: jnp.sin(table[ids]).sum()
        return state.apply_gradients(grads=jax.grad(loss)(state.params))

    with on_backend(backend):
        state = so.TrainState.create(params=jnp.ones((5000, 8)), tx=tx)
        so.assert_in_place(so.jit(step), state, jnp.array([5]))
