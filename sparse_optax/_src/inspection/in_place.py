"""Checking that a compiled step costs what its batch touches."""

import collections
import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src import jax_internals, jaxprs
from sparse_optax._src.inspection import hlo
from sparse_optax._src.rows import dispatch

_COLLECTIVES = ("all-", "collective-", "reduce-scatter")
_OLD_JAX = (
    "it is converted whole. Cast rows rather than tables. If the step has no such "
    "cast: before JAX 0.12, XLA cannot write bfloat16 rows in place on the CPU, so "
    "upgrade JAX, or build the native kernels."
)


def assert_in_place(jitted_fn: Any, *args: Any, **kwargs: Any) -> None:
    """Fails if the compiled step copies, rewrites or gathers a whole table.

    It compiles `jitted_fn` for these arguments and reads the program; nothing is
    run or donated. A table is a floating-point argument that the step reads or
    writes by row, with more rows than the step lists. Per-row state counts too.
    Arrays are told apart by shape, so a dense layer of exactly a table's shape
    is reported as well.

    Args:
        jitted_fn: The result of `jax.jit` or `nnx.jit`.
        *args: Its arguments, as arrays or as `jax.ShapeDtypeStruct`s.
        **kwargs: Its keyword arguments.

    Raises:
        AssertionError: With the table, the cause and the cure; or if the step
            has no table.

    Examples:
        >>> def step(table, ids):
        ...     return table + so.SparseGrad(ids, jnp.ones((2, 8)), len(table))
        >>> args = jnp.zeros((1000, 8)), jnp.array([3, 5])
        >>> so.assert_in_place(jax.jit(step, donate_argnums=0), *args)
        >>> so.assert_in_place(jax.jit(step), *args)
        Traceback (most recent call last):
        AssertionError: The step is not in place.
        args[0], of shape (1000, 8): it is not donated...
    """
    if not hasattr(jitted_fn, "trace"):
        raise TypeError(
            f"assert_in_place needs the result of jax.jit, but got {jitted_fn!r}. Make "
            "jax.jit the outermost decorator."
        )
    traced = jitted_fn.trace(*args, **kwargs)
    traced = getattr(traced, "traced", traced)  # `nnx.jit` wraps it
    lowered = traced.lower()
    compiled = lowered.compile()
    by_row = set(_shapes_used_by_row(traced.jaxpr))

    tables: dict[hlo.Shape, list[tuple[str, Any]]] = {}
    resharded = set()
    result_shares = collections.defaultdict(set)
    results = map(jax.tree.leaves, (lowered.out_info, compiled.output_shardings))
    for result, sharding in zip(*results, strict=True):
        result_shares[result.shape].add(sharding.shard_shape(result.shape))
    infos, tree = jax.tree.flatten_with_path(lowered.args_info)
    shardings = tree.flatten_up_to(compiled.input_shardings)
    for (path, info), sharding in zip(infos, shardings, strict=True):
        if not jnp.issubdtype(info.dtype, jnp.number) or sharding is None:
            continue
        share = sharding.shard_shape(info.shape)
        shapes = {info.shape, share}
        name = ("args", "kwargs")[path[0].idx] + jax.tree_util.keystr(path[1:])
        if result_shares[info.shape] and share not in result_shares[info.shape]:
            resharded.add(name)
            shapes |= result_shares[info.shape]
        for shape in shapes if shapes & by_row else ():
            tables.setdefault(hlo.canonical(shape), []).append((name, info))
    if not tables:
        raise AssertionError(
            "assert_in_place found no table: the step reads or writes no argument by "
            "row that has more rows than it lists. Pass the tables as arguments, at a "
            "size well above the batch's."
        )

    faults: dict[str, str] = {}
    for instruction, shape in hlo.whole_writes(compiled.as_text(), tables):
        candidates = tables[hlo.canonical(shape)]
        kept = [candidate for candidate in candidates if not candidate[1].donated]
        is_undonated = bool(kept) and instruction.opcode == "copy"
        names = " or ".join(
            name for name, _ in (kept if is_undonated else candidates)[:3]
        )
        subject = f"{names}, of shape {candidates[0][1].shape}"
        is_resharded = any(name in resharded for name, _ in candidates)
        cause = _cause(instruction, is_undonated, is_resharded)
        if _is_bfloat16_on_old_jax(instruction, candidates[0][1].dtype):
            cause = _OLD_JAX
        if subject not in faults or instruction.opcode.startswith(_COLLECTIVES):
            faults[subject] = cause
    if faults:
        lines = (f"{subject}: {cause}" for subject, cause in faults.items())
        raise AssertionError("\n".join(["The step is not in place.", *lines]))


def _shapes_used_by_row(jaxpr: Any) -> Iterator[hlo.Shape]:
    for equation in jaxprs.equations(jaxpr):
        name, operands = equation.primitive.name, [x.aval for x in equation.invars]
        tables, num_ids = [], 0
        if t := dispatch.traced(equation):
            tables, num_ids = (
                [operands[i] for i in t.operands.stored],
                operands[t.operands.ids].size,
            )
        if name == "gather" or name.startswith("scatter"):
            tables, num_ids = operands[:1], math.prod(operands[1].shape[:-1])
        elif name == "dynamic_slice" and equation.params["slice_sizes"][:1] == (1,):
            tables, num_ids = operands[:1], 1
        if tables and jnp.issubdtype(tables[0].dtype, jnp.floating):
            yield from (x.shape for x in tables if x.shape and x.shape[0] > num_ids)


def _is_bfloat16_on_old_jax(instruction: hlo.Instruction, dtype: Any) -> bool:
    return (
        instruction.opcode.endswith("convert")
        and dtype == jnp.bfloat16
        and jax.default_backend() == "cpu"
        and not jax_internals.CPU_WRITES_BFLOAT16_IN_PLACE
    )


def _cause(instruction: hlo.Instruction, is_undonated: bool, is_resharded: bool) -> str:
    if is_undonated:
        return (
            "it is not donated, so every step copies it. Name its argument in "
            "jax.jit(..., donate_argnums=...)."
        )
    what = f"`{instruction.opcode}`"
    what += f" (from {instruction.origin})" if instruction.origin else ""
    if instruction.opcode.startswith(_COLLECTIVES):
        return (
            f"{what} sends all of it between devices. Give the table and its state the "
            "same sharding, on the way in and out, and keep its gradient sparse."
        )
    if is_resharded:
        return (
            "it leaves the step with another sharding than it came with. Give the "
            "table and its state the same sharding, on the way in and out."
        )
    if instruction.opcode == "copy":
        return (
            f"{what} copies it, because it changes places or its old value is still "
            "needed. Return the parameters and the state in the order in which the "
            "step takes them, since JAX pairs donated arguments with results by "
            "position. Do not read the old table after the update, and skip steps "
            "with sparse_optax.apply_if_finite rather than `cond`."
        )
    return (
        f"{what} writes an array of its size. Use sparse_optax.grad or sparsify for "
        "the gradient and sparse_optax.chain for the stages, cast rows rather than "
        "tables, and keep the table and its state on one sharding."
    )
