"""Lets `pickle` load states that an earlier release saved.

A pickle names each class by its module, so each old module path is kept as an alias.
"""

import sys

from sparse_optax._src.exact import history, state
from sparse_optax._src.keys import vocabulary
from sparse_optax._src.state import flags

_MOVED = {
    "catch_up.history": history,
    "catch_up.state": state,
    "rows.flags": flags,
    "tables.vocabulary": vocabulary,
}


def register_moved_modules() -> None:
    sys.modules.update({f"sparse_optax._src.{old}": x for old, x in _MOVED.items()})
