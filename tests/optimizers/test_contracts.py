"""What every optimizer promises."""

import functools

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from absl.testing import parameterized

import sparse_optax as so
from sparse_optax._src.exact import state as exact_state
from support import (
    ALL_OPTIMIZERS,
    BACKENDS,
    CPU_BACKENDS,
    EXACT_OPTIMIZERS,
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    in_turn,
    jitted_step,
    mixed_grads,
    mixed_params,
    normal,
    on_backend,
    train,
)

each_optimizer = parameterized.named_parameters(ALL_OPTIMIZERS.items())
each_lazy_optimizer = parameterized.named_parameters(OPTIMIZERS.items())
DTYPES = "float32", "bfloat16"
STEPS = 7  # rectified Adam changes its rule at the sixth


@functools.cache
def made(make):
    """One object for all tests, which then share its compiled steps."""
    return make()


@functools.cache
def trained(make, backend):
    with on_backend(backend):
        return train(made(make), mixed_params(), map(mixed_grads, range(STEPS)))


@jax.jit
def flushed(run):
    """What a run stands for, however far the rows of an exact optimizer lag."""
    return so.exact.flush(*run)


class ContractTest(parameterized.TestCase):
    @chex.variants(with_jit=True, without_jit=True)
    @each_optimizer
    def test_update_alone_equals_the_whole_step(self, make):
        tx, params = make(), mixed_params()
        state, update = tx.init(params), self.variant(tx.update)
        for step in range(STEPS):
            updates, state = update(mixed_grads(step), state, params)
            self.assertIsInstance(updates["table"], so.SparseGrad)
            params = optax.apply_updates(params, updates)
        assert_close((params, state), trained(make, BACKENDS[0]))

    @each_optimizer
    def test_the_back_ends_agree(self, make):
        for backend in BACKENDS[1:]:
            assert_close(trained(make, backend), trained(make, BACKENDS[0]))

    @each_optimizer
    def test_state_keeps_its_types_and_is_traced_once(self, make):
        tx, params = make(), mixed_params()
        chex.clear_trace_counter()
        step = chex.assert_max_traces(lambda *a: so.apply_gradients(tx, *a[::-1]), n=1)
        result = train(tx, params, map(mixed_grads, range(3)), step=jax.jit(step))
        types = functools.partial(jax.tree.map, jax.typeof)
        self.assertEqual(types(result), types((params, tx.init(params))))

    @each_lazy_optimizer
    def test_unlisted_rows_keep_every_bit(self, make):
        def unlisted(tree):
            return [x[8:] for x in jax.tree.leaves(tree) if x.shape[:1] == (12,)]

        tx, params = made(make), mixed_params()
        # Zero state would hide a decay.
        state = jax.tree.map(lambda x: x + x.ndim, tx.init(params))
        for backend in BACKENDS:
            with on_backend(backend):
                result = train(tx, params, [mixed_grads(0)], state)
            assert_same_bits(unlisted(result), unlisted((params, state)))
            self.assertTrue((result[0]["table"] != params["table"]).any())

    @each_optimizer
    def test_sparse_equals_dense_where_every_row_is_listed(self, make):
        table, ids = normal(0, 4, 2, 3), np.array([2, 0, -1, 3, 1, 0])
        grads = [so.SparseGrad(ids, normal(t, 6, 2, 3), 4) for t in range(STEPS)]
        assert_close(
            train(make(), table, grads), train(make(), table, so.to_dense(grads))
        )

    @parameterized.named_parameters(EXACT_OPTIMIZERS.items())
    def test_exact_equals_dense_where_rows_are_skipped(self, make):
        grads = so.to_dense(list(map(mixed_grads, range(STEPS))))
        dense = train(make(), mixed_params(), grads)
        assert_close(flushed(trained(make, BACKENDS[0])), flushed(dense))

    @each_optimizer
    def test_no_ids_are_a_step_with_no_gradient(self, make):
        table = normal(0, 4, 3)
        new_table, state = train(make(), table, [so.SparseGrad([], np.ones((0, 3)), 4)])
        if make in EXACT_OPTIMIZERS.values():
            zeros = train(make(), table, [jnp.zeros_like(table)])
            assert_close(flushed((new_table, state)), flushed(zeros))
        else:
            assert_same_bits(new_table, table)
        counts = optax.tree.get_all_with_path(state, "count")
        self.assertEqual({int(count) for _, count in counts}, {1})

    @each_optimizer
    def test_vmap_and_grad_go_through_a_step(self, make):
        tx, table, ids = make(), normal(0, 5, 3), jnp.array([1, 4, 1, -1, 0, 2, 3])

        def loss(values, densify):
            grad = so.SparseGrad(ids, values, 5)
            grad = grad.to_dense() if densify else grad
            # At zero, the derivative of a root is not to be compared.
            like_table = lambda x: x.shape[:1] == (5,) and x.dtype.kind == "f"
            state = jax.tree.map(lambda x: x + like_table(x) * x.ndim, tx.init(table))
            return jnp.sum(jnp.sin(so.apply_gradients(tx, grad, state, table)[0]))

        sparse, dense = (
            jax.jit(jax.vmap(jax.value_and_grad(functools.partial(loss, densify=d))))(
                normal(1, 2, 7, 3)
            )
            for d in (False, True)
        )
        assert_close(sparse, dense)

    @pytest.mark.in_place
    @parameterized.parameters(
        *((*x, CPU_BACKENDS[:1]) for x in in_turn(ALL_OPTIMIZERS, DTYPES)),
        *((*x, CPU_BACKENDS[-1:]) for x in in_turn(ALL_OPTIMIZERS, DTYPES[::-1])),
    )
    def test_donated_step_has_no_table_sized_buffer(self, name, dtype, backends):
        self.check_in_place(ALL_OPTIMIZERS[name](dtype), dtype, backends)

    @pytest.mark.in_place
    def test_donated_float16_step_has_no_table_sized_buffer(self):
        self.check_in_place(OPTIMIZERS["adam"]("float16"), "float16")

    @pytest.mark.in_place
    @parameterized.parameters("float32", "bfloat16")
    def test_vmapped_step_has_no_table_sized_buffer(self, dtype):
        tx, tables = so.adam(0.1), jax.ShapeDtypeStruct((3, 100_000, 32), dtype)

        def step(table, state, ids):
            grad = so.grad(lambda t: t[ids].astype("float32").sum())(table)
            return so.apply_gradients(tx, grad, state, table)

        arguments = (
            tables,
            jax.eval_shape(jax.vmap(tx.init), tables),
            np.eye(3, dtype=int),
        )
        for backend in CPU_BACKENDS:
            with on_backend(backend):
                jitted = jax.jit(jax.vmap(step), donate_argnums=(0, 1))
                memory = jitted.lower(*arguments).compile().memory_analysis()
            self.assertLess(memory.temp_size_in_bytes, 100_000)

    def check_in_place(self, tx, dtype, backends=CPU_BACKENDS):
        table = jax.ShapeDtypeStruct((1_000_000, 64), dtype)
        grad = so.SparseGrad(np.arange(256), np.ones((256, 64), dtype), 1_000_000)
        arguments = table, jax.eval_shape(tx.init, table), grad
        # An exact optimizer also has its history, and the rows that it steps in turn.
        limit = 2_000_000 if exact_state.find(arguments[1]) else 1_000_000
        for backend in backends:
            with on_backend(backend):
                step = jitted_step(tx, donate=True)
                so.assert_in_place(step, *arguments)
                memory = step.lower(*arguments).compile().memory_analysis()
            self.assertLess(memory.temp_size_in_bytes, limit)

    @parameterized.parameters(so.adagrad, so.rowwise_adagrad, so.sgd)
    def test_weight_decay_mask(self, make):
        params, grads = mixed_params(), [mixed_grads(0)]
        decayed = train(make(0.1, weight_decay=0.5), params, grads)[0]
        plain = train(make(0.1), params, grads)[0]
        expected = plain | {k: decayed[k] for k in ("table", "dense")}
        mask = lambda params: jax.tree.map(lambda x: x.ndim > 1, params)
        for given in (mask, mask(params)):
            tx = make(0.1, weight_decay=0.5, weight_decay_mask=given)
            assert_close(train(tx, params, grads)[0], expected)

    @parameterized.parameters(
        (so.adagrad, dict(weight_decay=0.1, accumulator_dtype="bfloat16")),
        (so.rowwise_adagrad, dict(weight_decay=0.1, counter_halflife=3.0)),
        (so.adam, dict(b2=0.5, rectified=True)),
        (so.sgd, dict(momentum=0.9)),
        (so.ftrl, {}),
        (so.wngrad, {}),
    )
    def test_every_number_may_be_traced(self, make, options):
        params, grads = mixed_params(), [mixed_grads(0), mixed_grads(1)]
        injected = optax.inject_hyperparams(make)(0.1, **options)
        assert_close(
            train(injected, params, grads)[0],
            train(make(0.1, **options), params, grads)[0],
        )

    def test_rectified_adam_starts_adapting_at_the_sixth_step(self):
        for b2 in (0.999, 0.9999, 0.99999):
            tx = so.scale_by_adam(b2=b2, rectified=True)
            state, sizes = tx.init(jnp.ones(())), []
            for _ in range(7):
                update, state = tx.update(jnp.array(8.0), state)
                sizes.append(float(update))
            np.testing.assert_allclose(sizes[:5], 8, rtol=1e-5)
            limit = 2 / (1 - b2) - 1
            p = limit - 2 * 6 * b2**6 / (1 - b2**6)
            ratio = (p - 4) * (p - 2) * limit / ((limit - 4) * (limit - 2) * p)
            np.testing.assert_allclose(sizes[5], np.sqrt(ratio), rtol=1e-5)
