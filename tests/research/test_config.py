import inspect
import json
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.migrations import upgraded
from treadle.research.config.run import load_config, parse_overrides, stored_form, unstored
from treadle.research.config.sections import flatten
from treadle.research.training.layout import fit_layout

TINY = treadle.recipe("tiny")


@dataclass(frozen=True)
class Lion:
    lr: float = 1e-4
    b1: float = 0.9

    def build(self, weights):
        raise AssertionError("a config is read without building anything")


def stored(config, folder, **changes):
    (folder / "config.json").write_text(
        json.dumps(stored_form(config, fit_layout(config, 1, "cpu")) | changes)
    )
    return folder / "config.json"


@pytest.mark.parametrize(
    ("argument", "value"),
    [
        ("optim.lr=3e-3", 0.003),
        ("optim.lr=1", 1.0),
        ("steps=1e4", 10_000),
        ("steps=10_000", 10_000),
        ("model.scan=True", True),
        ("model.remat=none", "none"),
        ("microbatches=None", None),
        ("precision=auto", "auto"),
        ("profile=10,12", [10, 12]),
        ("data.train=2024", "2024"),
        ("data.train=lr=1,2.txt", "lr=1,2.txt"),
        ("model.rope_scaling.factor=32", 32),
        ("data.validation.code=a.txt", "a.txt"),
    ],
)
def test_an_override_is_read_as_its_keys_type(argument, value):
    config = TINY.override(parse_overrides([argument]))
    assert flatten(config.to_dict())[argument.split("=")[0]] == value


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"optim.lrr": 1}, r"Unknown key optim\.lrr\. Did you mean optim\.lr\?"),
        ({"lr": 1}, r"Did you mean optim\.lr\?"),
        ({"modle.layers": 1}, r"Did you mean model\.layers\?"),
        ({"steps": "many"}, "steps cannot be 'many'.*integer"),
        ({"steps": 1.5}, "steps cannot be 1.5"),
        ({"steps": True}, "steps cannot be True"),
        ({"steps": 0}, "greater than 0"),
        ({"steps.x": 1}, "steps cannot be"),
        ({"optim.lr": "nan"}, "optim.lr cannot be 'nan'"),
        ({"optim.name": "sgd"}, "'adamw' or 'muon'"),
        ({"optim": "muon"}, r"optim is a section.*optim\.name"),
        ({"model.heads": 3}, "model.heads=2 or model.heads=4"),
        ({"model.learned_positions": 8}, "seq_len=64 exceeds"),
        ({"model.block": "mine"}, "model.block must be"),
        ({"model.block": Lion}, "model.block must be an instance"),
        ({"optim": Lion}, "optim is a section"),
        ({"optim.type": 3}, "optim.type cannot be 3"),
        ({"batch_size": "1e12"}, "batch_size cannot be .*16777216"),
        ({"batch_size": 2**20, "seq_len": 2**20}, "tokens that a batch can hold"),
        ({"data.train": "a", "data.train.web.path": "b"}, "both set"),
        ({"data.validation.web": "b", "data.validation": "a"}, "both set"),
        ({"data.train.web.path": "b", "data.train": {"code": {"path": "a"}}}, "both set"),
        ({"data.train.web.weight": 2}, "data.train.web is incomplete.*path"),
    ],
    ids=str,
)
def test_a_bad_override_names_its_cause_and_fix(changes, message):
    with pytest.raises(treadle.InputError, match=message):
        TINY.override(changes)


@pytest.mark.parametrize(
    "key", [key for key in flatten(TINY.to_dict()) if key.startswith(("model.", "mesh."))]
)
def test_no_size_is_without_a_limit(key):
    try:
        value = flatten(TINY.override({key: 10**18 + 1}).to_dict())[key]
    except treadle.InputError as error:
        assert key in str(error)
    else:
        assert isinstance(value, float)


def test_naming_parts_of_a_mixture_says_that_the_recipes_path_is_dropped(capsys):
    single = TINY.override({"data.train": "a.txt"})
    single.override({"data.train.a.path": "a.txt", "data.train.b.path": "b.txt"})
    assert not capsys.readouterr().err
    single.override({"data.train.b.path": "b.txt"})
    assert "data.train was a.txt" in capsys.readouterr().err


def test_a_section_in_a_pattern_is_stored_plainly_and_opens_where_a_release_named_its_class():
    config = treadle.recipe("tiny").override(
        {"model.pattern": [{"mixer": "delta", "delta": {"taps": 2}}, {}]}
    )
    stored = config.to_dict()
    assert not config.own_parts() and unstored(stored) == config
    stored["model"]["pattern"][0]["delta"]["type"] = "treadle.research.model.parts:Delta"
    assert unstored(upgraded(stored)) == config


