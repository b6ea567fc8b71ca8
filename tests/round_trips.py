"""Saving a tree and restoring it into a target, with each checkpoint library."""

import flax.serialization
import orbax.checkpoint as ocp


def through_orbax(folder, saved, target):
    with ocp.StandardCheckpointer() as orbax:
        orbax.save(folder / "state", saved, force=True)
        orbax.wait_until_finished()
        return orbax.restore(folder / "state", target)


def through_flax(_, saved, target):
    return flax.serialization.from_bytes(target, flax.serialization.to_bytes(saved))
