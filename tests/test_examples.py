"""The examples, and the code in the README and the docs, run as written."""

import re
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest
from distributed import LocalCluster

ROOT = Path(__file__).parents[1]
PAGES = [
    page
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
    if "```python" in page.read_text()
]


def run(folder, *arguments):
    done = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=folder)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "jfk_delays",
            {"109,416 departures": 1, "seasonal mean": 1, "\nok:": 1},
        ),
        ("own_model", {"\nok:": 2, "\ncompletely_deformed:": 2}),
        ("superposed_effects", {"is within": 4}),
        ("traffic_state --minutes 10", {"wave speed: -1": 1, "RMSE": 1}),
        ("paper_figures", {"saved": 1}),
        ("signal_timing --runs 1 --iterations 3", {"median delay": 2}),
        ("gpu_training --points 5000", {"\nok:": 1, "at 5,000 new times: RMSE 0.0": 1}),
        ("dask_network --detectors 4", {"neighbours: RMSE 2.": 1, "detector 1 failed": 1}),
    ],
)
@pytest.mark.slow
def test_example(command, expected, tmp_path):
    name, *options = command.split()
    script = ROOT / "examples" / f"{name}.py"
    output = run(tmp_path, script, *options).stdout
    assert {text: output.count(text) for text in expected} == expected
    assert (tmp_path / f"{name}.png").exists() == ("savefig" in script.read_text())


@pytest.mark.slow
def test_dask_with_a_scheduler_address(tmp_path):
    with LocalCluster(n_workers=1, host="127.0.0.1", dashboard_address=None) as cluster:
        options = "--detectors", "3", "--scheduler", cluster.scheduler_address
        run(tmp_path, ROOT / "examples" / "dask_network.py", *options)
    assert set(pd.read_csv(tmp_path / "dask_network.csv").detector) == {"detector 0"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
@pytest.mark.slow
def test_snippets(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    done = run(tmp_path, "-c", code)
    assert "Warning" not in done.stderr
    assert page.name not in ("README.md", "index.md") or "\nok:" in done.stdout


@pytest.mark.parametrize(
    "page", [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")], ids=lambda p: p.name
)
def test_links_lead_to_files_and_headings(page):
    for link in re.findall(r"\]\((?!http)([^)\s]+)\)", page.read_text()):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        assert target.exists(), link
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, link
