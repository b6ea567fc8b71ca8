"""Following the writes to each table in a step, so that no table has to be copied.

A table can be written in place only if nothing needs its old contents afterwards,
which is not yet known at the write. So a first pass interprets the step to find out. A
second pass follows if some write must be undone or can be left out.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from sparse_optax._src.base.jax_internals import Atom, Eqn
from sparse_optax._src.rewrite import dense_values
from sparse_optax._src.rewrite.dense_values import Table, Version
from sparse_optax._src.rewrite.values import Sparse
from sparse_optax._src.rows import ops, order
from sparse_optax._src.sparse.entries import Known


@dataclasses.dataclass
class TableWrites:
    """Records one pass's writes to tables, and holds what the previous pass found.

    Attributes:
        undone: The names of the tables whose writes a later `where` may undo.
        transient: The results of `table + update` that are only looked up, such as the
            perturbed weights of sharpness-aware minimization. They are never written.
    """

    undone: frozenset[str] = frozenset()
    transient: frozenset[Atom] = frozenset()
    _to_undo: set[str] = dataclasses.field(default_factory=set)
    _sums: list[tuple[Atom, Version]] = dataclasses.field(default_factory=list)

    def with_hindsight(self) -> "TableWrites | None":
        """Returns the `TableWrites` for a second pass, or None if none is needed."""
        kept = {key for key, version in self._sums if version.is_kept}
        transient = {key for key, version in self._sums if version.is_looked_up} - kept
        if not (transient or self._to_undo):
            return None
        return TableWrites(frozenset(self._to_undo), frozenset(transient))

    def before_write(
        self, tables: Sequence[Table], ids: jax.Array, row_axes: int
    ) -> tuple[jax.Array, list[Version]]:
        """Returns the ids to write at, and a new `Version` for each table.

        If a later `where` may undo the write, the `Version` keeps the old rows.
        """
        versions = [Version(table) for table in tables]
        for table, version in zip(tables, versions, strict=True):
            if table.name in self.undone:
                version.overwritten = ids, ops.gather(table.source, ids, row_axes)
        reads = (x.overwritten[1] for x in versions if x.overwritten)
        return order.after(ids, *reads), versions

    def add(self, eqn: Eqn, table: Table, update: Sparse) -> Table:
        """Returns `table + update`, the result of `eqn`, as the table's new version."""
        given, update = update, update.over_leading_axes()
        ids, (version,) = self.before_write([table], update.ids, len(update.axes))
        if ids is not update.ids:  # drop `known.applied`, as it used the old ids
            known = Known(update.known.unique, update.known.pooled)
            update = update.replaced(ids=ids, known=known)
        if update.stamp is None:
            version.update = given
            version.is_transient = eqn.outvars[0] in self.transient
            self._sums.append((eqn.outvars[0], version))
        total = table.source + update.as_sparse_grad()
        return Table(total, table.name, version=version)

    def choose(self, is_new: jax.Array, new: Table, old: Table) -> Table | None:
        """Computes `where(is_new, new, old)` by undoing writes. None if it cannot."""
        writes, version = [], new.version
        while version is not old.version:
            if version.before is None:
                return None
            writes.append(version)
            version = version.before.version
        self._to_undo.add(new.name)
        dense_values.keep(new)
        table = new
        for write in writes:
            if write.overwritten is None:
                return None
            ids, rows = write.overwritten
            firsts, _ = ops.coalesce(ids, jnp.zeros_like(ids, jnp.float32))
            source = ops.scatter(table.source, jnp.where(is_new, -1, firsts), rows)
            table = Table(source, new.name)
        return table
