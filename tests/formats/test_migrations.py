"""A stored config that lacks a key stands for what its release did. A new one takes today's default."""

import json

import pytest

import treadle
from treadle import migrations
from treadle.experiments.ablation.folder import SweepFolder
from treadle.research.config.run import stored_form
from treadle.research.config.sections import flatten
from treadle.research.loop.resume import with_stored_choices
from treadle.research.loop.trunk import open_trunk
from treadle.research.runs.folder import RunFolder

OPTIONAL = {
    "rewind": {"rewind.times": 2},
    "model.longrope": {"model.longrope": {"short": [1] * 16, "long": [2] * 16}},
}
ROWS = [(OPTIONAL.get(key.rpartition(".")[0], {}), key, value) for key, value in migrations.ADDED.items()] + [
    ({"objective.name": name}, f"objective.{key}", value)
    for name, keys in migrations.ADDED_TO_OBJECTIVES.items()
    for key, value in keys.items()
]
each_row = pytest.mark.parametrize(("changes", "key", "value"), ROWS, ids=[row[1] for row in ROWS])


def without(stored, key):
    name, _, rest = key.partition(".")
    if rest:
        return stored | {name: without(stored[name], rest)}
    return {each: value for each, value in stored.items() if each != name}


def write_run(folder, stored):
    (folder / "checkpoints").mkdir(parents=True, exist_ok=True)
    (folder / "config.json").write_text(json.dumps(stored))
    return RunFolder(folder)


def value_of(config, key):
    return flatten(config.to_dict())[key]


@each_row
def test_the_command_that_began_a_run_keeps_giving_it_the_released_value(changes, key, value, tmp_path):
    asked = treadle.recipe().override(changes)
    stored = without(stored_form(asked, asked), key)
    for _ in range(2):  # The first resume stores the key.
        config = with_stored_choices(asked, write_run(tmp_path, stored), extend=False)
        assert value_of(config, key) == value
        assert value_of(treadle.recipe(tmp_path / "config.json"), key) == value
        stored = stored_form(asked, config)
    assert with_stored_choices(asked, RunFolder(tmp_path / "new"), extend=False) == asked


def test_a_value_that_the_command_names_is_not_replaced(tmp_path):
    asked = treadle.recipe()
    folder = write_run(tmp_path, without(stored_form(asked, asked), "data.max_lost"))
    config = with_stored_choices(asked.override({"data.max_lost": 0.75}), folder, extend=False)
    assert config.data.max_lost == 0.75


@each_row
def test_a_branch_has_its_released_trunks_value(changes, key, value, tmp_path):
    asked = treadle.recipe().override(changes)
    stored = without(stored_form(asked, asked), key)
    write_run(tmp_path, stored)
    (tmp_path / ".saved").touch()
    record = {"format": 2, "trunk": str(tmp_path / "gone"), "step": 1, "config": stored}
    del stored["format"]
    (tmp_path / "branch.json").write_text(json.dumps(record))
    assert value_of(open_trunk(tmp_path / "gone", tmp_path).config, key) == value


@each_row
def test_a_released_sweep_keeps_the_value_and_a_new_one_does_not(changes, key, value, tmp_path):
    asked, folder = treadle.recipe().override(changes), SweepFolder(tmp_path)
    folder.register({"baseline": asked.override({key: value})}, {"baseline": {}}, [0])
    assert folder.as_begun(asked) == asked

    [entry] = json.loads((tmp_path / "sweep.json").read_text())["variants"]
    released = {"format": 1, "variants": [entry | {"config": without(entry["config"], key)}]}
    (tmp_path / "sweep.json").write_text(json.dumps(released))
    (tmp_path / "baseline" / "seed-0").mkdir(parents=True)
    for _ in range(2):
        config = folder.as_begun(asked)
        assert value_of(config, key) == value
        assert folder.as_accepted({"baseline": asked, "new": asked}) == {"baseline": config, "new": asked}
        folder.register({"baseline": config}, {"baseline": {}}, [0, 1])


def test_facts_and_sections_of_the_users_own_gain_no_keys(tmp_path, monkeypatch):
    facts = {"data": {"tokenizer": "hash"}}
    (tmp_path / "facts.json").write_text(json.dumps({"format": 2} | facts))
    assert RunFolder(tmp_path).stored_facts() == facts
    monkeypatch.setitem(migrations.ADDED, "optim.new", 1)
    own = {"optim": {"type": "mine:Lion", "lr": 1}}
    assert migrations.upgraded(own) == own
    assert migrations.upgraded({"optim": {"lr": 1}}) == {"optim": {"lr": 1, "new": 1}}
