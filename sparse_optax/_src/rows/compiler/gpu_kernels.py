"""The kernels for GPUs. They use no atomics, and every sum has a fixed order.

A step takes sorted ids, cut into pieces (see `arrays.Grouping`). The team of threads at
the start of a run of equal ids sums their gradients and steps the row. To share out a
long run, the kernel `sum_pieces` first sums each of its later pieces with another team.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from sparse_optax._src.rows.compiler import instructions, ir
from sparse_optax._src.rows.compiler.gpu_row import Row
from sparse_optax._src.rows.compiler.ir import WORD, Type, Value
from sparse_optax._src.rows.compiler.team import Chunk, Kernel, Team
from sparse_optax._src.rows.programs.program import Level
from sparse_optax._src.rows.programs.routine import Routine, Write

_FLOAT, _INT = np.dtype(np.float32), np.dtype(np.int32)


class GradientLayout(NamedTuple):
    """How a gradient is stored. See `Pooled`.

    Attributes:
        ids_per_bag: How many consecutive ids share a row, or 0 to read `Pooled.bags`.
    """

    dtype: np.dtype
    ids_per_bag: int
    is_weighted: bool


class _Gradient(NamedTuple):
    """A gradient's arrays and sizes. Only its first `num_given` ids have values."""

    values: Value
    bags: Value
    weights: Value
    start: Value
    num_given: Value
    num_values: Value

    @classmethod
    def number(cls, team: Team, number: int) -> "_Gradient":
        names = [f"{name}{number}" for name in cls._fields]
        return cls(*map(team.array, names[:3]), *map(team.size, names[3:]))

    def of(
        self, team: Team, layout: GradientLayout, entry: Value, chunk: Chunk
    ) -> Value:
        """Returns `chunk` of the gradient row of the `entry`th id, in float32."""
        f = team.f
        given = f.first_if("ult", entry, f.binary("sub", self.num_given, 1))
        if layout.ids_per_bag:
            row = f.binary("udiv", given, layout.ids_per_bag)
        else:
            last = f.binary("sub", self.num_values, 1)
            row = f.first_if("ult", team.word(self.bags, given), last)
        x = team.load(self.values, layout.dtype, row, chunk)
        if layout.is_weighted:
            weight = team.load(self.weights, _FLOAT, given)
            x = f.binary("fmul", x, f.splat(weight, team.lanes))
        return f.select(f.binary("icmp eq", given, entry), x, team.zeros())


class _Run:
    """Writes code for the run of equal ids around index `place` of the sorted ids."""

    def __init__(self, team: Team, place: Value, piece_length: int) -> None:
        self._team, self._place, self._piece_length = team, place, piece_length
        self._keys, self._num_keys = team.array("keys"), team.size("num_keys")
        self._key = team.word(self._keys, place)

    def has(self, place: Value) -> Value:
        """Whether position `place` is in this run. It may be out of bounds."""
        team, f = self._team, self._team.f
        is_inside = f.binary("icmp ult", place, self._num_keys)
        key = team.word(self._keys, f.select(is_inside, place, self._place))
        return f.binary("and", is_inside, f.binary("icmp eq", key, self._key))

    def starts_earlier(self) -> Value:
        return self.has(self._team.f.binary("sub", self._place, 1))

    def entry_at(self, place: Value, gradient: _Gradient) -> Value:
        joined = self._team.word(self._team.array("order"), place)
        return self._team.f.binary("sub", joined, gradient.start)

    def sum_in_piece(
        self, gradient: _Gradient, layout: GradientLayout, chunk: Chunk
    ) -> Value:
        team, f = self._team, self._team.f
        last = f.binary("or", self._place, self._piece_length - 1)
        holds = lambda i: f.binary("and", f.binary("icmp ule", i, last), self.has(i))
        term = lambda i: gradient.of(team, layout, self.entry_at(i, gradient), chunk)
        second = f.binary("add", self._place, 1)
        return team.added_while(term(self._place), second, holds, term)

    def with_later_pieces(self, total: Value, chunk: Chunk) -> Value:
        team, f, length = self._team, self._team.f, self._piece_length
        following = f.binary("add", f.binary("udiv", self._place, length), 1)
        holds = lambda piece: self.has(f.binary("mul", piece, length))
        term = lambda piece: team.load(team.array("pieces"), _FLOAT, piece, chunk)
        return team.added_while(total, following, holds, term)


