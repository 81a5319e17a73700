import dataclasses
import importlib.util

import pytest
from hypothesis import given
from hypothesis import strategies as st

from treadle.errors import InputError
from treadle.parallel.compiled.clusters import CLUSTERS, cluster_devices, cluster_with, load_cluster, to_toml

TEXT = '# Our cluster, 4 × H200\ngpu = "H200"\ngpus_per_node = 4\nnetwork_gb_per_s = 12.5\n'


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_a_description_takes_what_it_leaves_out_from_its_gpu_however_it_is_saved(tmp_path, encoding, newline):
    (tmp_path / "ours.toml").write_text(TEXT, encoding=encoding, newline=newline)
    found = load_cluster(tmp_path / "ours.toml")
    assert found == dataclasses.replace(
        CLUSTERS["dgx-h200"], name="ours", gpus_per_node=4, network_gb_per_s=12.5
    )


@given(name=st.text(st.characters(categories=["L", "N", "P", "S", "Zs"])), speed=st.floats(1e-9, 1e9))
def test_a_written_description_reads_back(tmp_path_factory, name, speed):
    cluster = dataclasses.replace(CLUSTERS["dgx-b200"], name=name, nvlink_gb_per_s=speed)
    path = tmp_path_factory.getbasetemp() / "written.toml"
    path.write_text(to_toml(cluster), encoding="utf-8")
    assert load_cluster(path) == cluster


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "must name a known GPU"),
        ("gpu = h100", "not valid TOML"),
        ('gpu = "h100"\ngpus_per_nod = 4', "Did you mean gpus_per_node"),
        ('gpu = "h100"\ngpus_per_node = 2.5', "whole number"),
        ('gpu = "h100"\nmemory_gib = "80GB"', "number above 0"),
        ('gpu = "h100"\nnetwork_gb_per_s = nan', "number above 0"),
        ('gpu = "h100"\nmatmul_tflops = 2000', "above peak"),
        ('format = 2\ngpu = "h100"', "Upgrade"),
    ],
)
def test_a_bad_description_names_its_fault(tmp_path, text, message):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(InputError, match=message):
        load_cluster(tmp_path / "bad.toml")


def test_an_unknown_cluster_suggests_the_nearest():
    with pytest.raises(InputError, match="Did you mean dgx-h100"):
        load_cluster("dgx_h100")


def test_real_gpus_are_known_by_their_names():
    kinds = [
        "NVIDIA A100-SXM4-80GB",
        "NVIDIA H100 80GB HBM3",
        "NVIDIA H200",
        "NVIDIA B200",
        "NVIDIA GB200",
        "NVIDIA RTX A1000",
    ]
    assert list(map(cluster_with, kinds)) == [*CLUSTERS.values(), None]


def test_a_missing_compiler_gives_the_install_command(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(InputError, match=r'pip install "\.\[plan\]"'):
        cluster_devices("dgx-h100", 1)