def test_a_new_key_moves_no_released_argument():
    assert list(inspect.signature(treadle.ModelConfig).parameters).index("prefix") == 30
    with pytest.raises(TypeError, match="positional"):
        treadle.Config(100)


def test_numpy_numbers_paths_and_dictionaries_are_taken_as_meant():
    config = TINY.override({"seed": np.int64(3), "data.train": Path("none"), "model": {"layers": 2}})
    assert (config.seed, config.data.train, config.model.layers) == (3, "none", 2)
    assert config.model.qk_norm == TINY.model.qk_norm


@pytest.mark.parametrize("kind", [Lion, f"{__name__}:Lion"], ids=["class", "name"])
def test_a_sections_keys_hold_before_or_after_its_type_and_the_recipes_do_not(kind):
    for changes in (
        {"optim.b1": 0.5, "optim.type": kind},
        {"optim.type": kind, "optim.b1": 0.5},
        {"optim": {"name": "adamw", "b1": 0.5, "type": kind}},
    ):
        assert TINY.override(changes).optim == Lion(b1=0.5)


@given(st.sampled_from(sorted(flatten(TINY.to_dict()))), st.text(max_size=8) | st.floats().map(repr))
def test_any_text_for_any_key_is_refused_in_words_or_survives_storage(tmp_path_factory, key, text):
    try:
        config = TINY.override({"precision": "fp32", key: text})
        path = stored(config, tmp_path_factory.mktemp("run"))
    except treadle.InputError as error:
        assert key.rpartition(".")[2] in str(error)
    else:
        assert load_config(path) == config


def test_a_stored_config_holds_what_was_derived_and_reopens_it_for_other_hardware(tmp_path):
    config = TINY.override(
        {"data.train": {"web": {"path": "w", "weight": {0: 1, 50: 2}}}, "optim": Lion(b1=0.8)}
    )
    path = stored(config, tmp_path)
    assert json.loads(path.read_text())["mesh"]["data"] == 1
    assert treadle.recipe(path) == config.override({"precision": "fp32"})


def test_an_edited_config_may_spell_a_whole_number_as_a_float_and_list_nothing_as_derived(tmp_path):
    config = load_config(stored(TINY, tmp_path, steps=1e4, derived=None))
    assert (config.steps, config.mesh.data) == (10_000, 1)


def test_a_newer_format_is_refused_by_name(tmp_path):
    with pytest.raises(treadle.InputError, match=r"format 3.*Upgrade"):
        load_config(stored(TINY, tmp_path, format=3))


@pytest.mark.parametrize("name", ["this:Model", "subprocess:Popen"])
def test_opening_a_run_imports_nothing_and_builds_only_configs(tmp_path, name):
    with pytest.raises(treadle.InputError, match="--code"):
        load_config(stored(TINY, tmp_path, model={"type": name}))
    assert "this" not in sys.modules


@pytest.mark.parametrize(
    ("arguments", "status"), [(["--help"], 0), (["--version"], 0), (["train", "stepz=3"], 2)], ids=str
)
def test_help_and_config_errors_import_nothing_heavy(arguments, status):
    command = [sys.executable, "-X", "importtime", "-m", "treadle", *arguments]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert done.returncode == status and "typer" in imported
    assert not imported & {"jax", "flax", "orbax", "matplotlib", "pyarrow", "scipy", "nvidia.dali"}


@pytest.mark.parametrize("key", ["data.train", "data.validation", "data.text_field", "init_from", "wandb"])
def test_auto_is_text_where_a_key_takes_text(key):
    assert flatten(TINY.override({key: "auto"}).to_dict())[key] == "auto"


def test_auto_leaves_a_derived_key_open_and_turns_nothing_off():
    assert TINY.override({"microbatches": 2}).override({"microbatches": "auto"}).microbatches is None
    for key in ("optim.ema", "rewind", "model.window"):
        with pytest.raises(treadle.InputError, match=f"{key} cannot be 'auto'"):
            TINY.override({key: "auto"})


def test_none_is_refused_where_it_is_also_a_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert TINY.override({"data.train": "none"}).data.train is None
    (tmp_path / "none").mkdir()
    with pytest.raises(treadle.InputError, match=r"write \./none\. For no value, write null"):
        TINY.override({"data.train": "none"})
    assert TINY.override({"data.train": "null"}).data.train is None


def test_none_is_the_choice_of_that_name_where_a_key_has_one():
    @dataclass(frozen=True)
    class Clipped(treadle.OptimConfig):
        clip: Literal["none", "each"] | None = None

    assert TINY.override({"optim": Clipped()}).override({"optim.clip": "none"}).optim.clip == "none"
