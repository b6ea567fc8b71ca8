"""The choice of back end, and what reaches each platform."""

import functools
import inspect
import os
import shutil
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import sparse_optax as so
from sparse_optax._src.rows.arrays import Arrays, Listing
from sparse_optax._src.rows.backends import xla
from sparse_optax._src.rows.backends.native import calls, library
from support import (
    OPTIMIZERS,
    assert_close,
    mixed_grads,
    mixed_params,
    native_calls_in,
    on_backend,
)

needs_native = pytest.mark.skipif(so.backend() != "native", reason="no native kernels")


def run_python(code, **environment):
    command = [sys.executable, "-c", code]
    environment = os.environ | environment
    return subprocess.run(command, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(os.environ.get("SPARSE_OPTAX_BACKEND") == "xla", reason="forced")
def test_native_back_end_exists_where_a_compiler_does():
    if sys.platform == "win32" or not any(map(shutil.which, ("c++", "g++", "clang++"))):
        pytest.skip("no C++ compiler")
    assert so.backend() == "native"


def test_variable_forces_xla_and_the_choice_is_logged_once():
    result = run_python(
        "from absl import logging; logging.set_verbosity('info');"
        "import sparse_optax as so; print(so.backend(), so.backend())",
        SPARSE_OPTAX_BACKEND="xla",
    )
    assert result.stdout == "xla xla\n"
    assert result.stderr.count("uses the xla back end") == 1


def test_without_a_cpu_platform_nothing_is_said_of_the_kernels():
    code = "import sparse_optax as so; print(so.backend())"
    result = run_python(code, JAX_PLATFORMS="cuda", SPARSE_OPTAX_BACKEND="")
    assert result.stdout == "xla\n" and "sparse_optax" not in result.stderr


def test_unknown_back_end_is_refused():
    code = "import sparse_optax as so; so.backend()"
    assert (
        "'native', 'ptx' or 'xla'"
        in run_python(code, SPARSE_OPTAX_BACKEND="gpu").stderr
    )


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_lowers_for_accelerators_with_no_cpu_call_or_atomics(name):
    tx, params = OPTIMIZERS[name]("bfloat16"), mixed_params(jnp.bfloat16)

    def step(ids, values, state, params):
        grads = jax.tree.map(jnp.ones_like, params)
        grads["table"] = so.SparseGrad(ids, values, 12)
        return so.apply_gradients(tx, grads, state, params)

    grad = mixed_grads(0, jnp.bfloat16)["table"]
    arguments = grad.indices, grad.values, jax.eval_shape(tx.init, params), params
    exported = jax.export.export(jax.jit(step), platforms=["cuda", "tpu"])(*arguments)
    text = exported.mlir_module()
    assert "custom_call" not in text
    # A scatter to distinct places needs no atomics.
    scatters = text.split('"stablehlo.scatter"')[1:]
    assert scatters
    for scatter in scatters:
        assert "unique_indices = true" in scatter[: scatter.index("stablehlo.return")]


SYMBOLIC = {
    "ours": so.rowwise_adam(0.1),
    "lazy": so.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)),
    "gated": so.apply_if_finite(so.with_lars(so.sgd(0.1)), 1),
}


@pytest.mark.parametrize("name", [*SYMBOLIC, "sparsify", "accelerator"])
def test_a_step_is_exported_with_a_symbolic_batch(name):
    tx, table = SYMBOLIC.get(name, SYMBOLIC["ours"]), mixed_params()["table"]

    def loss(table, ids):
        bags = table[ids].mean(1) * so.embedding_bag(table, ids, combiner="mean")
        ragged = so.embedding_bag(
            table, ids.ravel(), offsets=3 * jnp.arange(ids.shape[0])
        )
        return jnp.sin(bags + ragged + so.lookup(table, ids[:, 0])).sum()

    def step(table, ids, grad=so.grad):
        return so.apply_gradients(tx, grad(loss)(table, ids), tx.init(table), table)[0]

    sparsified = so.sparsify(functools.partial(step, grad=jax.grad))
    jitted = jax.jit(sparsified if name == "sparsify" else step)
    batch = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 3"), "int32")
    with on_backend(name if name == "accelerator" else None):
        exported = jax.export.export(jitted)(table, batch)
    for ids in (jnp.arange(3)[None], jnp.arange(21).reshape(7, 3) ** 2 % 8):
        assert_close(exported.call(table, ids), jax.jit(step)(table, ids))


@needs_native
def test_kernels_from_other_sources_are_not_used(tmp_path, monkeypatch):
    if library._source_hash() is None:
        pytest.skip("an installed wheel has no sources")
    shutil.copytree(library._SOURCES, tmp_path / "native")
    monkeypatch.setattr(library, "_SOURCES", tmp_path / "native")
    with (tmp_path / "native" / "lists.h").open("a") as file:
        file.write("// changed")
    with pytest.raises(library.UnavailableError, match=r"other sources.*Reinstall"):
        inspect.unwrap(library.registered)()


