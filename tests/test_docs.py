import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from mfjax.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def pages_with(text):
    chosen = [page for page in PAGES if text in page.read_text("utf-8")]
    return pytest.mark.parametrize("page", chosen, ids=lambda page: page.name)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    monkeypatch.chdir(tmp_path)


@pages_with("```sh\nmfjax ")
@pytest.mark.usefixtures("in_process_commands")
def test_the_commands_run(page):
    for line in re.findall(r"^mfjax (\w+ \S+\.\w+.*)", page.read_text("utf-8"), re.MULTILINE):
        assert CliRunner().invoke(app, shlex.split(line), catch_exceptions=False).exit_code == 0


@pages_with("```python")
def test_the_examples_run(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL)
    assert blocks
    exec("\n".join(blocks), {})
