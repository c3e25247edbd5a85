"""The code in the README, the docs and `examples/` runs, and the links and paths lead somewhere."""

import re
import runpy

import pytest

from benchmarks import chart
from tests.release.support import ROOT, python

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
EXAMPLES = sorted((ROOT / "examples").glob("*.py"))
# A user's first program, and those that set up logging or register an operator.
IN_A_NEW_PROCESS = {"README.md", "docs/recurrent.md", "docs/adding-an-operator.md"}


def name_of(path):
    return path.relative_to(ROOT).as_posix()


def code_in(page):
    return "\n".join(re.findall(r"^```python\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE))


def anchors_in(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", list(filter(code_in, PAGES)), ids=name_of)
def test_the_code_on_a_page(page, tmp_path, monkeypatch):
    (tmp_path / "page.py").write_text(code_in(page), encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    if name_of(page) in IN_A_NEW_PROCESS:
        python("page.py")
    else:
        runpy.run_path("page.py", run_name="__main__")


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_links_and_tables_on_a_page(page):
    text = page.read_text(encoding="utf-8")
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", text)):
        target = page.parent / path if path else page
        assert target.exists()
        assert not anchor or anchor in anchors_in(target)
    assert not re.findall(r"<!-- (\w+) -->\n<!-- end -->", text), "the benchmark has not filled these tables"


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_paths_that_a_page_names(page):
    text, package = page.read_text(encoding="utf-8"), ROOT / "src" / "fusewright"
    homes = [ROOT, package, package / "compiler", package / "points"]  # that family stands for them all
    if "architecture" in name_of(page):
        paths = re.findall(r"(?<![\w./-])(?:\w+/)*\w+(?:/|\.py)(?![\w/])", re.sub(r"\]\(.*?\)", "", text))
    else:  # the other pages also name other projects' files
        ours = "benchmarks|docs|examples|requirements|src|tests|" + "|".join(part.name for part in package.iterdir())
        paths = re.findall(rf"`((?:{ours})/[\w./]*)`", text)
    assert not [path for path in paths if not any((home / path).exists() for home in homes)]


def test_the_chart_shows_the_tables():
    assert chart.CHART.read_text(encoding="utf-8") == chart.drawing(), "run: python -m benchmarks.chart"


@pytest.mark.parametrize("script", [script for script in EXAMPLES if "torchrun" not in script.name], ids=name_of)
def test_an_example(script, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(script), run_name="__main__")
    assert capsys.readouterr().out


def test_the_example_for_torchrun():
    script = ROOT / "examples" / "train_under_torchrun.py"
    output = python(
        "-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2", script
    )
    first, *_, last = map(float, re.findall(r"loss ([\d.]+)", output))
    assert last < first / 2


@pytest.mark.parametrize("listing", sorted((ROOT / "scripts").glob("*_tests.txt")), ids=name_of)
def test_the_tests_that_other_platforms_run_still_exist(listing):
    for path, _, name in (line.partition("::") for line in listing.read_text(encoding="utf-8").split()):
        assert f"def {name or 'test_'}" in (ROOT / path).read_text(encoding="utf-8")
