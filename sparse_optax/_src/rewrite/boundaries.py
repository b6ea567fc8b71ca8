"""Taking symbolic values out of the body of a loop, a branch or a `shard_map`.

A body can return only arrays. An `Exit` keeps what is needed to rebuild a stand-in.
"""

import dataclasses

import jax
import jax.numpy as jnp

from sparse_optax._src.base.jax_internals import Aval, Eqn
from sparse_optax._src.rewrite import dense_values, values
from sparse_optax._src.rewrite.dense_values import Computed, Table
from sparse_optax._src.rewrite.forms import Parts
from sparse_optax._src.rewrite.interpreter import Interpreter
from sparse_optax._src.rewrite.values import Leak, Sparse, Value
from sparse_optax._src.sparse.entries import Known


@dataclasses.dataclass
class Exit:
    """Carries one result of `eqn` out of the loop body or branches that compute it."""

    interp: Interpreter
    eqn: Eqn
    aval: Aval
    _table_names: list[str | None] = dataclasses.field(default_factory=list)
    _origin: Eqn | None = None
    _leak: Leak | None = None
    _is_gradient: bool = True
    _inner_shape: tuple[int, ...] = ()
    _axes: tuple[int, ...] = (0,)

    def send_array(self, value: Value) -> jax.Array:
        """Makes `value` dense for the body to return, and notes where it came from."""
        self._table_names.append(value.name if isinstance(value, Table) else None)
        self._origin = self._origin or getattr(value, "origin", None)
        self._leak = self._leak or self.interp.leak_of(value, self.eqn)
        dense_values.keep(value)
        self._inner_shape = jnp.shape(array := values.dense(value))
        return array

    def receive_array(self, array: jax.Array) -> Value:
        """Wraps `array`, a result of the body, with what `send_array` noted."""
        if not self.interp.has_table_shape(self.aval):
            return array
        if self._table_names and all(self._table_names):
            return Table(array, str(self._table_names[0]))
        if self._leak:
            self._leak.has_left_body = True
            if self._leak.shape == self._inner_shape:
                self._leak.shape = self.aval.shape
            # If one branch is sparse and another is dense, blame the dense branch.
            if self._origin and self._leak.origin is self.interp.blamed(self.eqn):
                self._leak.origin = self._origin
        return Computed(array, self._origin or self.interp.blamed(self.eqn), self._leak)

    def send_rows(self, rows: Sparse) -> None:
        """Notes what `receive_rows` needs to rebuild `rows` outside the body."""
        self._is_gradient &= rows.is_gradient
        self._axes = rows.axes if rows.ids.size != 0 else self._axes

    def receive_rows(self, parts: Parts, *, unique: bool = False) -> Sparse:
        ids, stamp, known = parts.ids, parts.stamp, Known(unique, parts.pooled)
        rows = Sparse.of(self.aval, ids, parts.values, known, stamp, self._axes)
        rows = dataclasses.replace(rows, is_gradient=self._is_gradient)
        return rows.with_parts(parts.split)


def exits(interp: Interpreter, eqn: Eqn) -> list[Exit]:
    return [Exit(interp, eqn, var.aval) for var in eqn.outvars]


def inside(outside: Value, array: jax.Array) -> Value:
    """Wraps a body's argument as a `Table` if `outside`, its operand, is a `Table`."""
    return Table(array, outside.name) if isinstance(outside, Table) else array


def entering(interp: Interpreter, eqn: Eqn, operand: Value) -> jax.Array:
    interp.leak_of(operand, eqn)
    return values.dense(operand)
