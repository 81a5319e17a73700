"""Scoring and generating with weights that are being trained, and in several processes."""

import json

import jax
import models
import pytest

import treadle

pytestmark = pytest.mark.slow
PAIRS = [(models.TEXT[:50], choice) for choice in (" the loom", " takes", " threads")]


def test_a_run_that_samples_and_scores_compiles_once_and_trains_as_one_that_does_not(
    tmp_path, capsys, caplog
):
    (tmp_path / "text.txt").write_text(models.TEXT)
    sizes = {"steps": 4, "batch_size": 4, "seq_len": 64, "log_every": 1, "mesh.fsdp": 2}
    model = {"layers": 1, "width": 32, "init_std": 0.2}
    data = {"train": str(tmp_path / "text.txt"), "feed": "numpy", "holdout": 0}
    config = treadle.recipe("tiny").override(sizes | {"model": model, "data": data})
    samples = {"prompts": ["Row", "[b]\x1b"], "every": 2, "max_tokens": 6}
    with models.devices(2):
        with treadle.Trainer(config, tmp_path / "plain") as plain:
            plain.train()
        with treadle.Trainer(config.override({"samples": samples}), tmp_path / "run") as trainer:
            trainer.train(2)
            early = trainer.lm.score(PAIRS)
            trainer.train()
            with jax.log_compiles():
                late, texts = trainer.lm.score(PAIRS), trainer.lm.generate(samples["prompts"], max_tokens=6)
                trainer.lm.generate(samples["prompts"], max_tokens=5, temperature=0.3, top_k=4, seed=9)
                assert "Compiling" not in caplog.text
                jax.jit(lambda x: x + 1)(1)
                assert "Compiling" in caplog.text
        assert treadle.load(tmp_path / "run").score(PAIRS) == [
            (pytest.approx(a, abs=1e-4), b) for a, b in late
        ]
    assert early != late and trainer.metrics["loss"] == plain.metrics["loss"]
    assert sorted(each.name for each in (tmp_path / "run" / "samples").iterdir()) == ["2.json", "4.json"]
    logged = json.loads((tmp_path / "run" / "samples" / "4.json").read_text())["samples"]
    assert [each["completion"] for each in logged] == texts
    assert "Sample 1 at step 2:\n  [b]\\x1b" in capsys.readouterr().err
    assert any(b"samples/0" in each.read_bytes() for each in (tmp_path / "run" / "tensorboard").iterdir())


def test_two_processes_share_the_prompts_and_write_what_one_device_does(tmp_path, cli):
    folder, prompts = models.write_model(tmp_path), ["The weaver", "W"]
    options = {"max_tokens": 12, "stop": "e", "samples": 2, "seed": 3}
    flags = [part for key, value in options.items() for part in (f"--{key.replace('_', '-')}", value)]
    flags += [part for each in prompts for part in ("--prompt", each)]
    done = cli(
        "launch", "--processes", 2, "--devices", 1, "--", "sample", folder, *flags, "--json", "--logprobs"
    )
    expected = [each for own in treadle.load(folder).sample(prompts, **options) for each in own]
    for found, each in zip(json.loads(done.stdout)["samples"], expected, strict=True):
        assert (found["completion"], found["tokens"], found["finish"]) == (
            each.text,
            each.tokens,
            each.finish,
        )
        assert found["log_probabilities"] == pytest.approx(each.log_probabilities, abs=1e-4)
