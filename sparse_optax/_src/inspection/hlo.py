"""Finding the instructions of a compiled program that write arrays of given shapes."""

import dataclasses
import re
from collections.abc import Collection, Iterator

Shape = tuple[int, ...]

_HEADER = re.compile(r"(?:ENTRY )?%?([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?([\w.\-]+) = (.*?) ([a-z][\w\-]*)\((.*)")
_ARRAY = re.compile(r"\w+\[([\d,]*)\]")
# These opcodes pass a buffer along, or change some of its rows in place.
_IN_PLACE = {
    *("parameter", "tuple", "get-tuple-element", "bitcast", "opt-barrier"),
    *("while", "conditional", "call", "scatter", "dynamic-update-slice"),
    *("copy-done", "slice-done"),  # the matching `-start` does the work
}
# A TPU uses these opcodes to move small arrays to on-chip memory and back.
_MOVES = ("copy", "copy-start", "slice-start")
_ON_CHIP = re.compile(r"\d\]\{[^}]*S\([13]\)")
_JOINS_SLICES = 'custom_call_target="ConcatBitcast"'


@dataclasses.dataclass(frozen=True)
class HloOp:
    name: str
    opcode: str
    shapes: tuple[Shape, ...]
    details: str
    is_on_chip: bool

    @property
    def is_in_place(self) -> bool:
        return (
            self.opcode in _IN_PLACE
            or (self.opcode in _MOVES and self.is_on_chip)
            or "output_to_operand_aliasing" in self.details
            or _JOINS_SLICES in self.details
        )

    @property
    def is_collective(self) -> bool:
        return self.opcode.startswith(("all-", "collective-", "reduce-scatter"))

    @property
    def origin(self) -> str:
        match = re.search(r'op_name="([^"]*)"', self.details)
        return match[1] if match else ""

    @property
    def operands(self) -> list[str]:
        return re.findall(r"%([\w.\-]+)", self.details.split(")")[0])

    @property
    def callee(self) -> str | None:
        match = re.search(r"calls=%?([\w.\-]+)", self.details)
        return match[1] if match and self.opcode == "fusion" else None


def canonical(shape: Shape) -> Shape:
    """Sorts the sizes and drops each 1, since XLA may reorder axes or drop them."""
    return tuple(sorted(size for size in shape if size != 1))


def entry(text: str) -> list[HloOp]:
    """Returns the instructions of the main computation, outside loops and fusions."""
    return parse(text)[re.findall(r"^ENTRY %?([\w.\-]+)", text, re.M)[0]]


def parse(text: str) -> dict[str, list[HloOp]]:
    computations: dict[str, list[HloOp]] = {}
    body: list[HloOp] = []
    for line in text.splitlines():
        if header := _HEADER.match(line):
            body = computations.setdefault(header[1], [])
        elif match := _INSTRUCTION.match(line):
            name, types, opcode, details = match.groups()
            sizes = (filter(None, dims.split(",")) for dims in _ARRAY.findall(types))
            shapes = tuple(tuple(map(int, dims)) for dims in sizes)
            is_on_chip = bool(_ON_CHIP.search(types))
            body.append(HloOp(name, opcode, shapes, details, is_on_chip))
    return computations


def whole_writes(text: str, shapes: Collection[Shape]) -> Iterator[tuple[HloOp, Shape]]:
    """Yields each instruction that writes a whole array of one of the `shapes`."""
    computations = parse(text)
    fused = {i.callee for body in computations.values() for i in body}

    def culprit(instruction: HloOp) -> HloOp | None:
        if not any(canonical(shape) in shapes for shape in instruction.shapes):
            return None
        if instruction.callee:
            body = computations[instruction.callee]
            found = filter(culprit, reversed(body))
            built = (culprit(x) for x in found if not _is_only_gathered(x, body))
            return next(built, None)
        return None if instruction.is_in_place else instruction

    for name, body in computations.items():
        for instruction in () if name in fused else body:
            if found := culprit(instruction):
                yield found, next(s for s in found.shapes if canonical(s) in shapes)


def _is_only_gathered(instruction: HloOp, fusion: list[HloOp]) -> bool:
    """Returns whether only gathers read `instruction`, so it is never built whole."""
    readers = [x for x in fusion if instruction.name in x.operands]
    return bool(readers) and all(x.opcode == "gather" for x in readers)
