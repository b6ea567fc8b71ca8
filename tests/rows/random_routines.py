"""Seeded random programs, with operands that are full of special values."""

import jax.numpy as jnp
import numpy as np

from guarded_runs import Operands
from sparse_optax._src.rows.compiler import instructions
from sparse_optax._src.rows.programs import routine
from sparse_optax._src.rows.programs.program import Expr, Level, Program
from sparse_optax._src.rows.programs.routine import Routine, Write

FLOAT, INT, UINT, BOOL = map(np.dtype, ("float32", "int32", "uint32", "bool"))
BFLOAT16, FLOAT16 = np.dtype(jnp.bfloat16), np.dtype("float16")
INT8, UINT8 = np.dtype("int8"), np.dtype("uint8")
WIDTHS = 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 24, 31, 48, 100, 1024, 1025, 4093, 4096

APPROXIMATE = (
    "cbrt",
    "exp",
    "exp2",
    "expm1",
    "log",
    "log1p",
    "logistic",
    "rsqrt",
    "tanh",
)
_COMPARISONS = "eq", "ge", "gt", "le", "lt", "ne"
_ARITHMETIC = "add", "div", "max", "min", "mul", "sub", *_COMPARISONS
_ON_BITS = (
    "and",
    "or",
    "xor",
    "shift_left",
    "shift_right_arithmetic",
    "shift_right_logical",
)
_UNARY = {
    FLOAT: (
        *APPROXIMATE,
        "abs",
        "ceil",
        "floor",
        "is_finite",
        "neg",
        "round",
        "sign",
        "sqrt",
    ),
    INT: ("abs", "neg", "not", "sign", "square"),
    UINT: ("not", "sign"),
    BOOL: ("not",),
}
_BINARY = {
    FLOAT: (*_ARITHMETIC, "add", "mul", "pow", "pow"),
    INT: (*_ARITHMETIC, *_ON_BITS, "rem"),
    UINT: (*_ARITHMETIC, *_ON_BITS, "rem"),
    BOOL: ("and", "or", "xor", "eq", "ne", "max"),
}
for _table in _UNARY, _BINARY:
    _table |= {INT8: _table[INT], UINT8: _table[UINT]}
_SPECIAL_FLOATS = [0, -0.0, 1, -1, 0.5, -0.5, 2, 3, -3, 2.5, 1e-20, 65520, 3e38, 2**31]
_SPECIAL_FLOATS += [-(2**31), 2**32, np.inf, -np.inf, np.nan]
_SPECIAL_INTEGERS = [0, 1, -1, 2, 7, 31, 32, 33, 2**24 + 1, 2**31 - 1, -(2**31)]
_SPECIAL_INTEGERS += [8, 127, -128]


def numbers(rng, dtype, shape, special=0.3):
    if dtype == BOOL:
        return rng.random(shape) < 0.5
    if dtype.kind in "iu":
        usual, edges = rng.integers(-50, 50, shape), _SPECIAL_INTEGERS
    else:
        usual, edges = rng.normal(size=shape) * 3, _SPECIAL_FLOATS
    chosen = np.where(rng.random(shape) < special, rng.choice(edges, shape), usual)
    with np.errstate(over="ignore"):
        return chosen.astype(dtype)


