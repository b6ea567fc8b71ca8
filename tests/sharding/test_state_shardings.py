"""The shardings of a state, for a restore or for `out_shardings`."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.sharding import AxisType

import sparse_optax as so
from support import cpu_mesh

EXACT = so.exact.adamw(0.1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_they_come_from_compiling_init(kind):
    inner = so.accumulate(so.freeze_rows(EXACT, np.arange(400) < 9), 2, max_ids=4)
    tx, mesh = so.track_changes(inner), cpu_mesh(kind, x=4)
    split = jax.NamedSharding(mesh, jax.P("x", None))
    table = jax.ShapeDtypeStruct((400, 2), jnp.float32, sharding=split)
    shardings = jax.jit(tx.init).lower(table).compile().output_shardings
    state = jax.device_put(tx.init(jnp.ones((400, 2))), shardings)
    for x in jax.tree.leaves(state):
        parts = 4 if x.shape[:1] == (400,) else 1
        assert x.addressable_shards[0].data.size == x.size // parts


@pytest.mark.parametrize("tx", [EXACT, so.rowwise_adam(0.1)], ids=["exact", "rowwise"])
def test_map_params_with_specs_that_are_cut_to_fit(tx):
    state = tx.init(jnp.ones((400, 2)))
    specs = optax.tree.map_params(
        tx,
        lambda x, spec: jax.P(*spec[: x.ndim]),
        state,
        jax.P("x", None),
        transform_non_params=lambda _: jax.P(),
    )
    with jax.set_mesh(cpu_mesh(AxisType.Auto, x=4)):
        state = jax.device_put(state, specs)
    by_row = [x for x in jax.tree.leaves(state) if x.shape[:1] == (400,)]
    assert {len(x.addressable_shards[0].data) for x in by_row} == {100}
