"""Set-up that the tests and the doctests share."""

import os
import re
import zlib

import jax
import jax.numpy as jnp
import optax
import pytest

import sparse_optax as so

# The sharding tests need several devices, and JAX fixes their number at first use.
jax.config.update("jax_num_cpu_devices", 8)
# On a GPU, test processes share its memory, and float32 has to mean float32.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
jax.config.update("jax_default_matmul_precision", "highest")


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        type=int,
        default=1,
        metavar="N",
        help="Run every test, but only about one in N of its parameter sets.",
    )


def pytest_collection_modifyitems(config, items):
    seen = set()

    def is_kept(item):
        test = re.sub(r"\[.*|\d+$", "", item.nodeid)
        is_first = test not in seen
        seen.add(test)
        return is_first or zlib.crc32(item.nodeid.encode()) % config.option.sample == 0

    items[:] = filter(is_kept, items)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, so=so)
