"""Edits that change what code computes are noticed, and no others."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from treadle import imports
from treadle.code.digests import digests, edited

HELPERS = """
def shift(x):
    return x + 1

def unused(x):
    return x
"""
LATE = "def late(x):\n    return 3 * x\n"
MAIN = '''
import functools, os, re, time
from dataclasses import dataclass
import jax, numpy as np, optax
from jax.nn import gelu as activation
import HELPERS

HERE = os.path.dirname(__file__)
SCALE = 0.5
TABLE = np.arange(4)
WORD = re.compile("a+")
WAYS = {"up": lambda x: x + 1,
        "down": lambda x: x - 1}
RATE = optax.linear_schedule(1.0, 0.25, 10)
CACHE = {"first": 19}
CALLS = 0
BEGAN = time.time()
DRAWS = np.random.default_rng(23)
INNER = optax.scale(0.125)
KINDS = {}

def register(function):
    KINDS[function.__name__] = function

@register
def listed():
    return 29

@jax.custom_vjp
def rounded(x):
    return x

rounded.defvjp(lambda x: (x, None), lambda _, g: (g * 31,))

@functools.singledispatch
def by_type(x, _seen=[]):
    _seen.append(x)

@by_type.register(int)
def of_int(x):
    return 37 * of_int.more

of_int.more = 41

def others():
    return BEGAN, DRAWS.random(), INNER.update(1.0, ()), register, rounded, by_type("")

@jax.jit
def squash(x):
    return x / 7

def times(n):
    return lambda x: n * x

double = times(2)

class Base:
    gain = 1.5

    @property
    def offset(self):
        return 11

class Tally:
    def __init__(self, step):
        self.step, self.seen = step, []

    def __call__(self, x):
        self.seen.append(x)
        return x + self.step

tally = Tally(13)

@dataclass(frozen=True)
class Part(Base):
    """Its words."""

    width: int = 8

    def build(self, x: int, by=17):
        from LATE import late
        global CALLS
        CALLS += len(others())
        CACHE[x] = HERE  # A remark.
        x = activation(HELPERS.shift(x) * SCALE + TABLE[1] + RATE(1) + len(WORD.pattern))
        return f"{late(tally(double(squash(WAYS['up'](x)))))} {by:>{self.width}}"
'''


@pytest.fixture
def written(tmp_path, monkeypatch):
    """Writes the three files to a new folder, with one edit, and imports the main one."""
    monkeypatch.setattr(imports, "named_files", {})
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setattr(sys, "path", list(sys.path))
    path = list(sys.path)

    def write(old="", new=""):
        folder = tmp_path / str(len(list(tmp_path.iterdir())))
        folder.mkdir()
        files = {"HELPERS": HELPERS, "LATE": LATE, f"main{folder.name}": MAIN}
        assert not old or "".join(files.values()).count(old) == 1
        for name, text in files.items():
            (folder / f"{name}.py").write_text(text.replace(old, new) if old else text)
            monkeypatch.delitem(sys.modules, name, raising=False)
        sys.path[:] = path
        return imports.import_file(folder / f"main{folder.name}.py")

    return write


@pytest.mark.parametrize(
    ("old", "new", "name"),
    [
        ("return x + 1\n", "return x + 2\n", "shift"),
        ("3 * x", "4 * x", "LATE.py"),
        ("0.5", "0.6", "SCALE"),
        ("arange(4)", "arange(1, 5)", "TABLE"),
        ("a+", "b+", "WORD"),
        ("x + 1,", "x * 1,", "WAYS"),
        ("0.25", "0.3", "RATE"),
        ("x / 7", "x / 8", "squash"),
        ("times(2)", "times(3)", "double"),
        ("1.5", "2.5", "Base"),
        ("return 11", "return 12", "Base.offset"),
        ("Tally(13)", "Tally(14)", "tally"),
        ("by=17", "by=18", "Part.build"),
        ("19", "20", "CACHE as it starts"),
        ("23", "24", "DRAWS as it starts"),
        ("0.125", "0.126", "INNER"),
        ("29", "30", "listed"),
        ("31", "32", "rounded"),
        ("37", "38", "of_int"),
        ("41", "42", "of_int"),
        ("gelu as", "silu as", None),
    ],
)
def test_an_edit_is_noticed_wherever_it_is(written, old, new, name):
    changed = edited(digests(written().Part), digests(written(old, new).Part))
    assert changed == [name] if name else changed


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("", ""),
        ("# A remark.", "# Another,\n\n        # and longer."),
        ("Its words.", "Other words."),
        ("x: int, by", "x: float, by"),
        ("width: int = 8", "width: int = 9"),  # The config holds that.
        ("unused(x):\n    return x", "unused(x):\n    return -x"),
        ("return 3 * x", "return (3 * x)  # Three times."),
    ],
)
def test_a_comment_a_moved_file_and_code_that_is_not_used_are_no_edit(written, old, new):
    assert digests(written().Part) == digests(written(old, new).Part)


def test_what_the_code_itself_changes_as_it_runs_is_no_edit(written):
    main = written()
    before = digests(main.Part)
    assert "LATE" not in sys.modules
    main.Part().build(1)
    assert main.CACHE and main.CALLS and main.tally.seen
    assert digests(main.Part) == before


def test_a_file_that_was_edited_after_it_ran_does_not_pass_for_the_new_code(written):
    stale = written("by=17", "by=19")
    Path(stale.__file__).write_text(MAIN.replace("by=17", "by=19").replace("* SCALE", "/ SCALE"))
    main = written("* SCALE", "/ SCALE")
    main.Part.build.__defaults__ = (19,)
    assert edited(digests(stale.Part), digests(main.Part)) == ["Part.build"]


@pytest.mark.slow
def test_a_cell_and_another_python_give_the_digests_of_the_file(written, tmp_path):
    from IPython.core.interactiveshell import InteractiveShell

    main, shell = written(), InteractiveShell()
    shell.user_ns["__file__"] = main.__file__
    shell.run_cell(MAIN, store_history=True).raise_error()
    assert digests(shell.user_ns["Part"]) == digests(main.Part)

    plain = tmp_path / "plain.py"
    plain.write_text(
        "N = {1, 'a'}\ndef f(x, *, y=1.5):\n    return [f'{x!r:>{y}}{n}' for n in N if n in {2, 'b'}]\n"
    )
    script = (
        f"import sys, json; sys.path[:0] = {[str(tmp_path), str(Path(imports.__file__).parents[1])]}\n"
        "import plain; from treadle.code.digests import digests; print(json.dumps(digests(plain.f)))"
    )
    there = subprocess.run(
        [os.environ.get("TREADLE_REFERENCE_PYTHON", sys.executable), "-c", script],
        capture_output=True,
        text=True,
        check=True,
    )
    assert json.loads(there.stdout) == digests(imports.import_file(plain).f)
