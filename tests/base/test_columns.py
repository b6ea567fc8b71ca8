"""Ids in lists, masked arrays and the columns of pandas, Arrow and polars."""

import hashlib
import io
from unittest import mock

import jax.numpy as jnp
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import sparse_optax as so
from support import assert_same_bits


def csv_column(*cells, **options):
    text = "id,other\n" + "".join(f"{cell},0\n" for cell in cells)
    return pd.read_csv(io.StringIO(text), **options)["id"]


def chunked_dictionary(x):
    """As Parquet gives it: each chunk has a dictionary of its own."""
    parts = pa.array(x)[:2], pa.array(x)[2:]
    return pa.chunked_array([part.dictionary_encode() for part in parts])


def arrow_backed(array):
    return pd.Series(pd.arrays.ArrowExtensionArray(array))


CONTAINERS = {
    "list": list,
    "objects": lambda x: np.array(x, object),
    "masked": lambda x: np.ma.array(
        [x[0] if y is None else y for y in x], mask=[y is None for y in x]
    ),
    "pandas objects": lambda x: pd.Series(x, dtype=object),
    "pandas nullable": lambda x: pd.Series(pd.array(x)),
    "pandas array": pd.array,
    "pandas index": lambda x: pd.Index(pd.array(x)),
    "pandas categories": lambda x: pd.Series(pd.array(x)).astype("category"),
    "pandas on arrow": lambda x: arrow_backed(chunked_dictionary(x)),
    "arrow": pa.array,
    "arrow chunks": lambda x: pa.chunked_array([pa.array(x)[:1], pa.array(x)[1:]]),
    "arrow dictionary": chunked_dictionary,
    "polars": pl.Series,
}
each_container = pytest.mark.parametrize("make", CONTAINERS.values(), ids=CONTAINERS)


def expected_keys(items):
    def words(x):
        if isinstance(x, list):
            return list(map(words, x))
        if isinstance(x, str):
            digest = hashlib.blake2b(x.encode(), digest_size=8).digest()
            x = int.from_bytes(digest, "little")
        return [0, 0, 0] if x is None else [x % 2**32, (x >> 32) % 2**32, 1]

    return np.array(words(items), np.uint32)


@each_container
def test_gaps_are_padding_and_keys_are_whole(make):
    for items in [2**60 + 1, None, -3, None, 2**60 + 1], ["é", None, "7", None, "é"]:
        assert_same_bits(so.as_keys(make(items)), expected_keys(items))
        assert_same_bits(so.as_keys([make(items)]), expected_keys([items]))


@each_container
def test_a_gap_names_no_row(make):
    table, ids, tx = jnp.arange(1.0, 5.0), make([2, None, 0]), so.sgd(0.1)
    assert so.lookup(table, ids).tolist() == [3, 0, 1]
    assert so.embedding_bag(table, ids, combiner="mean") == 2
    assert so.SparseGrad(ids, np.ones(3), 4).indices.tolist() == [2, -1, 0]
    reset, _ = so.reset_rows(tx, table, tx.init(table), ids, 9.0)
    assert reset.tolist() == [9, 2, 9, 4]


@pytest.mark.parametrize(
    "make",
    [list, pd.Series, pa.array, pl.Series, lambda x: arrow_backed(pa.array(x))],
    ids=["list", "pandas", "arrow", "polars", "pandas on arrow"],
)
def test_lists_are_padded_to_the_longest(make):
    keys = so.as_keys(make([[2**60 + 1, None, 5], None, [], [7]]))
    padded = [[2**60 + 1, None, 5], [None] * 3, [None] * 3, [7, None, None]]
    assert_same_bits(keys, expected_keys(padded))
    bags = so.embedding_bag(jnp.arange(1.0, 5.0), make([[0, 3], None, [1]]))
    assert bags.tolist() == [5, 0, 2]


