"""Imports point one way, and JAX's unstable interfaces stay in one module."""

import ast
import pathlib
import re
import subprocess
import sys

import pytest

import sparse_optax as so

SOURCE = pathlib.Path(so.__file__).parent / "_src"
MODULES = sorted(SOURCE.rglob("*.py"))
# Lowest first. A part may import the lines above its own, and not its neighbours.
LAYERS = [
    ["base"],
    ["rows"],
    ["jaxpr", "quantized", "sparse", "state"],
    ["catch_up", "engine", "keys"],
    ["exact", "rewrite"],
    ["grad", "inspection", "lazy", "sparsify"],
    ["pipeline"],
    ["optimizers", "tables"],
    ["train"],
    ["checking", "pickles"],
]
LEVELS = {part: level for level, parts in enumerate(LAYERS) for part in parts}
each_module = pytest.mark.parametrize(
    "path", MODULES, ids=lambda path: str(path.relative_to(SOURCE))
)


def names_used(path):
    """The dotted names that a module imports or spells out."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "imports are absolute"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)
        elif isinstance(node, ast.Attribute):
            yield ast.unparse(node)


def matching(pattern, path):
    return {name for name in names_used(path) if re.match(pattern, name)}


@each_module
def test_imports_point_one_way(path):
    own = path.relative_to(SOURCE).parts[0].removesuffix(".py")
    imported = {name.split(".")[2] for name in matching(r"sparse_optax\.", path)}
    assert not {part for part in imported - {own} if LEVELS[part] >= LEVELS[own]}


def test_one_module_has_the_unstable_interfaces_of_jax():
    unstable = r"jax\.(core|experimental|extend|interpreters|lib|__version)"
    assert [p.name for p in MODULES if matching(unstable, p)] == ["jax_internals.py"]


@each_module
def test_nothing_private_comes_from_another_library_and_flax_is_optional(path):
    assert not matching(r"(?!sparse_optax)\w+\._src", path)
    # That one looks for Flax, and the next test runs it without.
    assert path.name == "serialization.py" or not matching(r"flax\b", path)


def test_a_train_state_needs_no_flax():
    program = (
        "import sys; sys.modules['flax'] = None\n"
        "import jax.numpy as jnp, optax, sparse_optax as so\n"
        "state = so.TrainState.create(params=jnp.ones(2), tx=optax.sgd(0.5))\n"
        "print(state.apply_gradients(grads=jnp.ones(2)).params)"
    )
    output = subprocess.check_output([sys.executable, "-c", program], text=True)
    assert output == "[0.5 0.5]\n"


def test_the_interpreter_knows_nothing_of_rounding():
    folders = "grad", "jaxpr", "rewrite", "sparsify"
    paths = [p for p in MODULES if p.relative_to(SOURCE).parts[0] in folders]
    assert paths and not [p for p in paths if matching(r".*\.rounding\b", p)]


def test_the_manual_has_the_same_layers():
    page = (pathlib.Path(__file__).parents[1] / "docs" / "architecture.md").read_text()
    rows = re.findall(r"^\| (\d+) \| `(\w+)(?:/|\.py)` \|", page, re.M)
    assert {part: int(level) for level, part in rows} == LEVELS
