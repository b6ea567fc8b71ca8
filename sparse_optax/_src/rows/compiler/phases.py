"""Ordering a program into passes over a row. Each sum or maximum needs a full pass."""

from collections.abc import Container, Iterable, Sequence
from typing import NamedTuple

from sparse_optax._src.rows.programs.program import Instruction, Level, Program


class Phase(NamedTuple):
    """Work on per-row values, followed by one pass over the rows' elements.

    Each list holds indices of the program's instructions, in running order.

    Attributes:
        on_rows: The instructions that give one number for each row.
        on_elements: The instructions that give one number for each element.
        reductions: The sums and maxima that the pass computes, for later phases.
        restored: The per-element results of earlier passes that this pass reads.
    """

    on_rows: list[int]
    on_elements: list[int]
    reductions: list[int]
    restored: list[int]


def needed_by(
    code: Sequence[Instruction], results: Iterable[int], among: Container[int]
) -> list[int]:
    """Returns `results` and what they need. The search stops outside `among`."""
    needed = set(results)
    for i in reversed(range(len(code))):
        if i in needed and i in among:
            needed.update(code[i].args)
    return sorted(needed)


def of(program: Program) -> tuple[list[int], list[Phase]]:
    """Returns the instructions that all rows share, and the phases in running order."""
    code = program.instructions
    live = needed_by(code, program.outputs, range(len(code)))
    earliest: dict[int, int] = {}
    for i in live:
        after = max((earliest[arg] for arg in code[i].args), default=0)
        earliest[i] = after + (code[i].op == "reduce")
    last = max(earliest.values())

    phases = []
    undone = {i for i in live if code[i].level == Level.ELEMENT}
    for number in range(last + 1):
        reductions = [
            i for i in live if code[i].op == "reduce" and earliest[i] == number + 1
        ]
        results = (
            program.outputs if number == last else [code[i].args[0] for i in reductions]
        )
        read = [
            i
            for i in needed_by(code, results, undone)
            if code[i].level == Level.ELEMENT
        ]
        own = [i for i in live if code[i].level == Level.ROW and earliest[i] == number]
        phases.append(
            Phase(
                on_rows=[i for i in own if code[i].op != "reduce"],
                on_elements=[i for i in read if i in undone],
                reductions=reductions,
                restored=[i for i in read if i not in undone],
            )
        )
        # Later phases load an input again, which is as quick as saving a copy of it.
        undone -= {i for i in read if code[i].op != "input"}
    return [i for i in live if code[i].level == Level.TABLE], phases
