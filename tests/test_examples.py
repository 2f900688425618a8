"""Every example runs at a small size, and so does every Python block in the README and the docs."""

import doctest
import re
import runpy
import subprocess
import sys
from pathlib import Path

import jax
import matplotlib.pyplot as plt
import pytest

import jaxmal as jm

ROOT = Path(__file__).parent.parent
PAGES = [
    page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text("utf-8")
]
# What each example must print, and how many figures it must write.
EXPECTED = {
    "reproduce_papers": (r"0.2770, 0.3489(?s:.*)state 1 +4 +5(?s:.*)(\(C,D\) → \(D,D\) → \(D,C\) *){2}", 11),
    "basin_sizes": ("", 1),
    "chaos_map": (r"chaotic at [1-8] of 9", 1),
    "collusion": (r"32 of 32 runs(?s:.*)monopoly: 0\.[5-8]\d\d ±(?s:.*)falls from 1\.[67]\d to 1\.[56]", 1),
    "cooperation_sweep": ("", 1),
    "design_by_gradient": (r"Before.* 0\.[0-5]\d*\nAfter.* (0\.[89]|1\.0)", 1),
    "finite_population": (r"231 states(?s:.*)at most 0\.0[01]", 1),
    "fit_learner": (r"rate 0\.1[3-6].*temperature 0\.[78]", 1),
    "many_states": (r"\d+ cells", 1),
    "network_convergence": (r"ring: 9 of 9(?s:.*)complete graph: 9 of 9", 1),
    "opponent_shaping": (r"Naive learners earn -(1\.9|2\.0).*\nAware learners earn -1\.[0-3]", 1),
    "predicted_spread": (r"spread 0\.0(29|3[0-5]); the prediction is 0\.032", 1),
    "rank_models": (r"worst\nMeanField", 1),
}


@pytest.mark.parametrize("name", sorted({path.stem for path in ROOT.glob("examples/*.py")} - {"common"}))
def test_example(name, tmp_path, monkeypatch, capsys, float32):
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.delitem(sys.modules, "common", raising=False)
    monkeypatch.setattr(sys, "argv", [name, "--quick", "--out", str(tmp_path)])
    runpy.run_path(str(ROOT / "examples" / f"{name}.py"))
    printed, figures = EXPECTED[name]
    assert re.search(printed, capsys.readouterr().out) and len(list(tmp_path.glob("*.png"))) == figures


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page(page, tmp_path, monkeypatch, capsys, float32):
    """A `text` block that follows a Python block is what it prints."""
    monkeypatch.chdir(tmp_path)
    names = {}
    for code, printed in re.findall(
        r"```python\n(.*?)```(?:\s*```text\n(.*?)```)?", page.read_text("utf-8"), re.DOTALL
    ):
        exec(compile(code, page.name, "exec"), names)
        assert printed in capsys.readouterr().out
    plt.close("all")


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs" / "api.md").read_text("utf-8") + (ROOT / "docs" / "models.md").read_text("utf-8")
    public = [
        name for module in (jm, jm.games, jm.learners, jm.dynamics, jm.populations, jm.plot) for name in module.__all__
    ]
    assert [name for name in public if not re.search(rf"`[^`]*\b{name}\b[^`]*`", page)] == []


def test_importing_loads_no_plotting_and_changes_no_setting():
    code = "import sys, jax; before = dict(jax.config.values); import jaxmal; "
    code += "assert not {'matplotlib', 'pandas', 'scipy.stats', 'xarray'} & set(sys.modules); "
    code += "assert before.items() <= jax.config.values.items()"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_examples_in_docstrings(float32, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    runner, names = doctest.DocTestRunner(), {"jax": jax, "jnp": jax.numpy, "jm": jm}
    public = [
        getattr(each, name)
        for each in (jm, jm.games, jm.learners, jm.dynamics, jm.populations, jm.plot)
        for name in each.__all__
    ]
    for thing in [*public, jm.PopulationGame.from_fitness]:
        for example in doctest.DocTestFinder(recurse=False).find(thing, "example", globs=names):
            runner.run(example)
    plt.close("all")
    assert runner.tries and not runner.failures


def test_every_public_name_has_an_example_and_every_script_a_picture():
    modules = jm, jm.games, jm.learners, jm.dynamics, jm.populations, jm.plot
    public = {name: getattr(module, name) for module in modules for name in module.__all__}
    assert [name for name, thing in public.items() if callable(thing) and ">>>" not in (thing.__doc__ or "")] == []
    assert {path.stem for path in ROOT.glob("docs/gallery/*.png")} == set(EXPECTED)
