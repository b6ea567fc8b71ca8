"""Whatever numbers the rows of a stack follows the optimizer."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from support import assert_same_bits, train

STACK = jnp.ones((3, 100, 2))
ROWWISE = so.rowwise_adagrad(0.1, row_axes=2)
FOR_STACKS = {
    "rowwise": so.chain(optax.clip(1.0), ROWWISE),
    "exact": so.exact.adamw(0.1, row_axes=2),
    "accumulate": so.accumulate(ROWWISE, 2, max_ids=4),
    "tracked": so.track_changes(so.adam(0.1), row_axes=2),
}


@pytest.mark.parametrize("name", FOR_STACKS)
def test_an_id_resets_one_row(name):
    tx = FOR_STACKS[name]
    stack, _ = so.reset_rows(tx, STACK, tx.init(STACK), [1, 101], 0.0)
    assert_same_bits(stack, STACK.at[:2, 1].set(0))


def test_stages_that_disagree_are_refused():
    tx = so.track_changes(ROWWISE)
    with pytest.raises(ValueError, match=r"over 1 and 2 axes.*row_axes"):
        so.reset_rows(tx, STACK, tx.init(STACK), [1], 0.0)


LARGE = jax.ShapeDtypeStruct((4, 50_000, 32), jnp.float32)


@pytest.mark.parametrize("inner", [ROWWISE, so.sgd(0.1)], ids=["declared", "unknown"])
def test_accumulate_holds_rows_of_a_stack_and_not_tables(inner):
    state = jax.eval_shape(so.accumulate(inner, 4, max_ids=512).init, LARGE)
    assert state.values.shape == (4 * 512, 32)


def test_accumulate_names_the_cure_if_a_large_leaf_was_no_stack():
    tx = so.accumulate(so.sgd(0.1), 4, max_ids=512)

    def step(table):
        grad = so.SparseGrad([1], table[:1], 4)
        return tx.update(grad, tx.init(table), table)

    with pytest.raises(ValueError, match="Pass row_axes=1"):
        jax.eval_shape(step, LARGE)


def test_accumulate_steps_rows_of_a_stack():
    grad = so.SparseGrad([1, 101], np.ones((2, 2)), (3, 100))
    stack, _ = train(FOR_STACKS["accumulate"], STACK, [grad] * 2)
    assert_same_bits(stack, train(ROWWISE, STACK, [grad])[0])
