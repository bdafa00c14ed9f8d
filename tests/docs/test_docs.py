"""The manual's examples and the notebooks run, and its links and generated pages are current."""

import json
import re
import runpy

import matplotlib.pyplot as plt
import pytest
from pages import GENERATED
from support import ROOT

PAGES = [
    p
    for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in p.read_text("utf-8")
]
# The optimised pages share the compilation of their grids with tests/selection.
MARKS = {
    "README.md": [],
    "selection.md": [pytest.mark.slow, pytest.mark.optimized],
    "01-quickstart.ipynb": [pytest.mark.optimized],
}


@pytest.fixture(autouse=True)
def _close_figures():
    plt.close("all")


@pytest.mark.parametrize("dtype", ["float32"])
@pytest.mark.parametrize(
    "page", [pytest.param(p, id=p.name, marks=MARKS.get(p.name, pytest.mark.slow)) for p in PAGES]
)
def test_manual_examples_run(page, dtype, monkeypatch):
    monkeypatch.chdir(ROOT)
    exec(
        "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)),
        {"__name__": __name__},
    )


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32"])
def test_quickstart_runs_and_saves_figure(dtype, monkeypatch, tmp_path, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MPLBACKEND", "agg")
    runpy.run_path(str(ROOT / "notebooks/quickstart.py"))
    assert "verify: ok" in capsys.readouterr().out
    assert (tmp_path / "quickstart.png").stat().st_size > 20_000


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["float32"])
@pytest.mark.parametrize(
    "path",
    [
        pytest.param(p, id=p.stem, marks=MARKS.get(p.name, []))
        for p in sorted(ROOT.glob("notebooks/*.ipynb"))
    ],
)
def test_notebook_runs_and_draws_stored_figure_count(path, dtype, monkeypatch):
    """Each notebook runs, draws as many figures as it stores, and is under 200 kB."""
    monkeypatch.chdir(path.parent)
    plt.switch_backend("agg")
    namespace, total_figure_count = {"__name__": __name__}, 0
    for cell in json.loads(path.read_text("utf-8"))["cells"]:
        if cell["cell_type"] == "code":
            exec("".join(cell["source"]), namespace)
            stored_figure_count = sum(
                "image/png" in output.get("data", ()) for output in cell["outputs"]
            )
            assert len(plt.get_fignums()) == stored_figure_count
            plt.close("all")
            total_figure_count += stored_figure_count
    assert total_figure_count and path.stat().st_size < 200_000


@pytest.mark.parametrize("path", GENERATED, ids=lambda p: p.name)
def test_generated_pages_are_current(path):
    assert path.read_text("utf-8") == GENERATED[path](), "Run python tests/pages.py"


def test_link_targets_and_anchors_exist():
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        prose = re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.DOTALL)
        for name, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", prose):
            target = page.parent / name if name else page
            assert target.exists(), (page, name)
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]
            assert anchor in anchors, (page, name, anchor)
