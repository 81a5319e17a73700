"""What only a real GPU can show. Each run is a process of its own, on the first GPU."""

import json
import math

import pytest

import treadle

pytestmark = pytest.mark.gpu
SMALL = ["steps=20", "log_every=1", "model.init_std=0.02", "optim.name=adamw", "optim.lr=1e-3", "seq_len=128"]


@pytest.fixture
def train(cli, gpu_environment, tmp_path):
    def losses(name, *arguments):
        cli(
            "train",
            *SMALL,
            *arguments,
            "--out",
            tmp_path / name,
            env=gpu_environment | {"CUDA_VISIBLE_DEVICES": "0"},
        )
        found = list(treadle.Metrics(tmp_path / name)["loss"].values())
        assert all(map(math.isfinite, found))
        return found

    return losses


def test_fp32_on_a_gpu_is_fp32(train, tmp_path):
    assert train("gpu", "precision=fp32") == pytest.approx(train("cpu", "--devices", 1), abs=1e-4)
    attempt = json.loads((tmp_path / "gpu" / "attempts" / "1" / "attempt.json").read_text())
    assert attempt["ranks"][0]["device_kind"] != "cpu"


@pytest.mark.parametrize("more", [[], ["data.pack=true", "model.remat=light", "model.scan=true"]], ids=str)
def test_cudnn_attention_follows_plain_attention(train, more):
    fused, plain = (train(kernel, f"model.attention={kernel}", *more) for kernel in ("cudnn", "xla"))
    assert fused == pytest.approx(plain, abs=0.02)


def test_fp8_and_offloading_follow_bf16(train):
    narrow = train("fp8", "model.fp8=true", "model.remat=offload", "model.scan=true")
    assert narrow == pytest.approx(train("bf16"), abs=0.05)


def test_a_deterministic_run_resumes_bit_for_bit_on_either_feed(train):
    train("broken", "deterministic=true", "--stop-at", 7)
    assert train("broken", "deterministic=true", "data.feed=numpy") == train("whole", "deterministic=true")
