"""Checks that arguments, gradients and tables are well formed, and fit each other."""

import math
import numbers
import operator
from typing import Any

from sparse_optax._src.base import dtypes
from sparse_optax._src.base.aliases import Shape, Shaped
from sparse_optax._src.base.ids import MAX_ROWS


def check_count(name: str, value: object, low: int, high: float = math.inf) -> None:
    if not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
        bounds = f"from {low} to {high}" if high < math.inf else f"of at least {low}"
        raise ValueError(f"{name} must be a Python integer {bounds}, but is {value!r}.")


def checked_row_dims(num_rows: Any) -> tuple[int, ...]:
    try:
        sizes = num_rows if isinstance(num_rows, tuple) and num_rows else (num_rows,)
        row_dims = tuple(map(operator.index, sizes))
    except TypeError:
        raise TypeError(
            f"SparseGrad: num_rows must be a static integer, but is {num_rows!r}. "
            "Pass `table.shape[0]`, or for a stack the sizes of its leading axes."
        ) from None
    if min(row_dims) < 0 or math.prod(row_dims) > MAX_ROWS:
        raise ValueError(
            f"SparseGrad: num_rows is {num_rows}, but must be between 0 and "
            f"{MAX_ROWS}. Split a longer table into several."
        )
    return row_dims


def check_inexact(x: Shaped, where: str, what: str) -> None:
    if not dtypes.is_inexact(x.dtype):
        raise TypeError(
            f"{where}: {what} has dtype {x.dtype}. Cast it to float32, float64, "
            "bfloat16 or float16, or leave it out of training."
        )


def check_float(x: Shaped, where: str, what: str) -> None:
    check_inexact(x, where, what)
    if not dtypes.is_float(x.dtype):
        raise TypeError(
            f"{where}: {what} has dtype {x.dtype}. Cast it to a real dtype, or train "
            "it with a stock optimizer, as in sparse_optax.lazy(optax.adam(1e-3))."
        )


def check_values(ids_shape: Shape, values: Shaped, where: str) -> None:
    check_inexact(values, where, "the array of values")
    if values.shape[: len(ids_shape)] != ids_shape:
        raise ValueError(
            f"{where}: values of shape {values.shape} do not fit indices of shape "
            f"{ids_shape}. Give one row per id: values.shape == indices.shape + "
            "row_shape."
        )


def check_fits(grad: Shaped, table: Shaped, where: str) -> None:
    num_rows = getattr(grad, "num_rows", None)
    if getattr(grad, "row_axes", 0) == 1 and table.shape and num_rows != table.shape[0]:
        raise ValueError(
            f"{where}: the gradient has num_rows={num_rows}, but the table has "
            f"{table.shape[0]} rows. Build it with num_rows=table.shape[0]."
        )
    if grad.shape != table.shape:
        raise ValueError(
            f"{where}: the gradient stands for shape {grad.shape}, but the parameter "
            f"has shape {table.shape}. Give it rows of shape {table.shape[1:]}."
        )


def changed_after_exact(what: str) -> ValueError:
    return ValueError(
        f"{what} is the update of a sparse_optax.exact optimizer, and is then changed. "
        "The rows that a batch skips would not get that change. Put the stage before "
        "the optimizer, fold a factor into its learning rate, or use a lazy optimizer, "
        "such as sparse_optax.lazy(optax.adamw(...))."
    )


def dropped_after_exact(what: str) -> ValueError:
    return ValueError(
        f"{what} is the update of a sparse_optax.exact optimizer, and is then set to "
        "zero, as by optax.freeze. The table would move all the same, since skipped "
        "rows follow the optimizer's state. Freeze it with sparse_optax.partition and "
        "optax.set_to_zero(), or skip steps with sparse_optax.apply_if_finite."
    )


def before_exact(where: str, fault: str) -> ValueError:
    return ValueError(
        f"{where} is stepped by a sparse_optax.exact optimizer, but a lazy stage "
        f"before it {fault}. So the rows that a batch skips would not follow the dense "
        "run. For weight decay, use the `weight_decay` of exact.adamw. Else keep the "
        "stage off this leaf with sparse_optax.masked, or use a lazy optimizer, such "
        "as sparse_optax.lazy(optax.adamw(...))."
    )
