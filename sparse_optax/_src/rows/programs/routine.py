"""All the work on one listed row as one program: loads, a function, and rounding."""

import dataclasses
import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from sparse_optax._src.base import dtypes
from sparse_optax._src.rows import packing, rounding
from sparse_optax._src.rows.arrays import Arrays, RowFn, per_entry, weighted
from sparse_optax._src.rows.programs import splitting
from sparse_optax._src.rows.programs.program import Level, NotLocalError, Program

# The positions of a routine's inputs. `ID` is an element's row, `COLUMN` its column.
GRADIENT, WEIGHT, ID, COLUMN, FIRST_STORED = range(5)


class Write(NamedTuple):
    """Where a routine stores one result, which is already rounded to fit `dtype`.

    Attributes:
        array: An index into `Arrays.stored`, or None for the array of output rows.
    """

    array: int | None
    dtype: np.dtype
    level: Level


@dataclasses.dataclass(frozen=True)
class Routine:
    """A program with the layout of its rows. Tables of any length can share it.

    Attributes:
        program: The work on one row, with an output for each of `writes`.
        width: The number of elements in a row.
        accumulates: Whether the output is added to its row, instead of replacing it.
    """

    program: Program
    width: int
    writes: tuple[Write, ...]
    accumulates: bool = False


class Traced(NamedTuple):
    routine: Routine
    shared: list[jax.Array]
    row_shape: tuple[int, ...]


def trace(
    fn: RowFn,
    given: Arrays,
    row_axes: int,
    written: range = range(0),
    output: np.dtype | None = None,
    accumulates: bool = False,
) -> Traced:
    """Traces `fn` on the rows of `given`.

    Args:
        fn: The function of the rows.
        given: The operands. `given.weights` multiply the gradient `given.values`, or
            the output if there is no gradient.
        row_axes: How many leading axes of the stored arrays number their rows.
        written: The indices in `given.stored` of the arrays to write.
        output: The dtype in which to output the `values` that `fn` returns, if any.
        accumulates: See `Routine`.

    Raises:
        NotLocalError: If `fn` cannot be written as a program.
    """
    length = splitting.unused_length(given)
    rows_like = lambda x, n: jax.ShapeDtypeStruct((length, *x.shape[n:]), x.dtype)
    stored = [rows_like(x, row_axes) for x in given.stored]
    if isinstance(fn, packing.OnPacked):
        fn, stored[0] = fn.fn, packing.unpacked_type(stored[0])
    values = stored[0] if given.values is None else rows_like(given.values, 1)
    width = math.prod(values.shape[1:])
    if not width or any(math.prod(x.shape[1:]) not in (1, width) for x in stored):
        raise NotLocalError("rows that are empty, or of different widths")
    inputs = [
        values,
        jax.ShapeDtypeStruct((length,), jnp.float32),
        jax.ShapeDtypeStruct((length,), jnp.int32),
        jax.ShapeDtypeStruct(values.shape, jnp.uint32),
        *stored,
    ]

    def on_rows(*inputs: jax.Array) -> list[jax.Array]:
        tree = jax.tree.structure((given.table, given.slots))
        table, slots = tree.unflatten(inputs[FIRST_STORED:])
        rows = Arrays(
            table,
            slots,
            ids=inputs[ID],
            values=None if given.values is None else inputs[GRADIENT],
            weights=None if given.weights is None else inputs[WEIGHT],
            keys=given.keys,
            scalars=given.scalars,
            columns=inputs[COLUMN],
        )
        return _rounded_results(fn, written, output, rows)

    split = splitting.of_rule(on_rows, inputs, {length})
    if split.totals:
        raise NotLocalError("a sum over all rows")
    outputs = list(map(splitting.as_node, split.outputs, split.out_avals))
    split.run()
    program, shared = Program.of(outputs)
    level_of = lambda rows: splitting.input_node(0, rows).level
    first = split.out_avals[0]
    writes = [] if output is None else [Write(None, output, level_of(first))]
    writes += [Write(i, stored[i].dtype, level_of(stored[i])) for i in written]
    routine = Routine(program, width, tuple(writes), accumulates)
    return Traced(routine, [x.value for x in shared], first.shape[1:])


@functools.partial(jax.jit, static_argnums=(0, 1, 2), inline=True)
def _rounded_results(
    fn: RowFn, written: range, output: np.dtype | None, rows: Arrays
) -> list[jax.Array]:
    """Returns `fn`'s values if `output` is set, then the new rows for `written`."""
    weights = rows.weights
    if rows.values is not None:
        rows = rows._replace(values=weighted(dtypes.widen(rows.values), weights))
        weights = None
    new = fn(rows)

    def rounded(index: int) -> jax.Array:
        # `rows.keys` always starts with the table's key, even if there is no table.
        position = index + (rows.table is None)
        result, dtype = (new.table, *new.slots)[position], rows.stored[index].dtype
        if rows.keys is None or not dtypes.is_16_bit(dtype):
            return result.astype(dtype)
        own = rows.columns if result.size == rows.columns.size else np.uint32(0)
        bits = rounding.noise(rows.keys[position], per_entry(rows.ids, result), own)
        return rounding.round_with_bits(dtype, result, rows.keys[position], bits)

    results = list(map(rounded, written))
    if output is None:
        return results
    return [weighted(new.values.astype(output), weights), *results]