@needs_native
@pytest.mark.parametrize("applied", [True, False])
def test_update_and_apply_updates_are_one_native_call(applied):
    tx, table = so.adam(0.1), mixed_params()["table"]
    step = jax.jit(functools.partial(so.apply_gradients, tx) if applied else tx.update)
    traced = step.trace(mixed_grads(0)["table"], tx.init(table), table)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert native_calls_in(traced) == ["step"]
    assert text.count("output_operand_alias<") == 2 + applied
    assert f"emits = {str(not applied).lower()}" in text


def _recorded(run, monkeypatch):
    """Returns the last native call of `run`, to be made again with some changes."""
    recorded = {}

    def call(name, results, aliases=None):
        def record(*operands, **attributes):
            ones = [np.ones(jnp.shape(x), x.dtype) for x in operands]
            recorded.update(name=name, results=results, aliases=aliases)
            recorded.update(operands=ones, attributes=attributes)
            return jax.tree.map(lambda x: jnp.zeros(x.shape, x.dtype), results)

        return record

    with monkeypatch.context() as patch:
        patch.setattr(calls, "_call", call)
        jax.eval_shape(functools.partial(run, calls.NativeKernels()), _GIVEN)

    def again(shapes=(), aliased=True, result=None, **attributes):
        operands = list(recorded["operands"])
        for i, shape in dict(shapes).items():
            operands[i] = jnp.ones(shape, operands[i].dtype)
        results = (
            jax.ShapeDtypeStruct(result, "float32") if result else recorded["results"]
        )
        aliases = recorded["aliases"] if aliased else None
        call = calls._call(recorded["name"], results, aliases)
        return jax.block_until_ready(
            call(*operands, **recorded["attributes"] | attributes)
        )

    return again


def _with_a_slot(rows):
    taken = rows.scalars[0].at[rows.ids].get(mode="clip")[:, None]
    update = rows.values * taken * rows.scalars[1] * rows.scalars[2]
    return Arrays(rows.table + update, [rows.slots[0] + update], values=update)


_TABLE, _IDS = jnp.ones((4, 3)), jnp.zeros(2, jnp.int32)
_GIVEN = Arrays(
    _TABLE, (_TABLE,), _IDS, _TABLE[:2], scalars=(jnp.ones(5), *jnp.ones(2))
)
IDS, VALUES, BAGS, WEIGHTS, SCALARS, TABLE, SLOT, VECTOR = range(8)
# Each call, and changes to it that a handler must refuse.
MISFITS = {
    "step": (
        lambda x, given: x.run_in_one_pass(
            _with_a_slot, given, Arrays(True, ()), Listing(), 1
        ),
        *({"shapes": {SLOT: x}} for x in ((3, 3), (4,), ())),
        *({"shapes": {VALUES: x}} for x in ((3, 3), (0, 3), (2, 4))),
        *({"shapes": {i: (3,)}} for i in (BAGS, WEIGHTS)),
        dict(shapes={SCALARS: (1,)}),
        dict(shapes={VECTOR: (5, 2)}),
        dict(shapes={BAGS: (2,), VALUES: (0, 3)}),
        dict(aliased=False),
        dict(emits=True),
        *(dict(num_idle=np.int64(x)) for x in (-1, 3)),
        *(dict(first_written=np.int64(x)) for x in (-1, 1, 2)),
        *(
            {name: np.zeros(n, np.int64)}
            for name in ("sizes", "sum_sizes")
            for n in (1, 7)
        ),
    ),
    "read": (
        lambda x, _: x.pool(xla.as_stored, Arrays(_TABLE, ids=_IDS[:, None])),
        *(dict(result=x) for x in ((1, 3), (2, 4))),
        *({"shapes": {i: x}} for i, x in enumerate([(2,), (3,), (3,)])),
        dict(shapes={4: (4, 2)}),
    ),
    "gather": (lambda x, _: x.gather(_TABLE, _IDS), dict(result=(1, 3))),
}


@needs_native
@pytest.mark.parametrize("name", MISFITS)
def test_kernels_refuse_operands_that_do_not_fit(name, monkeypatch):
    run, *misfits = MISFITS[name]
    with jax.default_device(jax.devices("cpu")[0]):
        call = _recorded(run, monkeypatch)
        assert np.isfinite(jax.tree.leaves(call())[0]).all()
        for misfit in misfits:
            with pytest.raises(Exception, match="sparse_optax kernel needs"):
                call(**misfit)
