"""Writing the IR with which a team of GPU threads runs a routine on one row."""

from collections.abc import Callable

import numpy as np

from sparse_optax._src.rows.compiler import expansion, instructions, ir, memory, phases
from sparse_optax._src.rows.compiler.ir import Type, Value
from sparse_optax._src.rows.compiler.team import Chunk, Team
from sparse_optax._src.rows.programs.program import Level
from sparse_optax._src.rows.programs.routine import (
    COLUMN,
    FIRST_STORED,
    GRADIENT,
    ID,
    Routine,
    Write,
)


class Row:
    """Writes the IR that runs `routine` on the stored row `id`.

    The IR reads the kernel's arrays "scalars", "stored0", "vector0" and so on. Every
    thread of the team computes its own copy of the per-row values. A row too wide to
    stay in registers is loaded and computed again in each phase.

    Args:
        gradient: Writes the code for a chunk of the row's gradient.
    """

    def __init__(
        self,
        team: Team,
        routine: Routine,
        id: Value,
        gradient: Callable[[Chunk], Value] | None = None,
    ) -> None:
        self._team, self._routine, self._id, self._gradient = (
            team,
            routine,
            id,
            gradient,
        )
        self._program = expansion.expanded(routine.program)
        self._code = self._program.instructions
        # Each instruction's result: a scalar, or the current chunk of a row's elements.
        self._values: dict[int, Value] = {}

        shared, in_order = phases.of(self._program)
        self._compute(shared)
        for phase in in_order:
            self._compute(phase.on_rows)
            if phase.reductions:
                self._reduce(phase.reductions)

    def chunk_of(self, output: int, chunk: Chunk) -> Value:
        (result,) = self._chunks_of([self._program.outputs[output]], chunk)
        return result

    def store(self, place_of: Callable[[Write], tuple[Value, Value]]) -> None:
        team, pairs = (
            self._team,
            zip(self._program.outputs, self._routine.writes, strict=True),
        )
        wide: list[tuple[int, Write]] = []
        short: list[tuple[int, Write]] = []
        for i, write in pairs:
            (wide if write.level == Level.ELEMENT else short).append((i, write))

        def store(x: Value, write: Write, chunk: Chunk | None = None) -> None:
            array, row = place_of(write)
            team.store(x, array, write.dtype, row, chunk)

        if wide:
            with team.chunks() as chunk:
                results = self._chunks_of([i for i, _ in wide], chunk)
                for x, (_, write) in zip(results, wide, strict=True):
                    store(x, write, chunk)
        if short:
            team.wait_for_all()  # all threads must load the old values before the store
        for i, write in short:
            store(self._values[i], write)

    def _reduce(self, positions: list[int]) -> None:
        team, hows = self._team, [self._code[i].param for i in positions]
        partials = [instructions.neutral(how, team.lanes) for how in hows]
        with team.chunks(partials) as chunk:
            terms = self._chunks_of([self._code[i].args[0] for i in positions], chunk)
            for k, x in enumerate(terms):
                partials[k] = team.combined_if(chunk.is_own, hows[k], partials[k], x)
        self._values.update(
            zip(positions, map(team.reduced, hows, partials), strict=True)
        )

    def _chunks_of(self, results: list[int], chunk: Chunk) -> list[Value]:
        elements = {i for i, x in enumerate(self._code) if x.level == Level.ELEMENT}
        if not self._team.has_one_turn:  # the cache may hold another chunk's elements
            self._values = {i: x for i, x in self._values.items() if i not in elements}
        missing = elements - set(self._values)
        needed = phases.needed_by(self._code, results, missing)
        self._compute([i for i in needed if i in missing], chunk)
        return [self._operand(i, self._team.lanes) for i in results]

    def _compute(self, positions: list[int], chunk: Chunk | None = None) -> None:
        # Start the plain loads before the gradient's summing loops, so they overlap.
        inputs = [i for i in positions if self._code[i].op == "input"]
        for i in sorted(inputs, key=lambda i: self._code[i].param[0] == GRADIENT):
            number, dtype = self._code[i].param
            self._values[i] = self._input(number, dtype, chunk)
        for i in positions:
            if i not in self._values:
                self._values[i] = self._computed(i, chunk and self._team.lanes)

    def _operand(self, i: int, lanes: int | None) -> Value:
        x = self._values[i]
        return self._team.f.splat(x, lanes) if lanes and not x.type.lanes else x

    def _input(self, number: int, dtype: np.dtype, chunk: Chunk | None) -> Value:
        team, f = self._team, self._team.f
        if number >= FIRST_STORED:
            array = team.array(f"stored{number - FIRST_STORED}")
            return team.load(array, dtype, self._id, chunk)
        if number == ID:
            return self._id
        # Without a chunk, the row has only one element.
        own = chunk or Chunk(ir.constant(ir.WORD, 0), None)
        if number == COLUMN:
            first = f.splat(own.column, team.lanes)
            x = f.binary("add", first, ir.vector(first.type, range(team.lanes)))
        else:
            assert number == GRADIENT and self._gradient, number
            x = self._gradient(own)
        return x if chunk else f.lane(x, 0)

    def _computed(self, i: int, lanes: int | None) -> Value:
        team, f, x = self._team, self._team.f, self._code[i]
        number = lambda: self._routine.program.shared_by(x.op).index(x.param)
        if x.op == "constant":
            return ir.constant(Type.of(x.dtype), np.frombuffer(x.param, x.dtype)[0])
        if x.op == "shared":
            return memory.scalar(f, team.array("scalars"), number(), x.dtype)
        if x.op == "take":
            name = f"vector{number()}"
            vector = team.array(name), f.binary("sub", team.size(name), 1)
            taken = memory.taken(
                f, vector, self._operand(x.args[0], lanes or 1), x.dtype
            )
            return taken if lanes else f.lane(taken, 0)
        args = [self._operand(j, lanes) for j in x.args]
        return instructions.apply(f, x, args, self._code[x.args[0]].dtype)
