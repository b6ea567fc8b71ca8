"""`lookup` and `embedding_bag`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental import checkify

import recorded
import sparse_optax as so
import support
from gradient_checks import assert_close, checked_grad, normal

TABLE = normal(6, 3)
BAGS = np.array([[1, 5, 1], [-1, -7, -1], [-1, 0, 2]])
WEIGHTS = np.where(BAGS >= 0, np.abs(normal(3, 3)), np.nan)


def test_padding_reads_zeros_and_trains_nothing():
    listed = (BAGS >= 0)[..., None]
    assert_close(so.lookup(TABLE, BAGS), np.where(listed, TABLE[BAGS % 6], 0))
    scale = np.where(listed, np.float32(1), np.nan)
    loss = lambda table: (so.lookup(table, BAGS) * scale).sum()
    counts = np.float32(np.outer([1, 2, 1, 0, 0, 1], np.ones(3)))
    assert_close(so.grad(loss, sparse=True)(TABLE), counts)
    assert_close(jax.grad(loss)(TABLE), counts)


@pytest.mark.parametrize("layout", ["matrix", "offsets"])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("combiner", ["sum", "mean", "sqrtn"])
def test_bags_and_their_gradients(combiner, weighted, layout):
    def plain(table, weights):
        factors = jnp.where(BAGS >= 0, weights if weighted else 1.0, 0)[::2]
        sizes = {"mean": factors.sum(1), "sqrtn": jnp.linalg.norm(factors, axis=1)}
        sums = jnp.einsum("bl,bld->db", factors, table[BAGS[::2]])
        return jnp.insert((sums / sizes.get(combiner, 1)).T, 1, 0.0, axis=0)

    def bags(table, weights):
        ids, offsets = BAGS, None
        if layout == "offsets":  # with the middle bag's padding in the first bag
            ids, weights, offsets = ids.ravel(), weights.ravel(), [0, 6, 6]
        options = {"weights": weights if weighted else None, "offsets": offsets}
        return so.embedding_bag(table, ids, combiner=combiner, **options)

    def loss(fn):
        return lambda *args: (jnp.sin(fn(*args)).sum(), fn(*args))

    options = {"argnums": (0, 1), "has_aux": True}
    actual = jax.jit(so.grad(loss(bags), sparse=(True, False), **options))
    expected = jax.jit(jax.grad(loss(plain), **options))
    assert_close(actual(TABLE, WEIGHTS), expected(TABLE, WEIGHTS))


@pytest.mark.parametrize(
    ("read", "shape"),
    [
        (lambda t: so.lookup(t, 2), (3,)),
        (lambda t: so.lookup(t, []), (0, 3)),
        (lambda t: so.embedding_bag(t, BAGS[0]), (3,)),
        (lambda t: so.embedding_bag(t, BAGS[None]), (1, 3, 3)),
        (lambda t: so.embedding_bag(t, BAGS[:0]), (0, 3)),
        (lambda t: so.embedding_bag(t, BAGS[:, :0], combiner="mean"), (3, 3)),
        (lambda t: so.embedding_bag(t, [], offsets=[0, 0]), (2, 3)),
        (lambda t: jax.vmap(so.embedding_bag, (None, 0))(t, BAGS), (3, 3)),
    ],
)
def test_shapes(read, shape):
    assert jax.eval_shape(read, TABLE).shape == shape
    grad = checked_grad(lambda table: jnp.sin(read(table)).sum(), TABLE)
    assert isinstance(grad, so.SparseGrad)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("offsets", [None, [0]])
def test_16_bit_rows_are_summed_in_float32(dtype, offsets):
    bag = so.embedding_bag(jnp.ones(2, dtype), np.ones(4096, int), offsets=offsets)
    assert (bag.dtype, bag.item()) == (dtype, 4096)


def test_id_past_the_end():
    with pytest.raises(IndexError, match="id 4294967297 is out of range"):
        so.lookup(TABLE, np.array([2**32 + 1]))
    error, rows = checkify.checkify(jax.jit(so.lookup))(TABLE, np.array([6]))
    assert "id 6 is out of range" in error.get()
    assert not rows.any()


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"ids": [0.0]}, TypeError, "ids must be integers"),
        ({"ids": 0}, ValueError, "ids is a scalar"),
        ({"table": BAGS}, TypeError, "the table has dtype int32"),
        ({"table": 1.0}, ValueError, "the table is a scalar"),
        ({"combiner": "min"}, ValueError, "combiner is 'min'"),
        ({"weights": [1.0]}, ValueError, "one weight per id"),
        ({"offsets": [0.0]}, TypeError, "offsets must be integers"),
        ({"offsets": [1]}, ValueError, "must rise from 0"),
        ({"offsets": [0, 2, 1]}, ValueError, "must rise from 0"),
        ({"offsets": [0, 4]}, ValueError, "at most the 3 ids"),
        ({"offsets": [0], "ids": BAGS}, ValueError, "must be vectors"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=message):
        so.embedding_bag(**{"table": TABLE, "ids": [0, 1, 2], **arguments})


def test_checkify_reports_bad_offsets():
    bags = lambda offsets: so.embedding_bag(TABLE, [0, 1, 2], offsets=offsets)
    checked = jax.jit(checkify.checkify(bags))
    error_of = lambda *offsets: checked(np.array(offsets, np.uint8))[0].get()
    assert error_of(0, 3, 3) is None
    assert "offset 2 is 1" in error_of(0, 2, 1)
    assert "offset 0 is 1" in error_of(1, 2, 3)
    assert "at most the 3 ids, but offset 1 is 4" in error_of(0, 4, 4)


FUSED_OPERATORS = [
    f"{rule}SparseAdagradFusedWithSparseLengths{pooling}Gradient"
    for rule in ("", "RowWise")
    for pooling in ("Sum", "Mean", "WeightedSum")
]


@pytest.mark.parametrize(
    "case", recorded.cases(*FUSED_OPERATORS), ids=lambda c: f"{c.operator}-{c.name}"
)
def test_recorded_caffe2_bags(case):
    adagrad = so.rowwise_adagrad if "RowWise" in case.operator else so.adagrad
    combiner = "mean" if "Mean" in case.operator else "sum"
    is_weighted = "Weighted" in case.operator
    tx = adagrad(
        lambda count: jnp.asarray(case["lr"])[count],
        eps=case.args["epsilon"],
        weight_decay=case.args["weight_decay"],
    )

    def step(carry, batch):
        (table, state), (ids, lengths, cotangent, weights) = carry, batch

        def loss(table, weights):
            options = {"offsets": jnp.cumsum(lengths) - lengths, "combiner": combiner}
            bags = so.embedding_bag(table, ids, weights=weights, **options)
            return jnp.vdot(bags, cotangent)

        grad, weights_grad = so.grad(loss, (0, 1), sparse=(True, False))(table, weights)
        updates, state = tx.update(grad, state, table)
        table = optax.apply_updates(table, updates)
        return (table, state), (table, weights_grad)

    batches = [case[name] for name in ("indices", "lengths", "grad")]
    batches.append(case["weights"] if is_weighted else None)
    start = case["param0"], tx.init(case["param0"])
    _, (tables, weights_grads) = jax.lax.scan(step, start, batches)
    recorded.assert_matches(tables, case["param"])
    if is_weighted:
        recorded.assert_matches(weights_grads, case["weights_grad"])


@pytest.mark.parametrize("padding_id", [0, 4])
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
def test_padding_id_reads_zeros_and_lists_no_row(wrap, padding_id):
    table, ids = jnp.arange(1.0, 5.0), np.array([[padding_id, 2, -1]], np.int8)
    read = lambda t, i: so.lookup(t, i, padding_id=padding_id)
    mean = lambda t, i: so.embedding_bag(t, i, combiner="mean", padding_id=padding_id)[
        0
    ]
    assert wrap(read)(table, ids).tolist() == [[0, 3, 0]]
    value, grad = wrap(so.value_and_grad(mean))(table, ids)
    assert (value, grad.indices.tolist()) == (3, [-1, 2, -1])


@pytest.mark.parametrize(
    ("ids", "offsets"),
    [([[0, 2, -1], [-1, -1, -1], [1, 1, 0]], None), ([0, 2, -1, 1, 1, 0], [0, 3, 3])],
)
def test_max_combiner(ids, offsets):
    table = jnp.array([[-1.0, -5.0], [-3.0, -4.0], [-2.0, 7.0]])
    bags = lambda t: so.embedding_bag(t, ids, offsets=offsets, combiner="max")
    assert bags(table).tolist() == [[-1, 7], [0, 0], [-1, -4]]
    grad = so.grad(lambda t: bags(t).sum())(table)
    assert grad.to_dense().tolist() == [[2, 0], [0, 1], [0, 1]]
    with pytest.raises(ValueError, match="takes no weights"):
        so.embedding_bag(
            table, ids, offsets=offsets, weights=np.ones_like(ids), combiner="max"
        )


def test_traced_ids_are_looked_up_under_disable_jit():
    with jax.disable_jit():
        rows = jax.vmap(so.lookup, (None, 0))(jnp.arange(5.0), jnp.array([[3], [-1]]))
    assert rows.tolist() == [[3], [0]]


def test_an_id_past_the_end_under_vmap_on_explicit_axes():
    with jax.set_mesh(support.cpu_mesh(batch=4)):
        ids = jax.device_put(np.array([[0], [1], [9], [2]]), jax.P("batch"))
        lookups = jax.jit(jax.vmap(lambda own: so.lookup(jnp.ones(5), own)))
        assert lookups(ids).tolist() == [[1], [1], [0], [1]]
        listed = jax.vmap(lambda own: so.SparseGrad(own, jnp.ones(1), 5).indices)
        error, _ = jax.jit(checkify.checkify(listed))(ids)
        assert "id 9 is out of range" in error.get()
