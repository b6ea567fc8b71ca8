"""Registers `QuantizedTable` with `jax.export`."""

import json

import jax
import jax.numpy as jnp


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
