"""Generated code in other processes and threads, and where it cannot run."""

import concurrent.futures
import os
import subprocess
import sys
import textwrap

import jax
import numpy as np
import optax
import pytest

import sparse_optax as so
from sparse_optax._src.rows.backends.native import library, machine_code
from support import assert_close, native_calls_in, normal, on_backend

pytestmark = pytest.mark.skipif(
    so.backend() != "native" or jax.default_backend() != "cpu", reason="not native"
)

STEP = """
import os, pickle, sys, jax, numpy as np
from jax.experimental import serialize_executable
table, ids = np.ones((9, 3), "float32"), np.int32([4, 2, 4])

def step(table, ids, rate=1.0):
    import sparse_optax as so
    tx, grad = so.sgd(rate), so.SparseGrad(ids, table[:3], 9)
    return so.apply_gradients(tx, grad, tx.init(table), table)[0]

def report(step):
    print(np.asarray(step(table, ids))[2:5, 0].tolist(), flush=True)
"""
STEPPED = "[0.0, 1.0, -1.0]\n"


def run_python(code, folder, **environment):
    command = [sys.executable, "-c", STEP + textwrap.dedent(code), str(folder)]
    environment = os.environ | {"SPARSE_OPTAX_BACKEND": ""} | environment
    return subprocess.run(
        command, env=environment, capture_output=True, text=True, timeout=300
    )


def test_a_step_from_the_persistent_cache_runs(tmp_path):
    code = """
        import sparse_optax
        assert "llvmlite" not in sys.modules
        jax.monitoring.register_event_listener(
            lambda name, **_: name.endswith("cache_hits") and print("hit")
        )
        report(jax.jit(step))
    """
    cache = dict(JAX_COMPILATION_CACHE_DIR=str(tmp_path))
    printed = [run_python(code, tmp_path, **cache).stdout for _ in range(2)]
    assert printed == [STEPPED, f"hit\n{STEPPED}"]


def test_a_serialized_step_runs_in_a_fresh_process_or_names_the_cure(tmp_path):
    save = """
        compiled = jax.jit(step).lower(table, ids).compile()
        pickle.dump(serialize_executable.serialize(compiled), open(sys.argv[1], "wb"))
    """
    load = """
        saved = pickle.load(open(sys.argv[1], "rb"))
        load = lambda: serialize_executable.deserialize_and_load(*saved)
        def refusal():
            try:
                report(load())
            except jax.errors.JaxRuntimeError as error:
                return str(error)
        assert "call sparse_optax.backend" in refusal()
        import sparse_optax
        sparse_optax.backend()
        code = sparse_optax._src.rows.backends.native.library.registered().code
        build, code._build = code._build, "of another version"
        assert "Compile the step again" in refusal()
        code._build = build
        report(load())
    """
    run_python(save, tmp_path / "step", JAX_ENABLE_COMPILATION_CACHE="false")
    result = run_python(load, tmp_path / "step")
    assert result.stdout == STEPPED, result.stderr


def test_a_forked_worker_runs_a_step_and_compiles_its_code_again(tmp_path):
    # JAX's threads do not survive a fork, so the step must run in the calling thread.
    code = """
        jax.config.update("jax_cpu_enable_async_dispatch", False)
        from sparse_optax._src.rows.backends.native import library
        report(jitted := jax.jit(step))
        if not os.fork():
            report(jitted)
            while library.registered().code._library.sparse_optax_drop_code():
                pass
            report(jitted)
            os._exit(0)
        os.wait()
    """
    result = run_python(code, tmp_path)
    assert result.stdout == 3 * STEPPED, result.stderr


@pytest.mark.parametrize(
    "fault",
    [
        "sys.modules['llvmlite'] = None",
        "from llvmlite import binding; from unittest import mock;"
        "binding.check_jit_execution = mock.Mock(side_effect=OSError('forbidden'))",
    ],
    ids=["missing", "forbidden"],
)
def test_without_generated_code_it_warns_once_and_uses_xla(fault, tmp_path):
    code = f"{fault}; report(jax.jit(step)); report(step); import sparse_optax as so;"
    result = run_python(code + "print(so.backend())", tmp_path)
    assert result.stdout == 2 * STEPPED + "xla\n"
    assert result.stderr.count("generated code cannot run") == 1


