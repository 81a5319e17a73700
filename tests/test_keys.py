"""What a key declares about itself decides what a resume lets change."""

from dataclasses import dataclass, replace
from typing import Annotated, Any

import pytest

import treadle
from treadle import keys
from treadle.research.loop.changes import differences


@dataclass(frozen=True)
class Layered(treadle.ModelConfig):
    scan: bool = True
    chunk: Annotated[int, treadle.FREE] | None = 8
    depth: int = 1
    variants: Annotated[tuple[dict[str, Any], ...], keys.OPTIONS] = ({"window": 4},)


@dataclass(frozen=True)
class Unrelated:
    vocab_size: int | None = None
    attention: str = "linear"

    def build(self, rngs): ...


def changed(before, changes):
    return list(differences(before.to_dict(), before.override(changes).to_dict()))


def test_a_mark_frees_a_key_or_a_whole_section():
    free = {
        "mesh.fsdp": 2,
        "model.scan": "true",
        "profile": "1,2",
        "data.train": "a",
        "data.validation.b": "b",
    }
    assert changed(treadle.Config(), free | {"seed": 1, "data.pack": True}) == ["seed", "data.pack"]


def test_a_mixtures_paths_are_free_and_its_weights_are_not():
    mixed = treadle.Config().override({"data.train.a.path": "a"})
    assert changed(mixed, {"data.train.a": {"path": "b", "weight": 2}}) == ["data.train.a.weight"]


def test_a_subclass_keeps_its_parents_marks_and_adds_its_own():
    config = replace(treadle.Config(), model=Layered())
    assert changed(config, {"model": {"scan": False, "chunk": 4, "depth": 2}}) == ["model.depth"]
    assert "scan" in keys.marked(Layered, treadle.RUNNING)


def test_options_for_one_layer_have_the_marks_of_the_models_keys():
    config = replace(treadle.Config(), model=Layered())
    assert changed(config, {"model.variants": [{"window": 4, "remat": "full"}]}) == []
    assert changed(config, {"model.variants": [{"window": 8}]}) == ["model.variants"]


def test_a_key_is_not_free_for_sharing_a_name_with_one_of_ours():
    config = replace(treadle.Config(), model=Unrelated())
    assert changed(config, {"model.attention": "softmax"}) == ["model.attention"]


def test_a_marked_section_is_still_a_section():
    with pytest.raises(treadle.InputError, match=r"mesh is a section"):
        treadle.Config().override({"mesh": 2})
