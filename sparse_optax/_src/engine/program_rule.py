"""The rule that runs a `Program`, such as a program traced from a stock `update`."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from sparse_optax._src.engine.rule import Rows, Rule, rule
from sparse_optax._src.rows.programs.program import Expr, Program
from sparse_optax._src.rows.shards import Shard

# The positions of a program's inputs.
GRADIENT, TABLE, FIRST_SLOT = range(3)


@rule
class ProgramRule(Rule):
    """Runs `program`, whose `shared` operands are the same for all rows.

    With `is_total`, the update is one number for each row, which the caller sums.
    """

    shared: tuple
    program: Program = jax.tree.static()
    is_total: bool = jax.tree.static(default=False)

    @classmethod
    def of(cls, outputs: Sequence[Expr], is_total: bool = False) -> Self:
        program, shared = Program.of(outputs)
        return cls(tuple(x.value for x in shared), program, is_total)

    def factor(self) -> jax.Array | None:
        if not self.program.is_scaling or self.is_total:
            return None
        one = jnp.ones((), self.program.instructions[self.program.outputs[0]].dtype)
        shared = jax.tree.map(jnp.asarray, self.shared)
        return self.program.evaluate([one], shared)[0]

    def with_arrays(self, dtype: DTypeLike) -> Self:
        return jax.tree.map(jnp.asarray, self)

    def __call__(self, rows: Rows, *slots: jax.Array) -> tuple:
        if rows.shard.ids_are_local:
            # In a user's `shard_map`, stock code sums only this device's columns.
            rows = dataclasses.replace(rows, shard=Shard())
        inputs = rows.gradient, rows.params, *slots
        results = self.program.evaluate(inputs, self.shared, rows.reduce)
        if self.is_total:
            shape = rows.sum(rows.gradient).shape
            return (jnp.broadcast_to(results[0], shape).reshape(shape[0]),)
        like = lambda x, old: jnp.broadcast_to(x.astype(old.dtype), old.shape)
        return tuple(map(like, results, (rows.gradient, *slots)))
