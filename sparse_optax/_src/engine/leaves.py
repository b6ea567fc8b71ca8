"""The flat list of (gradient, parameter) pairs that our stages work on."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeAlias

import jax
import jax.numpy as jnp
import optax

from sparse_optax._src.base import checks, dtypes, trees, warning
from sparse_optax._src.base.aliases import PyTree, TreeDef
from sparse_optax._src.sparse import sparse_grad
from sparse_optax._src.sparse.entries import Context, Entries
from sparse_optax._src.sparse.sparse_grad import is_sparse

Gradient: TypeAlias = Entries | jax.Array


@dataclasses.dataclass(frozen=True)
class Leaf:
    path: str
    grad: Any  # a `Gradient`
    param: Any

    @property
    def where(self) -> str:
        return describe(self.path)

    @property
    def is_sparse(self) -> bool:
        return isinstance(self.grad, Entries)

    def with_grad(self, grad: Gradient) -> Self:
        return dataclasses.replace(self, grad=grad)

    def over(self, row_axes: int) -> Self:
        """Renumbers a sparse gradient's rows over the first `row_axes` axes."""
        if not self.is_sparse:
            return self
        shape, own = self.grad.shape, self.grad.row_axes
        if (row_axes := min(row_axes, len(shape))) < own:
            warning.warn_dense(
                f"{self.where} is a stack of shape {shape} that is looked up "
                f"over {own} axes, but row_axes is {row_axes}. So each of its "
                f"{shape[:row_axes]} tables counts as one row, and each step "
                f"costs them whole. Pass row_axes={own} for this leaf."
            )
        return self.with_grad(self.grad.over(row_axes))


@dataclasses.dataclass(frozen=True)
class Leaves:
    """All leaves of a gradient. A chain flattens it once, for all its stages.

    Attributes:
        tree: The structure of the gradient, in which a `SparseGrad` is a leaf.
        params: The parameters as they were given, or None.
        misfit: Set if a stage returned updates that do not match `params`. Only a
            chain's last stage may do that, so any next stage raises this error.
    """

    items: Sequence[Leaf]
    tree: TreeDef
    params: optax.Params | None
    misfit: Exception | None = None

    def __iter__(self) -> Iterator[Leaf]:
        return iter(self.items)

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, position: int) -> Leaf:
        return self.items[position]

    @property
    def grads(self) -> list[Gradient]:
        return [leaf.grad for leaf in self]

    @property
    def sparse(self) -> dict[int, Entries]:
        return {i: leaf.grad for i, leaf in enumerate(self) if leaf.is_sparse}

    @property
    def contexts(self) -> dict[str, Context]:
        """Each sparse leaf's `Context` (what its pipeline does with it), by path."""
        return {leaf.path: leaf.grad.notes.context for leaf in self if leaf.is_sparse}

    def with_contexts(self, contexts: Mapping[str, Context]) -> Self:
        noted = lambda x: x.grad.with_notes(context=contexts.get(x.path, Context.NONE))
        return self.with_grads(noted(x) if x.is_sparse else x.grad for x in self)

    def with_grads(self, grads: Iterable[Gradient]) -> Self:
        items = [leaf.with_grad(x) for leaf, x in zip(self, grads, strict=True)]
        return dataclasses.replace(self, items=items)

    def replaced_by(self, updates: optax.Updates) -> "Leaves":
        try:
            return flatten(updates, self.params)
        except (TypeError, ValueError) as error:
            return dataclasses.replace(
                flatten(updates), params=self.params, misfit=error
            )

    def unflatten(self) -> optax.Updates:
        public = lambda x: sparse_grad.from_entries(x.grad) if x.is_sparse else x.grad
        return self.tree.unflatten(map(public, self))

    def arrays_in(self, field: optax.Updates, name: str) -> list[Any]:
        """Returns each leaf's array in the state tree `field`. `name` is for errors.

        Arrays are paired with leaves by path, because a Flax box around a state array
        may have other metadata than the box around its parameter.
        """
        found = trees.by_path(field, is_leaf=lambda x: x is None)
        paths = [leaf.path for leaf in self]
        held = {path for path, x in found.items() if x is not None}
        if not held <= set(paths) <= found.keys():
            raise _different_structures(f"state.{name}", paths, sorted(held))
        return [found[path] for path in paths]

    def put_into(self, field: optax.Updates, arrays: Iterable[object]) -> optax.Updates:
        new = {leaf.path: x for leaf, x in zip(self, arrays, strict=True)}
        return trees.map_by_path(lambda path, _: new[path], field)


