"""`explain` and `assert_in_place`, which check that a step touches only listed rows."""

import contextlib
from collections.abc import Callable
from typing import Any

from sparse_optax._src.inspection.findings import Finding, findings

_NO_TABLE = (
    "found no table: no argument of the step has more rows than it lists. Pass the "
    "tables as arguments, at a size well above the batch's."
)


class _Report(str):
    """A string that a notebook shows without quotes and escapes."""

    __repr__ = str.__str__


def explain(jitted_fn: Callable, *args: Any, **kwargs: Any) -> str:
    """Says for each table whether a step touches only its listed rows, and if not, why.

    It compiles `jitted_fn` for these arguments and reads the program; nothing is
    run or donated. An argument counts as a table if it is looked up and has more rows
    than the step lists. So do its per-row state, and any large and tall parameter.

    | Word | The step |
    |---|---|
    | `sparse` | Writes only the rows that it lists, in place |
    | `read only` | Reads only the rows that it lists |
    | `dense` | Works on all rows |
    | `copied` | Writes some rows, but copies them all first |

    Args:
        jitted_fn: The result of `jax.jit`, `nnx.jit` or `jax.pmap`.
        *args: Its arguments, as arrays or as `jax.ShapeDtypeStruct`s.
        **kwargs: Its keyword arguments.

    Returns:
        A line for each table. A `dense` or `copied` line gives the cause and the cure.
        On a mesh, the others give the bytes that each device receives for the table,
        as calculated for evenly spread ids. Work in a loop counts once.

    Examples:
        >>> def step(table, ids):
        ...     return table + so.SparseGrad(ids, jnp.ones((2, 8)), len(table))
        >>> args = jnp.zeros((1000, 8)), jnp.array([3, 5])
        >>> print(so.explain(jax.jit(step, donate_argnums=0), *args))
        args[0]  float32[1000,8]  32 kB  sparse
        >>> print(so.explain(jax.jit(step), *args))
        args[0]  float32[1000,8]  32 kB  copied: it is not donated...
    """
    found = _checked_findings("explain", jitted_fn, args, kwargs)
    types = [f"{x.aval.dtype}[{','.join(map(str, x.aval.shape))}]" for x in found]
    columns = (
        _aligned(str.ljust, [x.name for x in found]),
        _aligned(str.ljust, types),
        _aligned(
            str.rjust, [_size(x.aval.size * x.aval.dtype.itemsize) for x in found]
        ),
        map(_verdict, found),
    )
    report = "\n".join(map("  ".join, zip(*columns, strict=True)))
    return _Report(report or f"explain {_NO_TABLE}")


def assert_in_place(jitted_fn: Callable, *args: Any, **kwargs: Any) -> None:
    """Fails if `explain` finds a table that is dense or copied, or finds none.

    Args:
        jitted_fn: The result of `jax.jit`, `nnx.jit` or `jax.pmap`.
        *args: Its arguments, as arrays or as `jax.ShapeDtypeStruct`s.
        **kwargs: Its keyword arguments.

    Raises:
        AssertionError: Its message names each such table, the cause and the cure.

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
    if not (found := _checked_findings("assert_in_place", jitted_fn, args, kwargs)):
        raise AssertionError(f"assert_in_place {_NO_TABLE}")
    lines = [f"{x.name}, of shape {x.aval.shape}: {x.cause}" for x in found if x.cause]
    if lines:
        raise AssertionError("\n".join(["The step is not in place.", *lines]))


def _checked_findings(
    caller: str, jitted_fn: Callable, args: tuple, kwargs: dict
) -> list[Finding]:
    can_lower = callable(jitted_fn) and hasattr(jitted_fn, "lower")
    if not (hasattr(jitted_fn, "trace") or can_lower):
        raise TypeError(
            f"{caller} needs the result of jax.jit or jax.pmap, but got "
            f"{jitted_fn!r}. Make that the outermost decorator."
        )
    with getattr(jitted_fn, "staging_context", contextlib.nullcontext)():
        return findings(jitted_fn, args, kwargs)


def _verdict(finding: Finding) -> str:
    if finding.cause or not finding.traffic:
        return ": ".join(filter(None, (finding.kind, finding.cause)))
    ways = zip(finding.traffic, ("by exchange", "by gathering"), strict=True)
    sizes = " and ".join(f"{_size(count)} {way}" for count, way in ways if count)
    return f"{finding.kind}; each device gets about {sizes}"


def _size(count: int) -> str:
    power = min((len(str(count)) - 1) // 3, 4)
    return f"{count / 1000**power:.3g} {('B', 'kB', 'MB', 'GB', 'TB')[power]}"


def _aligned(justify: Callable, cells: list[str]) -> list[str]:
    return [justify(cell, max(map(len, cells))) for cell in cells]
