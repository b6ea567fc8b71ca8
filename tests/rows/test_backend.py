"""The choice of back end, and what reaches each platform."""

import functools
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
from sparse_optax._src.rows.backends.native import library
from support import OPTIMIZERS, assert_close, mixed_grads, mixed_params, on_backend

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
    assert "'native' or 'xla'" in run_python(code, SPARSE_OPTAX_BACKEND="gpu").stderr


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
    "fused": so.rowwise_adam(0.1),
    "lazy": so.chain(optax.clip_by_global_norm(1.0), optax.adam(0.1)),
    "gated": so.apply_if_finite(so.with_lars(so.sgd(0.1)), 1),
}


@pytest.mark.parametrize("name", [*SYMBOLIC, "sparsify", "accelerator"])
def test_a_step_is_exported_with_a_symbolic_batch(name):
    tx, table = SYMBOLIC.get(name, SYMBOLIC["fused"]), mixed_params()["table"]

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
    with (tmp_path / "native" / "rules.h").open("a") as file:
        file.write("// changed")
    with pytest.raises(library.UnavailableError, match=r"other sources.*Reinstall"):
        library.register()


@needs_native
@pytest.mark.parametrize("applied", [True, False])
def test_update_and_apply_updates_are_one_native_call(applied):
    tx, table = so.adam(0.1), mixed_params()["table"]
    step = jax.jit(functools.partial(so.apply_gradients, tx) if applied else tx.update)
    traced = step.trace(mixed_grads(0)["table"], tx.init(table), table)
    text = traced.lower(lowering_platforms=("cpu",)).as_text()
    assert text.count("@sparse_optax_step") == 1
    assert f"write_table = {str(applied).lower()}" in text
    assert f"emit = {str(not applied).lower()}" in text


def _floats(*shape):
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _call_step(
    table=(4, 3),
    slot=(4, 3),
    values=(2, 3),
    bags=(),
    weights=(),
    hyper=4,
    aliased=True,
    **attrs,
):
    call = jax.ffi.ffi_call(
        "sparse_optax_step",
        [_floats(*table), _floats(*slot)],
        input_output_aliases={6: 0, 7: 1} if aliased else {},
    )
    flags = dict(unique=False, has_table=True, write_table=True)
    return call(
        *(jnp.array([3, 2**31 - 1]), jnp.ones(values)),
        *(jnp.full(bags, -1), jnp.ones(weights), jnp.ones(hyper)),
        *(jnp.zeros(2, jnp.uint32), jnp.ones(table), jnp.ones(slot)),
        **flags | dict(kernel="adagrad", emit=False) | attrs,
    )


@needs_native
@pytest.mark.parametrize(
    "call",
    [
        functools.partial(_call_step, **wrong)
        for wrong in (
            dict(slot=(3, 3)),
            dict(slot=(4,)),
            dict(values=(3, 3)),
            dict(values=(0, 3)),
            dict(values=(2, 4)),
            dict(table=()),
            dict(hyper=3),
            dict(hyper=6),
            dict(bags=(3,)),
            dict(weights=(1,)),
            dict(bags=(2,), values=(0, 3)),
            dict(aliased=False),
            dict(kernel="adam"),
            dict(kernel="unknown"),
            dict(emit=True),
            dict(has_table=False),
        )
    ]
    + [
        lambda name=name, rest=rest: jax.ffi.ffi_call(
            f"sparse_optax_{name}", _floats(1, 3)
        )(jnp.ones((4, 3)), jnp.zeros((2, 1), jnp.int32), *rest)
        for name, rest in (
            ("gather", ()),
            ("pool", (np.int32(0), np.float32(0))),
            ("pool", (np.int32([0, 1]), np.float32(0))),
            ("pool", (np.int32([0]), np.float32([1]))),
        )
    ],
)
def test_kernels_refuse_operands_that_do_not_fit(call):
    with jax.default_device(jax.devices("cpu")[0]):
        assert (_call_step()[0][:3] == 1).all()
        with pytest.raises(Exception, match="sparse_optax kernel needs"):
            jax.block_until_ready(call())
