"""`jit` for NNX.

NNX reads each variable that it passes to a jitted function, which would catch up every
table. So variables hold a `_Place` during a call, and the arrays are an extra argument.
"""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from flax import nnx

from sparse_optax._src.base import jax_internals, warning
from sparse_optax._src.base.aliases import PyTree
from sparse_optax._src.catch_up.idle import PARAMS
from sparse_optax._src.catch_up.waiting import WaitingTable
from sparse_optax._src.sparsify.sparsify import call_sparsely
from sparse_optax._src.train import owning
from sparse_optax.nnx._gradients import call_purely
from sparse_optax.nnx._variables import Cell, Lazy, Pending, peek, put, whole_cells

_CELLS = "sparse_optax_cells"


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class _Place:
    """Replaces a `Pending` during a call. `number` indexes the call's list of cells."""

    number: int
    key: str


def jit(fun: Callable | None = None, /, **options: Any) -> Any:
    """`nnx.jit`, under which a lookup in a table costs only its rows.

    Use it for the step of a `sparse_optax.nnx.Optimizer`, and for evaluation. It writes
    that optimizer's tables in place, with no need to donate them.

    Args:
        fun: A function of modules and arrays. Without it, the result is a decorator.
        **options: Passed on to `nnx.jit`, but `in_shardings` and `out_shardings` raise.

    Examples:
        >>> from flax import nnx
        >>> model = nnx.Embed(2000, 4, rngs=nnx.Rngs(0))
        >>> optimizer = so.nnx.Optimizer(model, optax.adamw(0.1), wrt=nnx.Param)
        >>> so.nnx.jit(lambda model, ids: model(ids))(model, jnp.array([7])).shape
        (1, 4)
    """
    if fun is None:
        return functools.partial(jit, **options)
    for name in options.keys() & {"in_shardings", "out_shardings"}:
        raise TypeError(
            f"sparse_optax.nnx.jit does not take {name}. Shard the modules before the "
            "call: their arrays keep their shardings."
        )

    def with_cells(*args: Any, **kwargs: Any) -> tuple:
        cells = list(map(Cell, kwargs.pop(_CELLS)))
        _put_back(_lazy_variables((args, kwargs)), cells)
        result = fun(*args, **kwargs)
        return result, _Results.of(_lazy_variables((args, kwargs, result)), cells)

    def sparse(*args: Any, **kwargs: Any) -> Any:
        run = functools.partial(call_sparsely, minds_small=False)
        return call_purely(run, with_cells, args, kwargs)

    for function in with_cells, sparse:
        functools.update_wrapper(function, fun, updated=())
        vars(function).update(__signature__=_with_cells_argument(fun))
    names = options.get("donate_argnames") or ()
    names = (names,) if isinstance(names, str) else tuple(names)
    options["donate_argnames"] = *names, _CELLS
    jitted = nnx.jit(sparse, **options)

    reads = _Reads()

    def call(method: Callable, args: tuple, kwargs: dict, has_results: bool) -> PyTree:
        variables = list(_lazy_variables((args, kwargs)))
        traced = filter(jax_internals.is_traced, map(peek, variables))
        owning.warn_if_nested("sparse_optax.nnx.jit", traced)
        settled = _settle_edited(variables)
        cells = _take_out(variables)
        reads.note(x for cell in (*cells, *settled) for x in cell.shown.values())
        try:
            result = method(*args, **kwargs, **{_CELLS: [x.table for x in cells]})
            if has_results:
                result, returned = result
                cells = returned.new_cells(cells)
                variables += _lazy_variables(result)
        finally:
            _put_back(variables, cells)
        return result

    @functools.wraps(fun, updated=())
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return call(jitted, args, kwargs, True)

    trace = lambda *args, **kwargs: call(jitted.trace, args, kwargs, False)
    vars(wrapper).update(trace=trace)
    return wrapper


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class _Results:
    """The cells that a jitted call returns, each as its `WaitingTable`.

    `origins[i]` is the index of cell i among the input cells, or None if it is new.
    """

    tables: list[WaitingTable]
    origins: tuple[int | None, ...] = jax.tree.static()

    @classmethod
    def of(cls, variables: Iterator[Lazy], given: Sequence[Cell]) -> "_Results":
        cells = _take_out(variables)
        # All cells were donated, so also return those that no step has replaced:
        # variables outside the call may still hold them.
        cells += [x for x in given if x not in cells and not x.is_spent]
        origins = (given.index(x) if x in given else None for x in cells)
        return cls([x.table for x in cells], tuple(origins))

    def new_cells(self, given: Sequence[Cell]) -> list[Cell]:
        cells = []
        for table, origin in zip(self.tables, self.origins, strict=True):
            cells.append(Cell(table) if origin is None else given[origin])
            cells[-1].table = table
        return cells


@dataclasses.dataclass
class _Reads:
    in_a_row: int = 0

    def note(self, shown: Iterable[jax.Array]) -> None:
        has_table = any(map(owning.is_large_table, shown))
        self.in_a_row = self.in_a_row + 1 if has_table else 0
        if self.in_a_row == owning.MANY_STEPS:
            warning.warn_dense(
                "A table is read outside sparse_optax.nnx.jit after every step, which "
                "costs all of it each time. Call the model, or log what you need of "
                "it, in a function that has sparse_optax.nnx.jit on it."
            )


def _settle_edited(variables: Sequence[Lazy]) -> set[Cell]:
    """Catches up the optimizer state of any table that has been assigned a new array.

    The state cannot wait without its table. Returns the cells that are no longer used.
    """
    held = [x for x in map(peek, variables) if isinstance(x, Pending)]
    edited = {x.cell for x in held if x.key != PARAMS} - whole_cells(held)
    for variable in variables if edited else ():
        if isinstance(own := peek(variable), Pending) and own.cell in edited:
            put(variable, owning.copy_of(own.cell.show(own.key)))
    return edited


def _lazy_variables(tree: PyTree) -> Iterator[Lazy]:
    return (x for _, x in nnx.iter_graph(tree) if isinstance(x, Lazy))


def _take_out(variables: Iterable[Lazy]) -> list[Cell]:
    cells: list[Cell] = []
    for variable in variables:
        if isinstance(held := peek(variable), Pending):
            if held.cell not in cells:
                cells.append(held.cell)
            put(variable, _Place(cells.index(held.cell), held.key))
    return cells


def _put_back(variables: Iterable[Lazy], cells: Sequence[Cell]) -> None:
    for variable in variables:
        if isinstance(held := peek(variable), _Place):
            put(variable, Pending(cells[held.number], held.key))


def _with_cells_argument(fun: Callable) -> inspect.Signature:
    signature = inspect.signature(fun)
    cells = inspect.Parameter(_CELLS, inspect.Parameter.KEYWORD_ONLY)
    parameters = sorted([*signature.parameters.values(), cells], key=lambda x: x.kind)
    return signature.replace(parameters=parameters)