def test_other_ways_to_store_text_with_gaps():
    items = ["a", None, "b"]
    for ids in (
        np.array(items, np.dtypes.StringDType(na_object=None)),
        pa.array(items, pa.string_view()),
        pa.array(items).dictionary_encode(null_encoding="encode"),
    ):
        assert_same_bits(so.as_keys(ids), expected_keys(items))


def test_a_column_of_null_lists_has_a_bag_for_each():
    column = pa.array([None, None], pa.list_(pa.int64()))
    assert so.embedding_bag(jnp.ones(3), column).tolist() == [0, 0]


@pytest.mark.parametrize(
    "make", [pd.DataFrame, pl.DataFrame, pa.table, pa.record_batch]
)
def test_each_column_of_a_frame_keeps_its_type(make):
    frame = make({"user": [2**60 + 1, 4], "item": [None, 9], "tag": ["a", None]})
    expected = expected_keys([[2**60 + 1, None, "a"], [4, 9, None]])
    assert_same_bits(so.as_keys(frame), expected)


def test_integers_that_pandas_read_as_floats():
    for dtype in float, object, "category":
        column = csv_column(7, "", 9).astype(dtype)
        assert_same_bits(so.as_keys(column), expected_keys([7, None, 9]))
    with pytest.raises(TypeError, match=r"below 2\^53.*dtype=\{name: 'Int64'\}"):
        so.as_keys(csv_column(2**53 + 1, ""))
    advised = csv_column(2**53 + 1, "", dtype={"id": "Int64"})
    assert_same_bits(so.as_keys(advised), expected_keys([2**53 + 1, None]))


def test_a_number_that_was_also_read_as_text_is_refused():
    column = pd.concat([csv_column(7, 9), csv_column(7, "x")])
    late = pd.Series(["x"] * 500 + ["7", 9])
    for ids in column, column[1:], late, column.tolist(), column.to_numpy():
        with pytest.raises(TypeError, match=r"text '7'.*read as different types"):
            so.as_keys(ids)
    assert_same_bits(so.as_keys([9, "1917"]), expected_keys([9, "1917"]))


@pytest.mark.parametrize(
    "make",
    [pd.Categorical, chunked_dictionary, lambda x: pl.Series(x, dtype=pl.Categorical)],
    ids=["pandas", "arrow", "polars"],
)
def test_a_category_is_hashed_once(make):
    items = ["a", None, "b"] * 20
    with mock.patch.object(hashlib, "blake2b", wraps=hashlib.blake2b) as blake2b:
        keys = so.as_keys(make(items))
    assert blake2b.call_count == 2
    assert_same_bits(keys, expected_keys(items))


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (pd.Series([1.5]), "holds 1.5"),
        (pl.Series([1.0], dtype=pl.Float32), "[Ff]loat"),
        (pa.array([True]), "True|bool"),
        ([1, 1.0], "[Ff]loat"),
        ([1, True], "True|bool"),
        ([[1, 2], 3], "3 beside lists"),
    ],
)
def test_what_is_no_id_is_refused(ids, message):
    for read in so.as_keys, lambda ids: so.lookup(jnp.ones(4), ids):
        with pytest.raises(TypeError, match=message):
            read(ids)


def test_a_large_id_beside_a_gap_does_not_become_padding():
    with pytest.raises(IndexError, match=f"{2**64 - 1} is out of range"):
        so.lookup(jnp.ones(4), pa.array([2**64 - 1, None], pa.uint64()))


def test_a_gap_inside_a_list_that_pandas_has_made_floats():
    column = pa.table({"a": [[1, None], [3]]}).to_pandas()["a"]
    assert so.from_keys(so.as_keys(column)).tolist() == [[1, None], [3, None]]


def test_ragged_weights_are_named():
    with pytest.raises(TypeError, match=r"weights.*\(2, 2\).*Pad"):
        so.embedding_bag(np.ones((4, 2)), [[1, 2], [3]], weights=[[1.0, 2.0], [3.0]])
