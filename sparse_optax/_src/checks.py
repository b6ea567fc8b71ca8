"""Checks that gradients and tables are well formed, and fit each other."""

import operator
from typing import Any

from sparse_optax._src import dtypes
from sparse_optax._src.ids import MAX_ROWS


def checked_num_rows(num_rows: Any) -> int:
    try:
        num_rows = operator.index(num_rows)
    except TypeError:
        raise TypeError(
            f"SparseGrad: num_rows must be a static integer, but is {num_rows!r}. "
            "Pass `table.shape[0]`."
        ) from None
    if not 0 <= num_rows <= MAX_ROWS:
        raise ValueError(
            f"SparseGrad: num_rows is {num_rows}, but must be between 0 and "
            f"{MAX_ROWS}. Split a longer table into several."
        )
    return num_rows


def check_float(x: Any, where: str, what: str) -> None:
    if not dtypes.is_float(x.dtype):
        raise TypeError(
            f"{where}: {what} has dtype {x.dtype}. Cast it to float32, float64, "
            "bfloat16 or float16, or leave it out of training."
        )


def check_values(ids_shape: tuple[int, ...], values: Any, where: str) -> None:
    check_float(values, where, "the array of values")
    if values.shape[: len(ids_shape)] != ids_shape:
        raise ValueError(
            f"{where}: values of shape {values.shape} do not fit indices of shape "
            f"{ids_shape}. Give one row per id: values.shape == indices.shape + "
            "row_shape."
        )


def check_fits(grad: Any, table: Any, where: str) -> None:
    """Raises unless `grad`, sparse or dense, has the shape of `table`."""
    num_rows = getattr(grad, "num_rows", None)
    if num_rows is not None and table.ndim and num_rows != table.shape[0]:
        raise ValueError(
            f"{where}: the gradient has num_rows={num_rows}, but the table has "
            f"{table.shape[0]} rows. Build it with num_rows=table.shape[0]."
        )
    if grad.shape != table.shape:
        raise ValueError(
            f"{where}: the gradient stands for shape {grad.shape}, but the parameter "
            f"has shape {table.shape}. Give it rows of shape {table.shape[1:]}."
        )
