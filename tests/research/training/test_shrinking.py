import random

import pytest

import treadle
from treadle.errors import InputError
from treadle.parallel.cluster import notes
from treadle.research.training.layout import fit_layout
from treadle.research.training.shrinking import for_hosts_left, shrunk


def config(**changes):
    settings = {"model.width": 768, "model.layers": 12, "model.mlp_width": 3072, "batch_size": 96}
    changes = {key.replace("__", "."): value for key, value in changes.items()}
    return treadle.recipe("tiny").override(settings | changes)


def axes(layout, devices):
    return {axis: n for axis, n in fit_layout(layout, devices, "gpu").mesh.sizes().items() if n > 1}


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, {"data": 16}),
        ({"mesh__data": 3, "mesh__fsdp": 8}, {"data": 2, "fsdp": 8}),
        ({"mesh__fsdp": 24}, {"fsdp": 16}),
        ({"mesh__fsdp": 6, "mesh__tensor": 2}, {"fsdp": 8, "tensor": 2}),
        ({"mesh__stage": 3, "mesh__fsdp": 8}, {"stage": 2, "fsdp": 8}),
        ({"diloco__workers": 3, "mesh__fsdp": 8}, {"data": 2, "fsdp": 8}),
        ({"mesh__expert": 24, "model__experts": 48}, {"expert": 16}),
    ],
)
def test_two_nodes_of_three_keep_the_models_axes_and_split_the_weights_as_far_as_they_can(changes, expected):
    assert axes(shrunk(config(**changes), 16, 24), 16) == expected


def test_fsdp_is_not_raised_to_a_size_that_would_leave_the_weights_whole():
    assert axes(shrunk(config(batch_size=240, mesh__fsdp=16), 40, 48), 40) == {"data": 5, "fsdp": 8}


def test_a_shrunk_layout_fits_has_no_larger_microbatch_and_changes_nothing_else():
    def tokens(layout):
        return layout.batch_size * layout.seq_len * layout.mesh.stage / layout.microbatches

    found = 0
    for seed in range(150):
        chance = random.Random(seed)
        hosts, width = chance.randint(2, 6), chance.choice([1, 2, 4])
        asked = config(
            batch_size=hosts * width * chance.choice([2, 4, 6, 60]),
            microbatches=chance.choice([None, 2]),
            mesh__fsdp=chance.choice([1, hosts]),
            mesh__context=chance.choice([1, width]),
        )
        planned, devices = hosts * width, chance.randrange(1, hosts) * width
        assert shrunk(asked, planned, planned) is asked
        if not (layout := shrunk(asked, devices, planned)):
            assert asked.batch_size % devices
            continue
        found += 1
        before, after = fit_layout(asked, planned, "gpu"), fit_layout(layout, devices, "gpu")
        assert tokens(after) / devices <= tokens(before) / planned
        others = [x.to_dict() | {"mesh": None, "microbatches": None} for x in (asked, layout)]
        assert others[0] == others[1]
    assert found > 100


def test_the_launcher_is_told_on_how_many_hosts_every_batch_of_a_ramp_divides(monkeypatch, capfd):
    ramp = config(batch_size={"0": 24, "10": 120})
    assert for_hosts_left(ramp, 5) is ramp
    monkeypatch.setenv(notes.LISTENING, "1")
    monkeypatch.setenv(notes.HOSTS, "2,5,6")
    with pytest.raises(InputError, match="fits 5 hosts"):
        for_hosts_left(ramp, 10)
    assert notes.read(capfd.readouterr().err.encode()) == {"fits": [2, 3, 4, 6]}


def test_a_run_that_cannot_shrink_says_so_at_its_first_start(monkeypatch, capfd):
    monkeypatch.setenv(notes.HOSTS, "6,8,8")
    for_hosts_left(config(batch_size=512), 64)
    assert "Give it --spares" in capfd.readouterr().err