def sum_pieces(
    width: int,
    layout: GradientLayout,
    num_tables: int,
    piece_length: int,
    arrays: Sequence[str],
) -> Kernel:
    team = Team(width)
    f = team.f
    place = f.binary("mul", team.number, piece_length)
    with f.when(f.binary("icmp ult", place, team.size("num_keys"))):
        run, gradient = _Run(team, place, piece_length), _Gradient.number(team, 0)
        for number in range(1, num_tables):
            later = _Gradient.number(team, number)
            is_later = f.binary("icmp uge", place, later.start)
            pairs = zip(later, gradient, strict=True)
            gradient = _Gradient(*(f.select(is_later, *pair) for pair in pairs))
        with f.when(run.starts_earlier()), team.chunks() as chunk:
            total = run.sum_in_piece(gradient, layout, chunk)
            team.store(total, team.array("pieces"), _FLOAT, team.number, chunk)
    return team.kernel("sum_pieces", arrays)


def step(
    routine: Routine, layout: GradientLayout, piece_length: int, arrays: Sequence[str]
) -> Kernel:
    """Returns the kernel that runs `routine` once on each listed row.

    Each id gets a team of threads. A `piece_length` of 0 means that the ids are unique
    and need no sort. A repeated id's output is written at its first position.
    """
    team = Team(routine.width)
    f = team.f
    with f.when(f.binary("icmp ult", team.number, team.size("num_ids"))):
        gradient, entry, run = _Gradient.number(team, 0), team.number, None
        if piece_length:
            place = f.binary("add", gradient.start, team.number)
            run = _Run(team, place, piece_length)
            entry = run.entry_at(place, gradient)
        id = team.word(team.array("ids"), entry)
        if run:
            id = f.select(run.starts_earlier(), ir.constant(WORD, -1), id)

        def summed(chunk: Chunk) -> Value:
            if not run:
                return gradient.of(team, layout, entry, chunk)
            return run.with_later_pieces(
                run.sum_in_piece(gradient, layout, chunk), chunk
            )

        def place_of(write: Write) -> tuple[Value, Value]:
            if write.array is None:
                return team.array("updates"), entry
            return team.array(f"new{write.array}"), id

        is_listed = f.binary("icmp ult", id, team.size("num_rows"))
        with f.when(is_listed):
            Row(team, routine, id, summed).store(place_of)
        if (first := routine.writes[0]).array is None:
            id = f.select(is_listed, id, ir.constant(WORD, -1))
            team.store(id, team.array("updated_ids"), _INT, entry)
            with f.when(f.binary("xor", is_listed, 1)):
                _store_zeros(team, first, entry)
    return team.kernel("step", arrays)


def _store_zeros(team: Team, write: Write, entry: Value) -> None:
    updates, held = team.array("updates"), instructions.held_as(write.dtype)
    if write.level != Level.ELEMENT:
        return team.store(ir.constant(Type.of(held), 0), updates, write.dtype, entry)
    with team.chunks() as chunk:
        zeros = ir.constant(Type.of(held, team.lanes), 0)
        team.store(zeros, updates, write.dtype, entry, chunk)


def sum_bags(routine: Routine, is_weighted: bool, arrays: Sequence[str]) -> Kernel:
    """Returns the kernel that sums `routine`'s output, with a team for each bag."""
    team = Team(routine.width)
    f, bag = team.f, team.number
    num_bags, num_ids = team.size("num_bags"), team.size("num_ids")

    def start_of(bag: Value) -> Value:
        exists = f.binary("icmp ult", bag, num_bags)
        start = team.word(team.array("offsets"), f.select(exists, bag, team.number))
        return f.first_if("ult", f.select(exists, start, num_ids), num_ids)

    def term(entry: Value, chunk: Chunk) -> Value:
        id = team.word(team.array("ids"), entry)
        is_listed = f.binary("icmp ult", id, team.size("num_rows"))
        row = Row(team, routine, f.select(is_listed, id, ir.constant(WORD, 0)))
        x = row.chunk_of(0, chunk)
        if is_weighted:
            weight = team.load(team.array("weights"), _FLOAT, entry)
            x = f.binary("fmul", x, f.splat(weight, team.lanes))
        return f.select(is_listed, x, team.zeros())

    with f.when(f.binary("icmp ult", bag, num_bags)):
        start, end = start_of(bag), start_of(f.binary("add", bag, 1))
        holds = lambda entry: f.binary("icmp ult", entry, end)
        with team.chunks() as chunk:
            total = team.added_while(
                team.zeros(), start, holds, lambda i: term(i, chunk)
            )
            team.store(total, team.array("sums"), _FLOAT, bag, chunk)
    return team.kernel("sum_bags", arrays)