def test_threads_may_all_make_the_first_state_and_step(tmp_path):
    code = """
        import concurrent.futures, threading, optax, sparse_optax as so
        from sparse_optax._src.rows.backends.native import library
        together = threading.Barrier(4)
        def run(_):
            together.wait()
            so.TrainState.create(params=table, tx=optax.sgd(1.0))
            together.wait()
            return id(library.registered())
        libraries = concurrent.futures.ThreadPoolExecutor(4).map(run, range(4))
        assert len(set(libraries)) == 1
        report(jax.jit(step))
    """
    result = run_python(code, tmp_path)
    assert result.stdout == STEPPED, result.stderr


def scaling_step(factor):
    """A step whose code is its own, since the factor is a constant in it."""
    tx = so.lazy(optax.stateless_with_tree_map(lambda g, _: factor * g + 1))
    return jax.jit(
        lambda grad, table: so.apply_gradients(tx, grad, tx.init(table), table)[0]
    )


def test_threads_run_more_rules_than_stay_loaded(monkeypatch):
    monkeypatch.setattr(machine_code, "CAPACITY", 3)
    table, ids = normal(0, 3000, 16), np.arange(4000) % 3000
    grad = so.SparseGrad(ids, normal(1, 4000, 16), 3000)

    def run(factor):
        step = scaling_step(factor)
        for _ in range(10):
            assert_close(step(grad, table), table + factor * grad.to_dense() + 1)

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        list(pool.map(run, np.arange(8.0).tolist()))
    run(9.0)
    assert len(library.registered().code) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_thousand_routines_take_no_more_memory_than_those_that_stay_loaded(tmp_path):
    code = r"""
        from sparse_optax._src.rows.backends.native import library, machine_code
        machine_code.CAPACITY = 100
        for i in range(1200):
            library.registered().code.packed(
                f"define void @routine(i32* %x) {{ store i32 {i}, i32* %x\n ret void }}"
            )
            if i in (199, 1199):
                pages = int(open("/proc/self/statm").read().split()[1])
                print(pages * os.sysconf("SC_PAGESIZE"))
    """
    before, after = map(int, run_python(code, tmp_path).stdout.split())
    assert after - before < 2**20  # to keep them would take at least a page each


def test_tables_of_one_width_and_rule_share_their_code(monkeypatch):
    compiled, loaded = [], machine_code.Loaded
    monkeypatch.setattr(
        machine_code, "Loaded", lambda *x: compiled.append(x) or loaded(*x)
    )
    tables = [normal(0, rows, 37) for rows in (50, 600, 7000)]
    grads = [
        so.SparseGrad(np.arange(i), x[:i], len(x)) for i, x in enumerate(tables, 2)
    ]
    tx = so.exact.adamw(0.1)
    jax.jit(tx.update).lower(grads, tx.init(tables), tables)
    assert len(compiled) == 2  # the rule, and the sum of repeats


def test_float16_runs_on_gathered_rows_where_the_cpu_cannot_convert_it(monkeypatch):
    old_cpu = machine_code.Target("x86_64-unknown-linux-gnu", "x86-64", "+sse2")
    monkeypatch.setattr(machine_code, "host", lambda: old_cpu)
    table, tx = normal(0, 11, 3, dtype="float16"), so.sgd(0.5)
    grad = so.SparseGrad([1, 4, 1], table[:3], 11)
    step = lambda table: so.apply_gradients(tx, grad, tx.init(table), table)[0]
    assert native_calls_in(jax.jit(step).trace(table)) == ["gather", "scatter"]
    found = jax.jit(step)(table)
    with on_backend("xla"):
        assert_close(found, jax.jit(step)(table), 0)
