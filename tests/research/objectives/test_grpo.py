"""Whole GRPO runs. The prompts, rewards and config are tested in test_rollouts.py."""

import json
import signal
import sys
from pathlib import Path

import jax
import jobs
import models
import pytest
import reference
import rollouts
import small

import treadle
from treadle.experiments.plan.planner import plan
from treadle.research.inference.prompts import text_after
from treadle.research.objectives.grpo.loss import advantages
from treadle.research.runs.index import saved_steps
from treadle.research.training.program import Program

pytestmark = pytest.mark.slow
SETTINGS = rollouts.REUSED | {"objective.beta": 0.1}


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return rollouts.prepare(tmp_path_factory.mktemp("grpo"))


@pytest.fixture(scope="module")
def whole(files, tmp_path_factory):
    """A run on one device that nothing interrupted."""
    config = rollouts.config(files, SETTINGS | {"checkpoint.keep_every": 3})
    with models.devices(1), treadle.Trainer(config, tmp_path_factory.mktemp("whole")) as trainer:
        trainer.train()
    return trainer.path


def test_loss_and_gradients_match_trls(files, tmp_path):
    def shifted(tensors):
        tensors["lm_head.weight"] *= 1.2

    other = models.write_model(tmp_path / "other", rollouts.MODEL, edit=shifted)
    ours = {"iterations": 2, "epsilon": 0.02, "epsilon_high": 0.03, "beta": 0.1, "reference": str(other)}
    theirs = {"num_iterations": 2, "epsilon": 0.02, "epsilon_high": 0.03, "beta": 0.1}
    theirs |= {"num_generations": 4, "max_completion_length": 7, "temperature": 0.8}
    cases = {
        "dapo": ({}, {}),
        "grpo": ({"unbiased_kl": False}, {"use_bias_correction_kl": False}),
        "dr_grpo": ({"iterations": 1, "beta": 0}, {"num_iterations": 1, "beta": 0, "scale_rewards": "none"}),
    }
    config = rollouts.config(files).override({"objective": ours})
    with models.devices(1), treadle.Trainer(config, tmp_path / "run") as trainer:
        trainer.train(1)
        trainer.lm.export(tmp_path / "new")
        batch, weights, tokenizer = trainer.batch(), trainer.state["weights"], trainer.tokenizer
    job = {"records": [], "completions": [], "texts": []}
    for inputs, targets, mask in zip(batch["inputs"], batch["targets"], batch["weights"], strict=True):
        prompt, new = inputs[: mask.argmax() + 1].tolist(), targets[mask > 0].tolist()
        number = int(tokenizer.decode(prompt).strip("ab:"))
        job["records"].append(
            {"prompt": tokenizer.decode(prompt), "below": "mz"[number % 2], "number": number}
        )
        job["completions"].append(new)
        job["texts"].append(text_after(prompt, new[: len(new) - (200 <= new[-1] < 240)], tokenizer))
    assert len(set(map(len, job["completions"]))) > 2
    job |= {"old": files["init_from"], "new": str(tmp_path / "new"), "reference": str(other)}
    job["rewards"] = files["objective.rewards"].partition(":")[0]
    job["cases"] = {name: theirs | {"loss_type": name} | each for name, (_, each) in cases.items()}
    (tmp_path / "job.json").write_text(json.dumps(job))
    script = Path(rollouts.__file__).with_name("reference_grpo.py")
    reference.reference(
        "import contextlib, runpy\n"
        f"with contextlib.redirect_stdout(sys.stderr): runpy.run_path({str(script)!r})\nprint(0)",
        str(tmp_path),
    )

    for name, expected in json.loads((tmp_path / "results.json").read_text()).items():
        config = trainer.config.override({"objective": cases[name][0] | {"normalize": name}})
        frozen = dict.fromkeys(config.objective.models(), config.model)
        program = Program(config, jax.devices()[:1], frozen=frozen)
        program.frozen = {each: trainer.program.frozen[each] for each in frozen}
        own = batch | {"advantages": advantages(batch["reward"].reshape(-1, 4), config.objective).ravel()}
        with program.network.tracing():
            metrics, found = jax.jit(program._gradients)(
                weights, program.frozen, own, program._settings(1)[0]
            )
        assert {each: float(metrics[each]) for each in expected} == pytest.approx(
            expected, rel=1e-4, abs=1e-6
        )
        assert (0.05 < expected["clipped"] < 0.95) == (name != "dr_grpo")
        with models.devices(1):
            gradients = treadle.load(tmp_path / name).weights
        assert max(small.relative_error(found[each], x) for each, x in gradients.items()) < 1e-4


