"""Replacing equations that are alike, and do not depend on each other, with one."""

import collections
import itertools
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple, TypeVar

import jax

from sparse_optax._src.base import jax_internals, jaxprs, kinds
from sparse_optax._src.base.jax_internals import Atom, Eqn, Jaxpr

_WITH_BODIES = (*kinds.INLINED, "cond", "scan", "while")
_Tree = TypeVar("_Tree")


class Merger(NamedTuple):
    """Says which equations to merge, and how.

    Attributes:
        kind_of: Gives equations that may be merged the same value, and others None.
        run: Takes several such equations and a list of operands for each. Returns a
            list of results for each.
    """

    kind_of: Callable[[Eqn], Hashable]
    run: Callable[[Sequence[Eqn], list[list[jax.Array]]], Iterable[Sequence[jax.Array]]]

    def call(self, fn: Callable[[], _Tree]) -> _Tree:
        """Returns `fn()`, computed with its equations merged."""
        jaxpr, types = jax.make_jaxpr(fn, return_shape=True)()
        results = jax_internals.evaluate(self.merged(jaxpr))
        return jax.tree.structure(types).unflatten(results)

    def merged(self, jaxpr: Jaxpr) -> Jaxpr:
        """Returns `jaxpr` with equations merged, in its loops and calls too."""
        opened, _ = jax_internals.open_up(jaxpr)
        if not any(self.kind_of(eqn) for eqn in jaxprs.equations(opened)):
            return jaxpr
        eqns: list[Eqn] = []
        for stage in self._stages(opened.eqns):
            eqns += map(self._with_merged_bodies, stage.pop(None, ()))
            eqns += map(self._as_one, stage.values())
        return jax_internals.with_equations(jaxpr, eqns)

    def _stages(self, eqns: Sequence[Eqn]) -> list[dict[Hashable, list[Eqn]]]:
        """Sorts `eqns` into stages, and within a stage by their kind.

        An equation is in stage `n` if the longest chain of mergeable equations that it
        depends on has length `n`. So a stage's mergeable equations are independent.
        """
        stages: dict[int, dict] = collections.defaultdict(dict)
        stage_of: dict[Atom, int] = {}
        of_effects = 0  # effects, such as printing, must stay in order
        for eqn in eqns:
            variables = (x for x in eqn.invars if not jaxprs.is_literal(x))
            stage = max((stage_of.get(x, 0) for x in variables), default=0)
            if jax_internals.has_side_effects(eqn):
                stage = of_effects = max(stage, of_effects)
            kind = self.kind_of(eqn)
            stages[stage].setdefault(kind, []).append(eqn)
            stage_of |= dict.fromkeys(eqn.outvars, stage + (kind is not None))
        return [stages[number] for number in sorted(stages)]

    def _with_merged_bodies(self, eqn: Eqn) -> Eqn:
        has_bodies = eqn.primitive.name in _WITH_BODIES
        return jax_internals.with_bodies(eqn, self.merged) if has_bodies else eqn

    def _as_one(self, eqns: Sequence[Eqn]) -> Eqn:
        if len(eqns) == 1:
            return eqns[0]

        def merged(*flat: jax.Array) -> list[jax.Array]:
            operands = in_lists(flat, (len(eqn.invars) for eqn in eqns))
            return list(itertools.chain(*self.run(eqns, operands)))

        with jax_internals.context_of(eqns[0]):
            call = jax_internals.call_of(merged, [x for e in eqns for x in e.invars])
        return call.replace(outvars=[x for eqn in eqns for x in eqn.outvars])


def in_lists(flat: Iterable[_Tree], lengths: Iterable[int]) -> list[list[_Tree]]:
    """Cuts `flat` into consecutive lists of the given lengths."""
    items = iter(flat)
    return [list(itertools.islice(items, length)) for length in lengths]
