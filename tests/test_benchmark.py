"""The benchmark runs, and reports nothing that it did not measure."""

import contextlib
import dataclasses

import numpy as np
import pytest

import sparse_optax as so
from benchmarks import peers, race, worker, workload
from benchmarks.contenders import jax_steps
from benchmarks.workload import Model


def test_contenders_are_timed_and_a_missing_peer_is_reported(monkeypatch, tmp_path):
    monkeypatch.setattr(peers, "HOME", tmp_path)
    absent = peers.Environment("caffe2", "0.0", ())
    monkeypatch.setitem(peers._ENVIRONMENTS, "caffe2_steps", absent)
    names = "sparse_optax", "dense optax", "bandwidth floor", "Caffe2"
    entries = [race.Entry(name, Model("adagrad", 4, 1000), 8, "zipf") for name in names]
    with contextlib.closing(race.Track(rounds=2)) as track:
        timings = track.race(entries)
    assert list(timings) == entries[:3]
    assert all(len(timing.rounds) == 2 for timing in timings.values())
    assert "python0.0" in track.missing["Caffe2"]


@pytest.mark.parametrize(("keys", "evicted"), [("known", 0), ("new", 3 * 8)])
def test_known_keys_are_known_and_new_ones_evict(keys, evicted):
    contender = jax_steps.Insert(Model("", rows=100, keys=keys))
    held = lambda: set(so.from_keys(contender._vocabulary.keys_at(range(100))).tolist())
    before = held()
    for insert in contender.prepare(np.tile(np.arange(88, 96), (3, 1, 1)), None):
        insert()
    assert len(before - held()) == len(held() - before) == evicted


@pytest.mark.parametrize("bits", [8, 4])
def test_quantized_bags_are_compared_on_a_table_that_loses_nothing(bits):
    model = Model("", 6, 1000, bag=4, bits=bits)
    table = workload.table_for(model)
    np.testing.assert_array_equal(so.quantize(table, bits).dequantize(), table)
    server = worker.Server("jax_serving")
    for name in "quantized", "float32":
        server.build(name, dataclasses.asdict(model))
    assert server.check(0) and server.check(0) == server.check(1)


@pytest.mark.parametrize("wrong", [0.0, -0.0101, float("nan")])
def test_a_contender_that_computes_something_else_is_refused(wrong):
    race.check_agreement("peer", [[-0.01, 0.02]], [[-0.01, 0.02]])
    with pytest.raises(AssertionError, match="peer does not compute"):
        race.check_agreement("peer", [[wrong, 0.02]], [[-0.01, 0.02]])
