import doctest
import inspect
import re
import shlex
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

import mfjax as mf
from mfjax import geometry, plot, sklearn
from mfjax.cli.app import app

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]

PUBLIC = {f"mfjax.{name}": getattr(mf, name) for name in mf.__all__ if name != "geometry"} | {
    f"{module.__name__}.{name}": value
    for module in (geometry, plot, sklearn)
    for name, value in vars(module).items()
    if name[0] != "_"
    and inspect.getmodule(value) is module
    and name not in ("Expectation", "Mixed")
}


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
def test_the_examples_run(page, capsys):
    text = page.read_text("utf-8")
    exec("\n".join(re.findall(r"```python\n(.*?)```", text, re.DOTALL)), {})
    printed = capsys.readouterr().out
    for shown in re.findall(r"```text\n(.*?)```", text, re.DOTALL):
        assert shown in printed


def test_each_public_name_is_in_the_reference_with_its_arguments_and_result():
    reference = re.findall(r"^::: (.*)", (ROOT / "docs/api.md").read_text("utf-8"), re.MULTILINE)
    for name, value in PUBLIC.items():
        assert name in reference or name.rpartition(".")[0] in reference
        if not (inspect.isclass(value) and issubclass(value, Exception)):
            signature = inspect.signature(value)
            described = re.findall(r"^ {4}\*?(\w+)(?: \(.*?\))?: ", inspect.getdoc(value), re.M)
            assert set(signature.parameters) - {"naming", "_errors"} <= set(described), name
            if inspect.isfunction(value) and signature.return_annotation is not None:
                assert "Returns:" in value.__doc__, name


def test_each_public_name_has_an_example_that_runs():
    """In one test, since the examples share their compiled programs."""
    for name, value in PUBLIC.items():
        example = doctest.DocTestParser().get_doctest(value.__doc__, {}, name, None, 0)
        failed, attempted = doctest.DocTestRunner().run(example)
        assert attempted and not failed, name


def test_the_command_gives_the_version():
    assert CliRunner().invoke(app, ["--version"]).output == f"mfjax {mf.__version__}\n"
