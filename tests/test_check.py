"""`python -m sparse_optax.check` passes a working back end, and fails a broken one."""

import itertools

import jax
import pytest

from sparse_optax import check
from sparse_optax._src.checking import cases, checks, runs, timing
from sparse_optax._src.rows.backends import xla
from support import BACKENDS

pytestmark = pytest.mark.in_place
SIZES = cases.Sizes(rows=2000, width=8, ids=48)


@pytest.fixture(autouse=True)
def _few_steps(monkeypatch):
    monkeypatch.setattr(timing, "_ROUNDS", 1)
    monkeypatch.setattr(timing, "_SECONDS_PER_ROUND", 0)


def faults_of(name, backend="xla"):
    (line,) = checks.lines(cases.all_cases()[name], SIZES, [backend])
    return " ".join(line.faults)


# The notebook on big tables runs the command itself, on the back ends for the CPU.
@pytest.mark.parametrize("name", cases.all_cases())
def test_a_gpu_s_kernels_pass(name):
    assert not faults_of(name, BACKENDS[-1])


def test_a_vocabulary_passes_with_a_batch_that_can_reach_all_its_rows():
    sizes = cases.Sizes(rows=2048, width=8, ids=200)
    (line,) = checks.lines(cases.all_cases()["vocabulary"], sizes, ["xla"])
    assert not line.faults


def test_a_kernel_that_drops_a_row_fails_loudly(monkeypatch, capsys):
    def add(self, table, ids, rows):
        return xla._at_distinct("add", table, ids.at[ids.argmax()].set(-1), rows)

    only = {"adagrad": cases.all_cases()["adagrad"]}
    monkeypatch.setattr(cases, "all_cases", lambda: only)
    monkeypatch.setattr(checks, "backends", lambda: dict(xla=None, ptx="no card"))
    arguments = [f"--{name}={x}" for name, x in SIZES._asdict().items()]
    check._main(arguments)
    printed = capsys.readouterr().out
    assert (
        "All passed, on xla." in printed and "ptx cannot run here: no card" in printed
    )

    monkeypatch.setattr(xla.Kernels, "add", add)
    jax.clear_caches()
    with pytest.raises(SystemExit, match=r"adagrad on xla\. It differs from dense JAX"):
        check._main(arguments)
    jax.clear_caches()
    assert "| FAILED |" in capsys.readouterr().out


def test_a_copied_table_fails(monkeypatch):
    monkeypatch.setattr(runs, "_donating", jax.jit)
    assert "not donated" in faults_of("adagrad")


def test_bits_that_vary_fail(monkeypatch):
    def trained(*arguments, inner=checks._trained, calls=itertools.count()):  # noqa: B008
        carry, (table, rows) = inner(*arguments)
        return carry, (table.at[0, 0].multiply(1 + 1e-7 * next(calls) ** 2), rows)

    monkeypatch.setattr(checks, "_trained", trained)
    assert faults_of("adagrad") == "A second run gave other bits."


def test_a_table_too_small_to_check_is_refused(capsys):
    with pytest.raises(SystemExit):
        check._main(["--rows=1000"])
    assert "8 times as many rows" in capsys.readouterr().err
