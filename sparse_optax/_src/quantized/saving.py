"""Registers `QuantizedTable` with Flax and `jax.export`. Orbax needs neither."""

import dataclasses
import importlib
import importlib.util
import json
from typing import Any

import jax
import jax.numpy as jnp

from sparse_optax._src.base.once import once


def register_with_export(cls: type) -> None:
    def save(static: tuple) -> bytes:
        bits, width, dtype = static
        return json.dumps(dict(bits=bits, width=width, dtype=dtype.name)).encode()

    def restore(saved: bytes) -> tuple:
        static = json.loads(saved)
        return static["bits"], static["width"], jnp.dtype(static["dtype"])

    jax.export.register_pytree_node_serialization(
        cls,
        serialized_name="sparse_optax.QuantizedTable",
        serialize_auxdata=save,
        deserialize_auxdata=restore,
        from_children=lambda static, arrays: cls(*arrays, *static),
    )


@once
def register_with_flax(cls: type) -> None:
    if importlib.util.find_spec("flax") is None:
        return
    flax: Any = importlib.import_module("flax.serialization")
    arrays_of = lambda table: dict(codes=table.codes, scales=table.scales)

    def restore(target: Any, saved: dict[str, Any]) -> Any:
        restored = flax.from_state_dict(arrays_of(target), saved)
        return dataclasses.replace(target, **restored)

    save = lambda table: flax.to_state_dict(arrays_of(table))
    flax.register_serialization_state(cls, save, restore)
