"""The docs' commands, keys and links are the product's."""

import re
import runpy
import shlex
from pathlib import Path

import pytest
import typer

import treadle
from treadle.cli import application
from treadle.experiments.recipes import RECIPES
from treadle.research.sections import flatten

ROOT = Path(__file__).parent.parent
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def commands():
    for page in PAGES:
        for block in re.findall(r"```sh\n(.*?)```", page.read_text(), re.DOTALL):
            for line in re.findall(r"^treadle .*", block.replace("\\\n", " "), re.MULTILINE):
                yield shlex.split(re.split(r" [|>&]", line)[0], comments=True)[1:]


@pytest.mark.parametrize("words", list(commands()), ids=" ".join)
def test_every_command_parses(words):
    command, (*rest,) = typer.main.get_command(application("treadle.cli", "")), words
    while hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    parsed = command.make_context("treadle", rest).params
    if words[0] in ("train", "plan"):
        changes = dict(each.split("=", 1) for each in parsed["arguments"] or () if "=" in each)
        assert treadle.recipe("tiny").override(changes)


def test_the_tables_of_keys_are_current_and_have_each_key_once():
    pages = runpy.run_path(str(ROOT / "docs/key_tables.py"))["current_pages"]()
    assert [page.name for page, text in pages.items() if page.read_text("utf-8") != text] == [], (
        "run make docs"
    )
    listed = re.findall(r"^\| `(\S+)` \|[^|]*\| (?:free)? \|", "".join(pages.values()), re.MULTILINE)
    assert [key for key in flatten(treadle.Config().to_dict()) if listed.count(key) != 1] == []


def test_every_recipe_is_documented():
    text = (ROOT / "docs/config.md").read_text("utf-8")
    assert [name for name in RECIPES if f"| `{name}` |" not in text] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists(), file
        headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else []
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings
        ]


@pytest.mark.slow
def test_the_readmes_python_runs(tmp_path, monkeypatch, capsys):
    (example,) = re.findall(r"```python\n(.*?)```", PAGES[0].read_text(), re.DOTALL)
    monkeypatch.chdir(tmp_path)
    exec(example, {})
    assert list(treadle.Metrics("runs/python")["loss"])[-1] == 20 and capsys.readouterr().out