def test_a_run_logs_rewards_and_completions_and_clips_only_old_rollouts(whole):
    metrics = treadle.Metrics(whole)
    clipped, rewards = list(metrics["clipped"].values()), list(metrics["reward"].values())
    assert clipped[0] == clipped[4] == 0 < min(clipped[2:4] + clipped[6:])
    assert rewards[:2] == rewards[2:4] != rewards[4:6] == rewards[6:]
    assert rewards[0] == pytest.approx(metrics["reward/low"][1] + metrics["reward/short"][1] / 2)
    assert metrics["kl"][1] == pytest.approx(0, abs=1e-9) and metrics["kl"][8] > 1e-5
    assert metrics["eval_loss"] == {step: -metrics["eval_reward"][step] for step in (4, 8)}
    assert sorted(each.name for each in (whole / "completions").iterdir()) == ["1.json", "5.json"]
    group = json.loads((whole / "completions/5.json").read_text())["samples"]
    assert len({each["prompt"] for each in group}) == 1 and len({each["completion"] for each in group}) > 1
    assert [each["reward/short"] for each in group] == [len(each["completion"]) < 4 for each in group]


@pytest.mark.soak
def test_two_processes_with_microbatches_give_the_same_run_through_a_bad_reward_and_a_kill(
    files, whole, tmp_path
):
    """Step 7 uses rollouts that were written before step 5. One process finishes the run."""
    record = json.loads((whole / "completions/5.json").read_text())["samples"][0]["record"]
    keys = rollouts.SETTINGS | files | SETTINGS | {"checkpoint.every": 3, "eval.every": 0}
    keys |= {"mesh.fsdp": 2, "microbatches": 2}
    code = f"""
        import treadle
        class Kill(treadle.Callback):
            def on_step(self, trainer):
                if trainer.step == 8:
                    trainer.attempt.checkpoints.wait()
                    group.barrier()
                    os.kill(os.getpid(), signal.SIGKILL)
        trainer = treadle.Trainer(treadle.recipe("grpo").override({keys!r}), "run", callbacks=[Kill()])
        if rank:
            os.environ["FAIL"] = "{int(record.rpartition(" ")[2]) - 1}"
        try:
            trainer.train()
        except treadle.InputError as error:
            print(error, flush=True)
        os.environ.pop("FAIL", None)
        trainer.train()
    """
    for rank in jobs.run_ranks(code, cwd=tmp_path):
        assert f"low raised KeyError: 'no such answer' (rewards.py, line 7) for the record at {record}," in (
            rank.stdout
        ), rank.stderr
        assert "Step 4 is saved" in rank.stdout
        assert rank.returncode in (-signal.SIGKILL, 1)  # One may hear of the other's death first.
    assert saved_steps(tmp_path / "run")[-1] == 6
    with models.devices(1), treadle.Trainer(rollouts.config(files, SETTINGS), tmp_path / "run") as trainer:
        trainer.train()
    expected = [row for row in rollouts.numbers(whole) if "loss" in row or row["step"] == 8]
    assert len(expected) == 9 and len({row.get("length") for row in expected}) > 3
    assert rollouts.numbers(tmp_path / "run") == [pytest.approx(row, rel=1e-4, abs=1e-5) for row in expected]


def test_a_branch_between_two_uses_of_the_rollouts_repeats_the_trunk_exactly(whole, tmp_path):
    with models.devices(1), treadle.branch(whole / "checkpoints/3", out=tmp_path) as trainer:
        trainer.train()
        with pytest.raises(treadle.InputError, match="cannot be read again"):
            trainer.batch(2)
    assert rollouts.numbers(tmp_path) == rollouts.numbers(whole)


def test_what_kept_rollouts_rule_out_is_refused(files, tmp_path):
    for changes in ({"rewind.times": 1}, {"batch_size": {0: 8, 4: 16}}, {"skip_batches": {3: 1}}):
        with models.devices(1), pytest.raises(treadle.InputError, match="keeps its rollouts"):
            treadle.Trainer(rollouts.config(files, SETTINGS | changes), tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="XLA's GPU compiler is built for Linux only")
def test_a_plan_counts_the_cache_of_the_rollouts(files):
    config = rollouts.config(files, SETTINGS | {"objective.cache_tokens": 2**24, "precision": "bf16"})
    found = plan(config, "dgx-h100", 1)
    cache = 2**24 * 2 * 2 * 8 * 2  # Keys and values, of two heads of eight, in bf16.
    assert cache <= found.evaluation_bytes < 1.2 * cache and "leave out rollouts" in repr(found)