class RandomRoutine:
    """A graph of operations, and operands for it. Each value can be stored.

    Attributes:
        known: The value of each leaf, for the listed rows.
        nodes: The other nodes, in running order.
    """

    def __init__(self, seed, halves=(BFLOAT16, FLOAT16), size=30, has_weights=True):
        self._rng = rng = np.random.default_rng(seed)
        self.width, self._halves = WIDTHS[seed % len(WIDTHS)], halves
        self._wide = Level.ELEMENT if self.width > 1 else Level.ROW
        count = rng.choice([1, 7, 8, 9] if self.width > 100 else [1, 8, 13, 43])
        # The first and last rows lie beside the guard pages.
        self._num_rows = count + (count > 1) * 2
        rows = np.delete(np.arange(self._num_rows), slice(1, 3) if count > 1 else [])
        lists = [rng.permutation(x).astype(UINT) for x in (rows, count, count)]
        self.known, self.nodes, self._stored, self.shared = {}, [], [], []

        of_gradient, is_summed = self._pick([FLOAT, *halves]), rng.random() < 0.3
        gradient = self._floats(of_gradient, (count, self.width))
        weights = numbers(rng, FLOAT, count)
        self._input(routine.GRADIENT, gradient[lists[1]])
        if has_weights:
            self._input(routine.WEIGHT, weights[:, None])
        self._input(routine.ID, lists[0].astype(INT)[:, None])
        self._input(routine.COLUMN, np.indices(gradient.shape, UINT)[1])
        for dtype in FLOAT, FLOAT, INT, UINT, INT8, UINT8, *halves:
            array = self._floats(dtype, (self._num_rows, self._pick([1, self.width])))
            self._input(routine.FIRST_STORED + len(self._stored), array[lists[0]])
            self._stored.append(array)
        gradient = gradient.astype(FLOAT) if is_summed else gradient
        self._operands = *lists, weights, gradient, is_summed
        for _ in range(size):
            self._grow()

    def _floats(self, dtype, shape):
        # Fewer special values in wide rows, or every sum would be NaN.
        return numbers(self._rng, dtype, shape, min(0.3, 2 / shape[1]))

    def _pick(self, choices):
        return choices[self._rng.integers(len(choices))]

    def _input(self, number, value):
        level = Level.ROW if value.shape[1] == 1 else Level.ELEMENT
        self.known[Expr("input", value.dtype, level, param=number)] = value

    def _share(self, value):
        self.shared.append(value)
        return len(self.shared) - 1

    def _operand(self, dtype, may_be_shared=True):
        """An earlier node of this dtype, mostly a recent one, or a shared number."""
        if may_be_shared and self._rng.random() < 0.3:
            value = numbers(self._rng, dtype, (), 0.5)
            node = Expr.constant(value, dtype)
            if self._rng.random() < 0.5:
                node = Expr("shared", dtype, Level.TABLE, param=self._share(value))
            self.known[node] = value
            return node
        earlier = [x for x in (*self.known, *self.nodes) if x.level > Level.TABLE]
        node = self._pick(self._pick([earlier, earlier[-5:]]))
        return node if node.dtype == dtype else self._add("convert", dtype, node)

    def _add(self, op, dtype, *args, level=None, param=None):
        level = level or max(x.level for x in args)
        self.nodes.append(Expr(op, dtype, level, args, param))
        return self.nodes[-1]

    def _grow(self):
        dtype = self._pick([*[FLOAT] * 4, INT, UINT, INT8, UINT8, BOOL])
        first, other = self._operand(dtype, False), lambda: self._operand(dtype)
        kind = self._rng.integers(20)
        if kind < 13:
            op = self._pick((_BINARY if kind > 4 else _UNARY)[dtype])
            args = [first, other()][:: self._pick([1, -1])] if kind > 4 else [first]
            self._add(op, BOOL if op in (*_COMPARISONS, "is_finite") else dtype, *args)
        elif kind < 15:
            self._add("select_n", dtype, self._operand(BOOL), first, other())
        elif dtype == BOOL:
            half = self._pick(self._halves)
            args = self._operand(half, False), self._operand(half)
            self._add(self._pick(["add", "mul", "max"]), half, *args)
        elif kind == 15:
            self._add("clamp", dtype, other(), first, other())
        elif kind == 16:
            integers = [INT8, UINT8] if dtype.itemsize == 1 else [INT, UINT]
            self._add("bitcast", self._pick(integers), first)
        elif dtype == INT:
            vector = numbers(self._rng, self._pick([FLOAT, UINT]), self._pick([1, 40]))
            self._add("take", vector.dtype, first, param=self._share(vector))
        elif kind == 17 or self.width == 1 or dtype != FLOAT:
            exponent = self._pick([0, 2, 3, 5, -2 if dtype == FLOAT else 1])
            self._add("integer_pow", dtype, first, param=exponent)
        else:
            spread = self._add("spread", dtype, first, level=Level.ELEMENT)
            how = self._pick(["sum", "max"])
            self._add("reduce", dtype, spread, level=Level.ROW, param=how)

    def storing(self, nodes):
        """Returns a routine and its operands. The first node is its output."""
        as_word = lambda x: Expr("convert", UINT, x.level, (x,))
        nodes = [as_word(x) if x.dtype == BOOL else x for x in nodes]
        program, shared = Program.of(nodes)
        places = [None, *range(len(self._stored), len(self._stored) + len(nodes) - 1)]
        writes = [
            Write(i, x.dtype, x.level) for i, x in zip(places, nodes, strict=True)
        ]
        width = lambda x: self.width if x.level == Level.ELEMENT else 1
        output = np.ones((len(self._operands[0]), width(nodes[0])), nodes[0].dtype)
        blanks = [np.ones((self._num_rows, width(x)), x.dtype) for x in nodes[1:]]
        used = lambda op: [self.shared[shared[i]] for i in program.shared_by(op)]
        widened = lambda x: x.astype(instructions.held_as(x.dtype))
        word = lambda x: x.astype(UINT) if x.dtype == BOOL else widened(x).view(UINT)
        scalars = np.array(list(map(word, used("shared"))), UINT)
        arrays = output, self._stored + blanks, used("take"), scalars
        return Routine(program, self.width, tuple(writes)), Operands(
            *self._operands, *arrays
        )

    def values_in(self, results, nodes):
        """Reads `nodes` from the results of `storing(nodes)`, and checks the rest."""
        (rows, _, targets, *_), (output, *stored) = self._operands, results
        for before, after in zip(self._stored, stored, strict=False):
            assert before.tobytes() == after.tobytes()
        written = stored[len(self._stored) :]
        assert all((np.delete(x, rows, 0) == 1).all() for x in written)
        found = output[targets], *(x[rows] for x in written)
        return {x: own.astype(x.dtype) for x, own in zip(nodes, found, strict=True)}