def describe(path: str) -> str:
    return f"Leaf {path}" if path else "The only leaf"


def as_array(x: PyTree) -> PyTree:
    return x if x is None or hasattr(x, "dtype") else jnp.asarray(x)


def as_gradient(x: optax.Updates) -> Gradient:
    if is_sparse(x):
        return sparse_grad.entries(x)
    return jnp.asarray(x) if isinstance(x, int | float | complex) else x


def flatten(grads: optax.Updates, params: optax.Params | None = None) -> Leaves:
    """Pairs each gradient with its parameter. Raises if malformed or mismatched."""
    pairs, tree = jax.tree.flatten_with_path(grads, is_leaf=is_sparse)
    try:
        tables = [None] * len(pairs) if params is None else tree.flatten_up_to(params)
    except ValueError as error:
        of_params = jax.tree.structure(params)
        raise _different_structures("params", tree, of_params) from error
    items = [
        _checked(jax.tree_util.keystr(path), as_array(grad), as_array(param))
        for (path, grad), param in zip(pairs, tables, strict=True)
    ]
    return Leaves(items, tree, params)


def _checked(path: str, grad: optax.Updates, param: optax.Params | None) -> Leaf:
    where = describe(path)
    if is_sparse(grad) or dtypes.is_float(getattr(param, "dtype", None)):
        check_floats([Leaf(path, grad, param)], checks.check_inexact)
    if is_sparse(grad):
        sparse_grad.check_well_formed(grad, where)
    leaf = Leaf(path, as_gradient(grad), param)
    if param is not None:
        if leaf.grad.shape != grad.shape == param.shape:
            raise ValueError(
                f"{where} is a batch of tables and gradients, of shape {grad.shape}, "
                "as `vmap` gives. Put this call under `vmap` too."
            )
        checks.check_fits(leaf.grad, param, where)
    return leaf


def _different_structures(name: str, of_grads: object, of_other: object) -> ValueError:
    return ValueError(
        f"The gradients and {name} have different tree structures:\n  {of_grads}\n  "
        f"{of_other}\nUse one tree for `init`, the gradients and `params`."
    )


def check_floats(flat: Iterable[Leaf], check: Callable = checks.check_float) -> None:
    for leaf in flat:
        if leaf.param is not None:
            check(leaf.param, leaf.where, "the parameter")
        check(leaf.grad, leaf.where, "the gradient")


def check_params(params: optax.Params, *, floats_only: bool = True) -> None:
    for path, param in trees.by_path(params, is_sparse).items():
        where = describe(path)
        if is_sparse(param):
            raise TypeError(f"{where} is a SparseGrad. Give `init` the parameters.")
        if floats_only:
            checks.check_float(as_array(param), where, "the parameter")


def refuse_before_exact(leaf: Leaf, fault: str) -> None:
    """Raises an error about `fault` if `leaf` goes on to an exact optimizer."""
    if leaf.is_sparse and leaf.grad.notes.context is Context.BEFORE_EXACT:
        raise checks.before_exact(leaf.where, fault)


def require_params(leaf: Leaf, reason: str) -> None:
    if leaf.param is None:
        raise ValueError(
            f"{leaf.where}: {reason} needs the parameters, but params is None. Call "
            "`tx.update(grads, state, params)`."
        )
