"""DiLoCo with the rest of a run: resumes, branches, extensions, writes, loading and several processes."""

import jax
import numpy as np
import pytest
import runs
from bigram import Bigram
from jobs import results, run_ranks

import treadle
from treadle.errors import InputError

pytestmark = pytest.mark.slow
DILOCO = {"steps": 10, "diloco": {"workers": 2, "every": 4, "parts": 2}, "schedule.warmup_steps": 2}
SMALL = DILOCO | {"model": Bigram(), "checkpoint.keep": 0, "checkpoint.every": 5, "eval.every": 1}


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return runs.write_text(tmp_path_factory.mktemp("diloco") / "text.txt")


@pytest.fixture(scope="module")
def trunk(text):
    """A finished run, and its last state."""
    return text.with_name("trunk"), runs.trained(
        treadle.Trainer(runs.config(text, SMALL), text.with_name("trunk"))
    )


def test_it_resumes_in_mid_round_bit_for_bit(text, trunk, tmp_path):
    config = runs.config(text, SMALL)
    with treadle.Trainer(config, tmp_path) as trainer:
        trainer.train(5)
    state = runs.trained(treadle.Trainer(config, tmp_path))
    jax.tree.map(np.testing.assert_array_equal, state, trunk[1])
    assert runs.losses(tmp_path) == runs.losses(trunk[0])


def test_what_is_evaluated_and_loaded_is_the_joined_model(trunk, capsys):
    scores = treadle.Metrics(trunk[0])["eval_loss"]
    assert [step for step in range(2, 11) if scores[step] != scores[step - 1]] == [2, 4, 6, 8, 10]
    for name, x in treadle.load(trunk[0]).weights.items():
        np.testing.assert_array_equal(x, trunk[1]["weights"][name])
        assert (trunk[1]["workers"][name] == x).all()
    assert "mid-round" not in capsys.readouterr().err
    treadle.load(trunk[0] / "checkpoints/5")
    assert "lacks the workers' last 1 step." in " ".join(capsys.readouterr().err.split())


def test_a_branch_from_mid_round_on_another_mesh_equals_its_config_from_the_start(trunk, tmp_path):
    changes = {"diloco.every": 3, "diloco.lr": 0.5, "steps": 12, "batch_size": 16, "mesh.fsdp": 4}
    branch = treadle.branch(trunk[0] / "checkpoints/5", changes, out=tmp_path / "branch")
    runs.trained(branch)
    runs.trained(
        treadle.Trainer(branch.config.override({"mesh.fsdp": 1, "mesh.data": 8}), tmp_path / "whole")
    )
    np.testing.assert_allclose(runs.losses(tmp_path / "branch"), runs.losses(tmp_path / "whole"), atol=1e-5)
    with pytest.raises(InputError, match=r"cannot change from step 5 on: diloco\.workers \(2 → 4\)"):
        treadle.branch(trunk[0] / "checkpoints/5", {"diloco.workers": 4}, out=tmp_path / "other")


def test_an_extension_keeps_the_join_at_the_old_end(text, tmp_path):
    config = runs.config(text, SMALL | {"steps": 5, "schedule.kind": "constant"})
    runs.trained(treadle.Trainer(config, tmp_path / "run"))
    with pytest.raises(InputError, match="steps: 5 → 9"):
        treadle.Trainer(config.override({"steps": 9}), tmp_path / "run")
    runs.trained(longer := treadle.Trainer(config.override({"steps": 9}), tmp_path / "run", extend=True))
    runs.trained(treadle.Trainer(longer.config, tmp_path / "whole"))
    assert runs.losses(tmp_path / "run") == runs.losses(tmp_path / "whole")


def test_a_weight_that_is_written_reaches_every_worker(text, tmp_path):
    with treadle.Trainer(runs.config(text, SMALL), tmp_path) as trainer:
        trainer.train(1)
        trainer.state["weights"]["out.bias"] = np.full(trainer.state["weights"]["out.bias"].shape, 7.0)
        trainer.train(0)
        assert (np.asarray(trainer.state["workers"]["out.bias"]) == 7).all()


@pytest.mark.soak
def test_a_worker_in_each_process_gives_the_losses_of_one_process(text, tmp_path, request):
    changes = DILOCO | {"diloco.precision": "bf16", "diagnostics_every": 2, "samples.prompts": ["the"]}
    code = f"""
        sys.path.append({str(request.config.rootpath / "tests/support")!r})
        import runs, treadle
        for steps in (5, None):
            with treadle.Trainer(runs.config({str(text)!r}, {changes!r}), "run") as trainer:
                trainer.train(steps)
    """
    results(run_ranks(code, cwd=tmp_path, env={"JAX_NUM_CPU_DEVICES": "2"}))
    runs.trained(treadle.Trainer(runs.config(text, changes), tmp_path / "one"))
    np.testing.assert_allclose(runs.losses(tmp_path / "run"), runs.losses(tmp_path / "one"), atol=1e-4)
