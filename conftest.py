"""Set-up that the tests and the doctests share."""

import inspect
import os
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


def _test_of(item):
    """What the cases of one test share. absl puts theirs in the method's name."""
    method = getattr(item.cls, item.name, None) if hasattr(item, "cls") else None
    test = inspect.unwrap(method or getattr(item, "function", item))
    return getattr(test, "__code__", item.nodeid)


def pytest_collection_modifyitems(config, items):
    seen = set()

    def is_kept(item):
        is_first = _test_of(item) not in seen
        seen.add(_test_of(item))
        return is_first or zlib.crc32(item.nodeid.encode()) % config.option.sample == 0

    items[:] = filter(is_kept, items)


@pytest.fixture(autouse=True)
def _optimization_level(request):
    """LLVM's optimizations take much of a test's time, and few tests depend on them."""
    is_marked = request.node.get_closest_marker("optimized") is not None
    jax.config.update("jax_disable_most_optimizations", not is_marked)


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, so=so)
