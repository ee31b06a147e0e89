"""The examples, and the code in the README and the docs, run as written."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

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
    ("name", "expected"),
    [
        (
            "jfk_delays",
            {"109,416 departures": 1, "exceed 1.23 hours": 1, "left out: 365": 1, "\nok:": 1},
        ),
        ("own_model", {"\nok:": 2, "\ncompletely_deformed:": 2}),
        ("superposed_effects", {"is within": 4}),
        ("paper_figures", {"saved": 1}),
    ],
)
def test_example(name, expected, tmp_path):
    output = run(tmp_path, ROOT / "examples" / f"{name}.py").stdout
    assert {text: output.count(text) for text in expected} == expected
    assert (tmp_path / f"{name}.png").exists() == (name != "own_model")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_snippets(page, tmp_path):
    code = "\n".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))
    assert "Warning" not in run(tmp_path, "-c", code).stderr
