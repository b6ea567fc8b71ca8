"""Set-up that the tests and the doctests share."""

import collections
import gc
import inspect
import os
import pathlib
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
# Source lines in the compiled programs take time to write, and no test reads them.
jax.config.update("jax_traceback_in_locations_limit", 0)
# Many tests, and the processes that they start, compile the same programs.
_CACHE = pathlib.Path(__file__).parent / ".pytest_cache" / "jax"
jax.config.update(
    "jax_compilation_cache_dir",
    os.environ.setdefault("JAX_COMPILATION_CACHE_DIR", str(_CACHE)),
)
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
# JAX's caches hold millions of objects, which each collection would go over again.
gc.set_threshold(100_000)


@pytest.fixture(autouse=True)
def _keep_survivors_from_the_collector():
    yield
    gc.collect()
    gc.freeze()


def pytest_addoption(parser):
    parser.addoption(
        "--sample",
        type=int,
        default=1,
        metavar="N",
        help="Run every test, but only about one in N of its parameter sets.",
    )
    parser.addoption("--rotate", default="", metavar="TEXT", help="Chooses which.")


def _test_of(item):
    """What the cases of one test share. absl puts theirs in the method's name."""
    method = getattr(item.cls, item.name, None) if hasattr(item, "cls") else None
    test = inspect.unwrap(method or getattr(item, "function", item))
    return getattr(test, "__code__", item.nodeid)


def pytest_collection_modifyitems(config, items):
    rank = lambda item: zlib.crc32((config.option.rotate + item.nodeid).encode())
    ranked = collections.defaultdict(list)
    for item in sorted(items, key=rank):
        ranked[_test_of(item)].append(item)
    kept = {
        item for cases in ranked.values() for item in cases[:: config.option.sample]
    }

    # The examples take longest, so they must not be left to the end.
    is_example = lambda item: item.path.name == "test_examples.py"
    items[:] = sorted(filter(kept.__contains__, items), key=is_example, reverse=True)


# XLA's flags: their defaults, and the values that compile in a third of the time.
_MACHINE_CODE_FLAGS = {
    "xla_backend_optimization_level": (3, 0),
    "xla_llvm_disable_expensive_passes": ("false", "true"),
    "xla_cpu_parallel_codegen_split_count": (32, 1),
    "xla_gpu_autotune_level": (4, 0),
}
_FUSION_FLAGS = {}
if jax.__version_info__ < (0, 11):
    _FUSION_FLAGS["xla_cpu_use_fusion_emitters"] = "true", "false"
# XLA then reads the variable again for each program.
os.environ["XLA_FLAGS"] = os.environ.get("XLA_FLAGS", "") + " --xla_flags_reset=true"


@pytest.fixture(autouse=True)
def _optimization_level(request, monkeypatch):
    """Compiling takes most of a test's time, and few tests need the fastest code."""
    has = lambda *markers: any(map(request.node.get_closest_marker, markers))
    flags = [
        f"--{name}={pair[not as_for_users]}"
        for table, as_for_users in (
            (_MACHINE_CODE_FLAGS, has("optimized")),
            (_FUSION_FLAGS, has("optimized", "in_place")),
        )
        for name, pair in table.items()
    ]
    monkeypatch.setenv("XLA_FLAGS", " ".join([os.environ["XLA_FLAGS"], *flags]))


@pytest.fixture(autouse=True)
def _doctest_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, optax=optax, so=so)
