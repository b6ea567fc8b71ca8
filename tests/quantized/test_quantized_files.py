"""A quantized table is saved, exported and opened as any pytree is."""

import pathlib
import pickle
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import serialization

import sparse_optax as so
from round_trips import through_flax, through_orbax
from support import assert_close, assert_same_bits, normal

each_size = pytest.mark.parametrize("bits", [8, 4])
RELEASED = pathlib.Path(__file__).parents[1] / "checkpoints" / "released"
IDS = np.array([[3, 0], [-1, 10], [3, 3]], np.int32)


def through_pickle(_, tree, __):
    return pickle.loads(pickle.dumps(tree))


@each_size
@pytest.mark.parametrize("through", [through_orbax, through_flax, through_pickle])
def test_it_opens_as_it_was_saved(through, bits, tmp_path):
    small = so.quantize(normal(0, 11, 5, dtype=jnp.bfloat16), bits)
    like = so.quantize(jnp.zeros((11, 5), jnp.bfloat16), bits)
    opened = through(tmp_path, {"table": small}, {"table": like})["table"]
    assert_same_bits(opened, small)
    assert_same_bits(so.lookup(opened, IDS), so.lookup(small, IDS))


def test_released_files_open():
    table = np.float32([[-4, 0.5, 3.5, -0.5, 1], [8, -7, 0, 1, 2]])
    pickled = pickle.loads((RELEASED / "quantized.pickle").read_bytes())
    like = {"8": so.quantize(0 * table), "4": so.quantize(0 * table, 4)}
    saved = (RELEASED / "quantized.msgpack").read_bytes()
    for opened in pickled, serialization.from_bytes(like, saved):
        assert all((opened[bits].dequantize() == table).all() for bits in "84")


def test_a_file_of_other_bits_is_refused():
    small, like = so.quantize(normal(0, 11, 4)), so.quantize(jnp.zeros((11, 8)), 4)
    with pytest.raises(ValueError, match="bits and width that it was saved with"):
        so.lookup(through_flax(None, small, like), IDS)


def serve(table, ids):
    ragged = dict(offsets=jnp.arange(ids.shape[0]) * 2, weights=ids.ravel() / 2)
    return (
        so.lookup(table, ids),
        *(so.embedding_bag(table, ids, combiner=x) for x in ("mean", "max")),
        so.embedding_bag(table, ids.ravel(), **ragged, combiner="sqrtn"),
    )


# It runs the first program before it has imported the library.
FRESH = """
import pathlib, pickle, jax, numpy as np
read = lambda name: pathlib.Path(name).read_bytes()
run = lambda name, *args: jax.export.deserialize(read(name)).call(*args)
ids = np.load("ids.npy")
results = [run("closed", ids), run("closed", ids[:1])]
table = pickle.loads(read("table"))
results.append(run("open", table, ids))
pathlib.Path("results").write_bytes(pickle.dumps(jax.device_get(results)))
from flax import serialization
assert set(serialization.to_state_dict(table)) == {"codes", "scales"}
"""


@each_size
def test_an_export_with_a_symbolic_batch_runs_in_a_fresh_process(bits, tmp_path):
    small = so.quantize(normal(0, 11, 5), bits)
    ids = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 2"), jnp.int32)
    programs = dict(
        closed=jax.export.export(jax.jit(lambda ids: serve(small, ids)))(ids),
        open=jax.export.export(jax.jit(serve))(small, ids),
    )
    for name, program in programs.items():
        (tmp_path / name).write_bytes(program.serialize())
    (tmp_path / "table").write_bytes(pickle.dumps(small))
    np.save(tmp_path / "ids.npy", IDS)
    subprocess.run([sys.executable, "-c", FRESH], cwd=tmp_path, check=True)
    wanted = [jax.jit(serve)(small.dequantize(), x) for x in (IDS, IDS[:1], IDS)]
    assert_close(pickle.loads((tmp_path / "results").read_bytes()), wanted)


@each_size
def test_quantize_itself_exports_for_any_number_of_rows(bits):
    like = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 5"), jnp.float32)
    program = jax.export.export(jax.jit(lambda x: so.quantize(x, bits)))(like)
    opened, table = jax.export.deserialize(program.serialize()), normal(0, 11, 5)
    assert_same_bits(opened.call(table), so.quantize(table, bits))
