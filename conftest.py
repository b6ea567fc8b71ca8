"""Set-up that the tests and the doctests share."""

import jax
import jax.numpy as jnp
import optax
import pytest

import sparse_optax as so

# The sharding tests need several devices, and JAX fixes their number at first use.
jax.config.update("jax_num_cpu_devices", 8)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, so=so)
