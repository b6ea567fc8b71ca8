"""Reading ids on the host from lists, masked arrays and the columns of dataframes.

pandas, Arrow and polars are all read through narwhals. Their own conversions to NumPy
turn integers with gaps into floats, or a gap into a real value.
"""

import numbers
import re
from collections.abc import Iterable, Sequence
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from sparse_optax._src.base.aliases import IdsLike

_PLAIN_TYPES = {int, str, bytes, type(None)}
_NUMERAL = re.compile(r"-?[0-9]{1,20}")
HOW_TO_READ = (
    "Give the column its type when you read it, as in "
    "`pd.read_csv(file, dtype={name: 'Int64'})` or `dtype={name: str}`, and pass the "
    "column itself."
)


def read(x: IdsLike, what: str) -> tuple[np.ndarray, np.ndarray]:
    """Returns the values in `x` as a vector, and a mask like `x` that is False at gaps.

    None, a null and a masked entry are gaps, and short lists are filled up with gaps.
    No value changes on the way: a mixture of types gives an array of objects.
    """
    x = _wrapped(x)
    if isinstance(x, nw.Series):
        return _read_column(x, what)
    if isinstance(x, nw.DataFrame):
        rows = zip(*(_plain(own, what) for own in x.iter_columns()), strict=True)
        return _read_items([y for row in rows for y in row], x.shape, what)
    if isinstance(x, Sequence) or not hasattr(x, "__array__"):
        return _read_items([x], (), what)
    array = np.ma.asanyarray(x)
    if array.dtype.hasobject:
        return _read_items(array.ravel().tolist(), array.shape, what)
    return array.compressed(), ~np.ma.getmaskarray(array)


def numerals(items: Iterable) -> set[int]:
    """Returns the integers that the strings in `items` spell, such as 7 for "7"."""
    return {int(x) for x in items if isinstance(x, str) and _NUMERAL.fullmatch(x)}


def mixed_types(number: int, what: str) -> TypeError:
    return TypeError(
        f"{what} mix integers with the text '{number}', which is not the same id as "
        f"{number}. That happens when files, or parts of one, are read as different "
        f"types. {HOW_TO_READ} If they are different ids, put a prefix on the text."
    )


def _wrapped(x: IdsLike) -> IdsLike:
    x = nw.from_native(x, allow_series=True, eager_only=True, pass_through=True)
    package: Any = type(x).__module__.partition(".")[0]
    library = nw.Implementation.from_backend(package)
    if library is nw.Implementation.UNKNOWN or not hasattr(x, "__array__"):
        return x
    # Narwhals does not wrap an index, a bare array or a batch of records by itself.
    if len(getattr(x, "shape", ())) == 2:
        return nw.from_arrow(x, backend=library)  # type: ignore[arg-type]
    return nw.new_series("", x, backend=library)  # type: ignore[arg-type]


def _read_column(column: nw.Series, what: str) -> tuple[np.ndarray, np.ndarray]:
    dtype, is_null = column.dtype, column.is_null()
    is_given = ~is_null.to_numpy()
    if dtype.is_integer() or dtype.is_float() or dtype == nw.Categorical:
        # `to_numpy` is fast for these dtypes, and exact once the nulls are removed.
        values = column.filter(~is_null).to_numpy()
        if values.dtype != object:
            return _whole(values, what) if values.dtype == float else values, is_given
        items = _as_lists(values, is_given)
    else:
        # A null list counts as empty, so that an all-null column still gets two axes.
        gap: Any = [] if dtype in (nw.List, nw.Array) else None
        pairs = zip(column.to_list(), is_given.tolist(), strict=True)
        items = [_without_nan(x, what) if given else gap for x, given in pairs]
    if any(issubclass(kind, numbers.Real) for kind in set(map(type, items))):
        if spelled := numerals(items):
            raise mixed_types(min(spelled), what)
        _whole(np.array([x for x in items if isinstance(x, float)]), what)
        items = [int(x) if isinstance(x, float) else x for x in items]
    return _read_items(items, is_given.shape, what)


def _without_nan(item: object, what: str) -> object:
    """Reads the NaNs in a float array of ids as missing ids, as pandas means them."""
    if not (isinstance(item, np.ndarray) and item.dtype == float):
        return item
    is_given = ~np.isnan(item)
    return _as_lists(_whole(item[is_given], what), is_given)


def _whole(floats: np.ndarray, what: str) -> np.ndarray:
    is_exact = (np.abs(floats) < 2**53) & (floats == np.trunc(floats))
    if not is_exact.all():
        raise TypeError(
            f"{what} are a column of floats that holds {floats[~is_exact][0]}. Floats "
            "are exact ids only if they are whole and below 2^53, and pandas makes "
            f"floats of integers with gaps. {HOW_TO_READ}"
        )
    return floats.astype(np.int64)


def _read_items(
    items: list, shape: tuple[int, ...], what: str
) -> tuple[np.ndarray, np.ndarray]:
    """Like `read`, for `items` flattened from `shape`. Nested lists add axes to it."""
    if not set(map(type, items)) <= _PLAIN_TYPES:
        items = [_plain(x, what) for x in items]
        if lists := [x for x in items if isinstance(x, list)]:
            if others := [x for x in items if not isinstance(x, list | None)]:
                raise TypeError(
                    f"{what} have {others[0]!r:.60} beside lists. Put it in a list too."
                )
            width = max(map(len, lists))
            filled = lambda x: x + [None] * (width - len(x))
            inner = [y for x in items for y in filled(x or [])]
            return _read_items(inner, (*shape, width), what)
    values = np.fromiter(items, object, len(items))
    is_given = np.array([x is not None for x in items], bool)
    return values[is_given], is_given.reshape(shape)


def _plain(x: object, what: str) -> IdsLike:
    if isinstance(x, list | int | str | bytes | None):
        return x
    if isinstance(x, np.ndarray | np.generic):
        return x.tolist()
    if isinstance(x, Sequence):
        return list(x)
    return _as_lists(*read(x, what)) if hasattr(x, "__array__") else x


def _as_lists(values: np.ndarray, is_given: np.ndarray) -> list:
    items = np.full(is_given.shape, None)
    items[is_given] = values
    return items.tolist()
