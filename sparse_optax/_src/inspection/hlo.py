"""Finding, in the text of a compiled program, what writes arrays of given shapes."""

import dataclasses
import re
from collections.abc import Collection, Iterator

Shape = tuple[int, ...]

_HEADER = re.compile(r"(?:ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?[\w.\-]+ = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"\w+\[([\d,]*)\]")
# These pass a buffer along, or change some of its rows where it lies.
_IN_PLACE = {
    *("parameter", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("while", "conditional", "call", "scatter", "dynamic-update-slice"),
}


@dataclasses.dataclass(frozen=True)
class Instruction:
    opcode: str
    shapes: tuple[Shape, ...]
    details: str

    @property
    def origin(self) -> str:
        """The JAX operation that it came from, if the compiler kept that."""
        match = re.search(r'op_name="([^"]*)"', self.details)
        return match[1] if match else ""

    @property
    def callee(self) -> str | None:
        match = re.search(r"calls=%?([\w.\-]+)", self.details)
        return match[1] if match and self.opcode == "fusion" else None


def canonical(shape: Shape) -> Shape:
    """A shape as the compiler may have transposed it or added unit axes."""
    return tuple(sorted(size for size in shape if size != 1))


def parse(text: str) -> dict[str, list[Instruction]]:
    """The instructions of each computation."""
    computations: dict[str, list[Instruction]] = {}
    body: list[Instruction] = []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            body = computations.setdefault(header[1], [])
        elif match := _INSTRUCTION.match(line):
            sizes = (filter(None, dims.split(",")) for dims in _ARRAY.findall(match[1]))
            shapes = tuple(tuple(map(int, dims)) for dims in sizes)
            body.append(Instruction(match[2], shapes, match[3]))
    return computations


def whole_writes(
    text: str, shapes: Collection[Shape]
) -> Iterator[tuple[Instruction, Shape]]:
    """The instructions that fill an array with one of the `canonical` shapes."""
    computations = parse(text)
    fused = {i.callee for body in computations.values() for i in body}

    def culprit(instruction: Instruction) -> Instruction | None:
        if not any(canonical(shape) in shapes for shape in instruction.shapes):
            return None
        if instruction.callee:
            body = computations[instruction.callee]
            return next(filter(None, map(culprit, reversed(body))), None)
        is_aliased = "output_to_operand_aliasing" in instruction.details
        return None if instruction.opcode in _IN_PLACE or is_aliased else instruction

    for name, body in computations.items():
        for instruction in () if name in fused else body:
            if found := culprit(instruction):
                yield found, next(s for s in found.shapes if canonical(s) in shapes)
