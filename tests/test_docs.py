"""The docs' commands, keys, links and file names are the product's."""

import ast
import os
import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import typer

import treadle
from treadle.cli import application
from treadle.experiments.recipes import RECIPES
from treadle.research.config.sections import flatten

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*/*.md"))]


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in re.findall(r"^treadle .*", block.replace("\\\n", " "), re.MULTILINE):
                yield shlex.split(re.split(r" [|>&]", line)[0], comments=True)[1:]


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_every_command_parses(words):
    command, (*rest,) = typer.main.get_command(application()), words
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    parsed = command.make_context("treadle", rest).params
    if words[0] in ("train", "plan"):
        changes = dict(each.split("=", 1) for each in parsed["arguments"] or () if "=" in each)
        name = next((each for each in parsed["arguments"] or () if each in RECIPES), "tiny")
        assert treadle.recipe(name).override(changes)


def test_the_tables_of_keys_are_current_and_have_each_key_once():
    pages = runpy.run_path(str(ROOT / "docs/key_tables.py"))["current_pages"]()
    assert [page.name for page, text in pages.items() if page.read_text("utf-8") != text] == [], (
        "run make docs"
    )
    listed = re.findall(r"^\| `(\S+)` \|[^|]*\| (?:free)? \|", "".join(pages.values()), re.MULTILINE)
    assert [key for key in flatten(treadle.Config().to_dict()) if listed.count(key) != 1] == []


def test_every_recipe_is_documented():
    text = (ROOT / "docs/reference/config.md").read_text("utf-8")
    assert [name for name in RECIPES if f"| `{name}` |" not in text] == []


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]


def test_the_readme_lists_every_page():
    table = re.findall(r"^\| \[.*?\]\((docs/.*?)\)", PAGES[0].read_text("utf-8"), re.MULTILINE)
    assert sorted(ROOT / page for page in table) == PAGES[1:]


def test_the_interface_lists_every_command():
    rows = re.findall(r"^\| (`.*?) \|", (ROOT / "docs/reference/api.md").read_text("utf-8"), re.MULTILINE)
    verbs = typer.main.get_command(application()).commands
    assert [verb for verb in verbs if f"`{verb}`" not in " ".join(rows)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_that_a_page_names_exists(page):
    folders = "data|experiments|parallel|research|src|tests"
    named = re.findall(rf"`((?:{folders})/[\w/.]+)`", page.read_text("utf-8"))
    assert [name for name in named if not (ROOT / name).exists()] == []


def test_each_name_in_the_architecture_is_defined_where_it_says():
    places = re.findall(
        r"`([\w.]+)`\s+in\s+`(\S+\.py)`", (ROOT / "docs/internals/architecture.md").read_text("utf-8")
    )
    assert places
    for name, file in places:
        scope = ast.parse((ROOT / file).read_text("utf-8"))
        for part in name.split("."):
            defined = {
                getattr(node, "name", None) or ast.unparse(node).split()[0].rstrip(":"): node
                for node in scope.body
            }
            assert part in defined, f"{name} in {file}"
            scope = defined[part]


def test_the_architecture_gives_the_floors_that_import_linter_holds():
    tools = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["tool"]
    contracts = tools["importlinter"]["contracts"]
    layers = {each["containers"][0]: each["layers"] for each in contracts if each["type"] == "layers"}
    outer = layers["treadle"][: layers["treadle"].index("parallel") + 1]
    held = [floor for each in outer for floor in layers.get(f"treadle.{each}", [each])]
    table = (ROOT / "docs/internals/architecture.md").read_text("utf-8").partition("## The floors")[2]
    rows = [re.findall(r"`(.*?)`", cell) for cell in re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)]
    assert [" | ".join(Path(name).stem for name in row) for row in rows] == held


def wording(text):
    """Without the numbers, verdicts and spacing, which depend on the machine and on Python's version."""
    text = re.sub(r"\b(verdict|better|worse|inconclusive)\b.*", "verdict", text)
    return " ".join(re.sub(r"[-+]?\d[\d.,]*K?", "0", text).split())


@pytest.mark.slow
def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path):
    env = {name: value for name, value in os.environ.items() if name != "JAX_NUM_CPU_DEVICES"}
    env["PATH"] = os.pathsep.join([str(Path(sys.executable).parent), env["PATH"]])
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 500}
    page = (ROOT / "docs/guides/tutorial.md").read_text("utf-8")
    for kind, block in re.findall(r"```(\w+)\n(.*?)```", page, re.DOTALL):
        if kind == "sh":
            done = subprocess.run(["sh", "-ec", block], cwd=tmp_path, env=env, **options)
            assert done.returncode == 0, done.stdout
        else:
            missing = [line for line in block.splitlines() if wording(line) not in wording(done.stdout)]
            assert not missing, done.stdout
    first, again = (treadle.Metrics(tmp_path / "runs" / run) for run in ("first", "windows/baseline/seed-0"))
    assert first["eval_loss"] == again["eval_loss"]
    assert (tmp_path / "runs/windows/report.html").exists()
    assert "local" in (tmp_path / "windows.md").read_text("utf-8")


@pytest.mark.slow
def test_the_readmes_python_runs(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert list(treadle.Metrics("runs/python")["loss"])[-1] == 20 and capsys.readouterr().out
