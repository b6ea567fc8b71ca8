"""The README, the manual and the notebooks stay true to the code."""

import doctest
import inspect
import json
import pathlib
import re
import sys
import textwrap
import types

import jax
import jax.numpy as jnp
import pytest

import sparse_optax as so

ROOT = pathlib.Path(__file__).parent.parent
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
NOTEBOOKS = sorted(ROOT.glob("notebooks/*.ipynb"))
PUBLIC = {
    f"sparse_optax.{name}": value
    for name, value in vars(so).items()
    if not name.startswith("_") and not inspect.ismodule(value)
} | {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (so.exact, so.nnx)
    for name in module.__all__
}


def run_page(page):
    """Runs the Python blocks in order. One that starts with `>>>` is a doctest."""
    text = page.read_text()
    # Dataclasses look their module up by name.
    sys.modules["page"] = module = types.ModuleType("page")
    try:
        for block in re.finditer(r"^( *)```python\n(.*?)^\1```$", text, re.M | re.S):
            code, line = textwrap.dedent(block[2]), text.count("\n", 0, block.start(2))
            if not code.startswith(">>>"):
                exec(compile("\n" * line + code, str(page), "exec"), vars(module))
                continue
            test = doctest.DocTestParser().get_doctest(code, {}, "", str(page), line)
            test.globs, report = vars(module), []
            flags = doctest.ELLIPSIS | doctest.NORMALIZE_WHITESPACE
            runner = doctest.DocTestRunner(verbose=False, optionflags=flags)
            runner.run(test, out=report.append, clear_globs=False)
            assert not report, "".join(report)
    finally:
        del sys.modules["page"]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_blocks_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    mesh = jax.sharding.get_mesh()
    try:
        run_page(page)
    finally:
        jax.set_mesh(mesh)


@pytest.mark.parametrize("last_block", ["assert x == 2", ">>> x\n2"])
def test_a_wrong_block_fails(last_block, tmp_path):
    page = tmp_path / "page.md"
    page.write_text(f"```python\nx = 1\n```\n\n```python\n{last_block}\n```\n")
    with pytest.raises(AssertionError):
        run_page(page)


@pytest.mark.parametrize("name", PUBLIC)
def test_public_names_are_documented(name):
    value = PUBLIC[name]
    if fields := getattr(value, "_fields", None):
        assert tuple(re.findall(r"^ +(\w+): ", value.__doc__, re.M)) == fields
    else:
        assert doctest.DocTestParser().get_examples(value.__doc__)


def test_the_api_page_lists_the_public_names():
    listed = re.findall(r"^::: (\S+)$", (DOCS / "api.md").read_text(), re.M)
    assert sorted(listed) == sorted(PUBLIC)


def test_the_table_of_states_is_right():
    row = r"^\| `(.+?)` \| `(\w+State)` \| (.+?) \| .+? \| (\d+) \|$"
    rows = re.findall(row, (DOCS / "optimizers.md").read_text(), re.M)
    for call, state_type, fields, row_bytes in rows:
        state = eval(call, {**vars(so), "lr": 0.1}).init(jnp.zeros((3, 64)))
        held = [name for name, x in state._asdict().items() if x is not None]
        state = state._replace(history=None) if "history" in held else state
        assert type(state).__name__ == state_type
        assert held == ["count", "clock", *re.findall(r"`(\w+)`", fields)], call
        size = sum(x.nbytes for x in jax.tree.leaves(state) if x.ndim)
        assert size == 3 * int(row_bytes), call
    states = {name.split(".")[-1] for name in PUBLIC if name.endswith("State")}
    wrappers = "Accumulate", "Average", "FreezeRows", "TrackChanges", "Train"
    assert {row[1] for row in rows} == states - {f"{name}State" for name in wrappers}


@pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda notebook: notebook.name)
def test_notebooks_are_saved_with_clean_outputs(notebook):
    cells = json.loads(notebook.read_text())["cells"]
    cells = [cell for cell in cells if cell["cell_type"] == "code"]
    assert [cell["execution_count"] for cell in cells] == [*range(1, len(cells) + 1)]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert any("image/png" in output.get("data", ()) for output in outputs)
    assert not [output for output in outputs if output.get("name") == "stderr"]
