"""`QuantizedTable`, and reading its rows."""

import dataclasses
import functools
from collections.abc import Callable
from typing import NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero

from sparse_optax._src.base import serialization
from sparse_optax._src.quantized import codes as codes_lib
from sparse_optax._src.quantized import saving
from sparse_optax._src.rows.arrays import Arrays, Mapped


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class QuantizedTable:
    """A table of 8 or 4 bits an element, for `lookup` and `embedding_bag` to read.

    Make one with `quantize`. It is a pytree of two plain arrays, and an element stands
    for its code times its row's scale, multiplied in float32 and cast to `dtype`.

    Attributes:
        codes: At 8 bits, int8 of the table's shape. At 4 bits, uint8 with half the
            columns, rounded up. A byte then holds two numbers from -8 to 7, in two's
            complement, with the even column in its low half.
        scales: A float32 for each row. At 4 bits it may be negative.
        bits: 8 or 4.
        width: The length of the table's last axis.
        dtype: The table's dtype, which the rows that are read have too.

    Examples:
        >>> small = so.quantize(jnp.array([[-4.0, 0.5, 3.0]]), bits=4)
        >>> small.shape, small.codes.shape, small.scales.tolist()
        ((1, 3), (1, 2), [0.5])
        >>> print(small.dequantize())
        [[-4.   0.5  3. ]]
    """

    codes: jax.Array
    scales: jax.Array
    bits: int = jax.tree.static()
    width: int = jax.tree.static()
    dtype: np.dtype = jax.tree.static()

    def __post_init__(self) -> None:
        object.__setattr__(self, "dtype", jnp.dtype(self.dtype))
        # Flax is slow to import, so this waits for the first table.
        serialization.register_with_flax(QuantizedTable)

    def __reduce__(self) -> tuple:
        fields = self.codes, self.scales, self.bits, self.width, self.dtype.name
        return QuantizedTable, fields

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TypeError(
            "A QuantizedTable is not an array. Read its rows with sparse_optax.lookup "
            "or embedding_bag, or make a float table of it with dequantize()."
        )

    __array__ = __getitem__ = _refuse

    @property
    def shape(self) -> tuple[int, ...]:
        """The shape of the table that this stands for."""
        return (*self.codes.shape[:-1], self.width)

    def dequantize(self) -> jax.Array:
        """Returns the whole table in `dtype`. For some of its rows, use `lookup`."""
        return _whole(checked(self, "dequantize"))


# Pickles name the public module, so that this file is free to move.
QuantizedTable.__module__ = "sparse_optax"
saving.register_with_export(QuantizedTable)


def checked(table: QuantizedTable, where: str) -> QuantizedTable:
    """Returns `table` with JAX arrays, which raise if they are differentiated."""
    codes, scales = jnp.asarray(table.codes), jnp.asarray(table.scales)
    layouts = {8: ("int8", table.width), 4: ("uint8", -(-table.width // 2))}
    fits = (
        codes.ndim > 1
        and (codes.dtype.name, codes.shape[-1]) == layouts.get(table.bits)
        and (scales.dtype.name, scales.shape) == ("float32", codes.shape[:1])
    )
    if not fits:
        raise ValueError(
            f"{where}: a QuantizedTable of {table.bits} bits and width {table.width} "
            f"cannot have codes {jax.typeof(codes)} and scales {jax.typeof(scales)}. "
            "Restore it into a table of the bits and width that it was saved with, and "
            "do not cast its arrays."
        )
    return dataclasses.replace(table, codes=codes, scales=_constant(where, scales))


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(where: str, scales: jax.Array) -> jax.Array:
    return scales


@functools.partial(_constant.defjvp, symbolic_zeros=True)
def _refuse_tangent(where: str, primals: tuple, tangents: tuple) -> tuple:
    if not isinstance(tangents[0], SymbolicZero):
        raise TypeError(
            f"{where}: a QuantizedTable has no gradient. Keep it out of the arguments "
            "that are differentiated, or put jax.lax.stop_gradient around it. To train "
            "it, start from its dequantize()."
        )
    return _constant(where, primals[0]), tangents[0]


def read(op: Callable, table: QuantizedTable, *args: object) -> jax.Array:
    """Returns the rows `op(mapped, *args)`, where `mapped` is `table` as a `Mapped`."""
    decoder = codes_lib.decoder(table.bits, table.dtype)
    rows = op(Mapped(decoder, Arrays(table.codes, (table.scales,))), *args)
    if rows.shape[-1] == table.width:
        return rows
    return rows[..., : table.width]  # packing has added a column to an odd width


@jax.jit
def _whole(table: QuantizedTable) -> jax.Array:
    return read(lambda mapped: mapped.fn(mapped.operands).values, table)
