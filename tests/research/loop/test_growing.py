"""Runs that grow: as branches, from step 0, and across kills."""

import json
import shutil
from dataclasses import dataclass

import jax
import models
import numpy as np
import pytest
from bigram import Bigram
from flax import nnx
from hypothesis import given, settings
from hypothesis import strategies as st
from jobs import results, run_ranks
from quizzes import write_quiz
from runs import config, contents, losses, trained, write_text

import treadle
from treadle import Callback, InputError, Trainer
from treadle.data.sampling.order import BatchSchedule, SampleOrder
from treadle.data.tokenizer import added_token, load_tokenizer
from treadle.experiments.examples import upcycling
from treadle.research.config.run import stored_form, unstored
from treadle.research.loop.changes import changes_to_past, continued
from treadle.research.loop.experiment import resolve
from treadle.research.loop.growing import Course
from treadle.research.runs.index import saved_steps

SHORT = {"steps": 8, "checkpoint": {"every": 2, "keep": 0}, "eval.every": 4}
IDS = [list(b"the cat sat")]


@pytest.fixture(scope="module", autouse=True)
def one_device():
    """It compiles sooner. A test with a mesh asks for its devices."""
    with models.devices(1):
        yield


@pytest.fixture(scope="module")
def text(tmp_path_factory):
    return write_text(tmp_path_factory.mktemp("growing") / "text.txt")


@pytest.fixture(scope="module")
def trunk(text):
    trained(Trainer(config(text, SHORT), text.with_name("trunk")))
    return text.with_name("trunk") / "checkpoints/4"


@pytest.fixture(scope="module")
def bigram(text):
    trained(Trainer(config(text, SHORT).override({"model": Bigram()}), text.with_name("bigram")))
    return text.with_name("bigram") / "checkpoints/4"


def again(run, out, changes=None):
    return Trainer(treadle.recipe(run / "config.json").override(changes or {}), out)


def with_tokens(folder, *tokens):
    load_tokenizer("byte").save(folder)
    definition = json.loads((folder / "tokenizer.json").read_text())
    definition["added_tokens"] += [
        added_token(token, 257 + at) | {"special": False} for at, token in enumerate(tokens)
    ]
    (folder / "tokenizer.json").write_text(json.dumps(definition))
    return folder


class Killed(Exception):
    pass


@dataclass
class Kill(Callback):
    step: int
    in_evaluation: bool = False

    def on_step(self, trainer):
        if trainer.step == self.step and not self.in_evaluation:
            raise Killed

    def on_log(self, trainer, row):
        if row["step"] == self.step and "eval_loss" in row:
            raise Killed


@dataclass(frozen=True)
class Shrink:
    by: float = 0.5

    def build(self):
        return lambda old, new: {name: self.by * old[name] + 0.1 * new[name] for name in new}


@pytest.mark.slow
def test_a_grown_branch_starts_as_its_trunk_and_its_config_gives_it_again(trunk, tmp_path):
    changes = {"model.layers": 2, "model.experts": 4, "model.shared.width": 8, "seq_len": 32}
    branch = treadle.branch(trunk, changes, out=tmp_path / "a")
    expected = treadle.load(trunk).logits(IDS)
    np.testing.assert_allclose(branch.lm.logits(IDS), expected, atol=1e-5)
    assert [branch.batch(step)["inputs"].shape[1] for step in (4, 5)] == [16, 32]
    state = trained(branch)
    assert branch.metrics["tokens"][8] == 4 * 8 * 16 + 4 * 8 * 32
    np.testing.assert_equal(trained(again(tmp_path / "a", tmp_path / "b")), state)
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
    early = treadle.load(tmp_path / "b/checkpoints/4")
    assert (early.context, treadle.load(tmp_path / "b").context) == (16, 32)
    np.testing.assert_array_equal(early.logits(IDS), expected)


@pytest.mark.soak
def test_a_surgery_runs_once_whatever_kills_extends_or_branches_the_run(bigram, tmp_path):
    changes = {"surgery": Shrink(), "steps": 6}
    with treadle.branch(bigram, changes, out=tmp_path / "a") as branch:
        first = Bigram(257).build(nnx.Rngs(0)).embed[...]
        expected = 0.5 * treadle.load(bigram).weights["embed"] + 0.1 * first
        np.testing.assert_allclose(branch.state["weights"]["embed"], expected, atol=1e-6)
        branch.train()
    for steps in (1, None):
        with treadle.branch(bigram, changes | {"steps": 8}, out=tmp_path / "a", extend=True) as branch:
            branch.train(steps)
    last = treadle.branch(tmp_path / "a", changes | {"steps": 10}, out=tmp_path / "b")
    assert (list(last.config.history), list(last.config.surgeries)) == ([4, 6, 8], [4, 8])
    state = trained(last)
    for kill in (Kill(4, in_evaluation=True), Kill(5), Kill(9)):
        with pytest.raises(Killed):
            trained(Trainer(treadle.recipe(tmp_path / "b/config.json"), tmp_path / "c", callbacks=[kill]))
    np.testing.assert_equal(trained(again(tmp_path / "b", tmp_path / "c")), state)
    assert treadle.Metrics(tmp_path / "c")["loss"] == last.metrics["loss"]
    assert treadle.Metrics(tmp_path / "c")["eval_loss"][4] == last.metrics["eval_loss"][4]


@pytest.mark.soak
def test_a_branch_gains_tokens_and_each_checkpoint_keeps_its_own_tokenizer(bigram, tmp_path, capsys):
    changes = {"data.tokenizer": with_tokens(tmp_path / "more", "cat", "mat")}
    with treadle.branch(bigram, changes, out=tmp_path / "a") as branch:
        assert "a new epoch" in capsys.readouterr().err
        assert 257 in branch.batch(5)["inputs"] and branch.batch(4)["inputs"].max() < 257
        np.testing.assert_allclose(
            branch.lm.logits(IDS)[..., :257], treadle.load(bigram).logits(IDS), atol=1e-6
        )
        branch.train(1)
    state = trained(treadle.branch(bigram, changes, out=tmp_path / "a"))
    np.testing.assert_equal(trained(again(tmp_path / "a", tmp_path / "b")), state)
    for run, size in {"b/checkpoints/4": 257, "b/checkpoints/6": 259, "b": 259}.items():
        assert treadle.load(tmp_path / run).tokenizer.vocab_size == size
    treadle.branch(tmp_path / "b/checkpoints/2", {"optim.lr": 1e-4}, out=tmp_path / "c").close()
    with pytest.raises(InputError, match="gives the id 257 another meaning"):
        other = {"data.tokenizer": with_tokens(tmp_path / "other", "mat", "cat")}
        treadle.branch(tmp_path / "b/checkpoints/6", other, out=tmp_path / "d")


@pytest.mark.soak
@pytest.mark.parametrize("documents", [1, 200])
def test_new_tokens_leave_the_same_text_held_out(tmp_path, documents):
    words = [f"{'cat ' * (at < 900)}{at}" for at in range(2000)]  # The first part alone gets shorter.
    lines = (json.dumps({"text": " ".join(part)}) for part in np.split(np.array(words), documents))
    (tmp_path / "text.jsonl").write_text("\n".join(lines))
    history = {4: {"data.tokenizer": "byte"}}
    changes = {"data.tokenizer": with_tokens(tmp_path / "t", "cat", "19"), "history": history}
    course = Course(resolve(config(tmp_path / "text.jsonl", changes)))

    def held_out(corpus):
        rows = corpus.validation[""].source
        read = rows.read(rows.locate(np.arange(rows.count), None).tolist())
        return corpus.tokenizer.decode(read["tokens"][:, 1:][read["weights"] > 0])

    before, after = held_out(course.corpus(0)), held_out(course.corpus(4))
    assert len(after) > 1000 and abs(len(before) - len(after)) < 3 and before[3:] in after


@pytest.mark.soak
def test_following_a_run_scores_each_checkpoint_with_its_own_model(text, cli, tmp_path):
    changes = {"steps": 4, "model.experts": 2, "history": {2: {"model.experts": 0, "model.rope_theta": 2.0}}}
    trained(Trainer(config(text, SHORT | changes), tmp_path / "run"))
    quiz = write_quiz(tmp_path, 2)
    cli("eval", tmp_path / "run", "--tasks", quiz, "--follow")
    cli("eval", tmp_path / "run/checkpoints/2", "--tasks", quiz, "--out", tmp_path / "alone")
    followed, alone = (contents(tmp_path / folder).values() for folder in ("run/tasks/2", "alone"))
    assert sorted(followed) == sorted(alone) and (tmp_path / "run/tasks/4").is_dir()


@pytest.mark.soak
def test_two_ranks_operate_write_and_look_as_one_does(trunk, tmp_path):
    code = f"""
        from dataclasses import dataclass
        import numpy as np
        import treadle

        @dataclass(frozen=True)
        class Half:
            def build(self):
                return lambda old, new: {{at: old[at] / 2 for at in old}} | {{"norm.scale": np.ones(32)}}

        size = int(os.environ["TREADLE_WORLD_SIZE"])
        changes = {{"surgery": Half(), "mesh.fsdp": size, "seq_len": 32}}
        with treadle.branch("{trunk}", changes, out=f"{tmp_path}/{{size}}") as trainer:
            trainer.train(1)
            trainer.state["weights"]["head"] *= 2
            trainer.train()
            print("RESULT", trainer.metrics["loss"][8], trainer.look("a cat")["layers.0.attention.map"].std())
    """
    one, *two = (result.split() for size in (1, 2) for result in results(run_ranks(code, size)))
    np.testing.assert_allclose(np.array(two, float), np.array([one, one], float), rtol=1e-5)


@pytest.mark.soak
def test_a_dataset_of_the_old_tokenizer_goes_on_beside_one_of_the_new(text, cli, tmp_path):
    more = with_tokens(tmp_path / "more", "cat")
    cli("prepare", text, "--out", tmp_path / "old")
    cli("prepare", write_text(tmp_path / "new.txt", 1), "--out", tmp_path / "new", "--tokenizer", more)
    trained(Trainer(config(tmp_path / "old", SHORT).override({"model": Bigram()}), tmp_path / "trunk"))
    sources = {name: {"path": tmp_path / name} for name in ("old", "new")}
    changes = {"data.tokenizer": more, "data.train": sources, "steps": 12}
    state = trained(treadle.branch(tmp_path / "trunk", changes, out=tmp_path / "a"))
    np.testing.assert_equal(trained(again(tmp_path / "a", tmp_path / "b")), state)


@pytest.mark.soak
def test_a_ramp_of_seq_len_resumes_replays_and_is_swept(text, cli, tmp_path, capsys):
    ramp = config(text, SHORT | {"seq_len": {0: 8, 3: 16, 6: 32}, "data.feed": "dali"})
    state = trained(Trainer(ramp, tmp_path / "a"))
    assert "8 × 8 → 16 → 32 = 1.09K tokens" in capsys.readouterr().err
    for steps in (2, 1, 2):
        with Trainer(ramp, tmp_path / "b") as trainer:
            trainer.train(steps)
    with pytest.raises(InputError, match="seq_len"):
        Trainer(ramp.override({"seq_len": {0: 8, 3: 16, 4: 32}}), tmp_path / "b")
    np.testing.assert_equal(trained(Trainer(ramp, tmp_path / "b")), state)
    shutil.rmtree(tmp_path / "a/checkpoints/3")
    for row in treadle.replay(tmp_path / "a", 4).steps:
        assert row["loss"] == pytest.approx(row["logged_loss"], abs=1e-5)
    shown = json.loads(cli("inspect", tmp_path / "a", "--step", 2, "--json").stdout)
    assert len(shown["rows"][0]["inputs"]) == 8
    runs = treadle.sweep(ramp, variants={"flat": {"seq_len": 16}}, seeds=1, out=tmp_path / "sweep")
    assert "seq_len" in str(treadle.compare(runs))
    assert losses(tmp_path / "a") in [losses(run.path) for run in runs]


@pytest.mark.soak
def test_a_sweep_grows_its_variants_and_counts_each_models_flops(trunk, tmp_path):
    from treadle.experiments.ablation.results import RunResult

    variants = {"deep": {"model.layers": 2}, "words": {"data.tokenizer": with_tokens(tmp_path / "t", "cat")}}
    runs = treadle.sweep(trunk, variants=variants, seeds=1, out=tmp_path / "sweep")
    assert {run.status for run in runs} == {"done"}
    deep = next(run.path for run in runs if run.variant == "deep")
    each = [
        json.loads((run / "facts.json").read_text())["flops_per_token"] for run in (trunk.parents[1], deep)
    ]
    assert each[0] < each[1] and RunResult(deep).size("flops") == 4 * 8 * 16 * sum(each)


@pytest.mark.soak
def test_a_run_from_a_trained_model_grows_and_exports(trunk, text, tmp_path):
    trained(Trainer(config(text, SHORT | {"init_from": str(trunk), "optim.lr": 1e-3}), tmp_path / "tuned"))
    changes = {"model.experts": 4, "model.layers": 2, "data.tokenizer": with_tokens(tmp_path / "t", "cat")}
    for steps in (0, 1, None):
        with treadle.branch(tmp_path / "tuned/checkpoints/4", changes, out=tmp_path / "a") as branch:
            branch.train(steps)
    np.testing.assert_equal(trained(again(tmp_path / "a", tmp_path / "b")), jax.device_get(branch.state))
    treadle.load(tmp_path / "a").export(tmp_path / "exported")
    np.testing.assert_allclose(
        treadle.load(tmp_path / "exported").logits(IDS), branch.lm.logits(IDS), atol=1e-5
    )


class Adding(treadle.Block):
    def __init__(self, config, rngs):
        super().__init__(config, rngs)
        self.more = nnx.Linear(config.width, config.width, rngs=rngs)

    def __call__(self, x, context):
        return super().__call__(x + self.more(x), context)


@dataclass(frozen=True)
class Adder:
    def build(self, config, rngs):
        return Adding(config, rngs)


@pytest.mark.soak
def test_a_block_whose_new_layers_would_change_the_function_needs_a_surgery(text, tmp_path):
    trained(Trainer(config(text, SHORT | {"model.block": Adder()}), tmp_path / "trunk"))
    checkpoint = tmp_path / "trunk/checkpoints/6"
    with pytest.raises(InputError, match=r"loss goes from .* `surgery`"):
        treadle.branch(checkpoint, {"model.layers": 2}, out=tmp_path / "a")
    assert not (tmp_path / "a").exists()
    trained(treadle.branch(checkpoint, {"model.experts": 2}, out=tmp_path / "a"))


@dataclass(frozen=True)
class Anew:
    def build(self):
        return lambda old, new: new


@pytest.mark.soak
@pytest.mark.parametrize("change", [{"model.width": 48, "model.heads": 2}, {"model": Bigram(257)}])
def test_with_a_surgery_any_key_of_the_model_may_change(trunk, tmp_path, change):
    state = trained(treadle.branch(trunk, change | {"surgery": Anew()}, out=tmp_path / "a"))
    np.testing.assert_equal(trained(again(tmp_path / "a", tmp_path / "b")), state)
    assert treadle.load(tmp_path / "b/checkpoints/4").weights["embed"].shape == (257, 32)


@pytest.mark.soak
def test_upcycling_gives_the_same_losses_on_a_mesh_on_two_processes_and_across_a_kill(text, cli, tmp_path):
    sizes = {"history": {4: {"model.experts": 0}}, "model.layers": 2, "batch_size": 8, "seq_len": 16}
    small = SHORT | sizes | {"model.width": 32, "log_every": 1, "data.train": str(text), "optim.lr": 3e-3}
    settings = upcycling.recipe().override(small)
    with pytest.raises(Killed):
        trained(Trainer(settings, tmp_path / "killed", callbacks=[Kill(5)]))
    assert saved_steps(tmp_path / "killed") == [2, 4]
    trained(Trainer(settings, tmp_path / "killed"))
    with models.devices(8):
        trained(
            Trainer(settings.override({"mesh": {"expert": 2, "stage": 2, "tensor": 2}}), tmp_path / "mesh")
        )
    stored = tmp_path / "killed/config.json"
    trained(Trainer(settings, tmp_path / "one"))
    job = ("launch", "--processes", 2, "--devices", 1, "--", "train", stored, "mesh.expert=2")
    cli(*job, "--out", tmp_path / "two")
    for run in ("killed", "mesh", "two"):
        np.testing.assert_allclose(losses(tmp_path / run), losses(tmp_path / "one"), atol=1e-5)


@pytest.mark.soak
def test_a_branch_takes_a_mesh_that_only_its_grown_model_fits(trunk, tmp_path):
    changes = {"model.layers": 2, "model.experts": 2}
    trained(treadle.branch(trunk, changes, out=tmp_path / "plain"))
    with models.devices(4):
        trained(treadle.branch(trunk, changes | {"mesh.stage": 2, "mesh.expert": 2}, out=tmp_path / "a"))
        trained(again(tmp_path / "a", tmp_path / "b"))
    for run in "ab":
        np.testing.assert_allclose(losses(tmp_path / run), losses(tmp_path / "plain"), atol=1e-5)


@dataclass
class Rows:
    count: int

    def locate(self, rows, keys):
        return rows


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.integers(1, 9), st.sampled_from([5, 12])), min_size=2, max_size=4),
    st.integers(1, 20),
)
def test_rows_that_are_cut_anew_begin_an_epoch_and_others_go_on(stretches, reseeded):
    """Whatever the seeds, no epoch has a row twice, and one is cut short only by another number of rows."""
    epochs, done, earlier = {}, 0, None
    for steps, count in stretches:
        order = SampleOrder({"": Rows(count)}, {0: [1.0]}, BatchSchedule({0: 2}, {}), {0: 0, reseeded: 1})
        if earlier:
            last_count, *rows = epochs[max(epochs)]
            assert order.follow(earlier, done) == ([""] if len(rows) < last_count != count else [])
        for index in range(done, done + steps):
            for _, epoch, row in order.plan(index).T:
                assert epochs.setdefault(epoch, [count])[0] == count
                epochs[epoch].append(row)
        done, earlier = done + steps, order
    assert list(epochs) == list(range(len(epochs)))
    for epoch, (count, *rows) in epochs.items():
        assert len(set(rows)) == len(rows)
        assert len(rows) == count or epochs.get(epoch + 1, [None])[0] != count


def test_a_history_of_growths_is_stored_and_only_its_future_may_change():
    trunk = treadle.Config(steps=20)
    changes = {"model.experts": 4, "model.router.scale": 2.0, "seq_len": {0: 8, 5: 32, 15: 128}}
    branch = continued(trunk, 10, changes)
    assert [(era.model.router, era.seq_len) for era in branch.eras.values()][::2] == [
        (None, 64),
        (branch.model.router, 128),
    ]
    assert (branch.growths, branch.tokens(16)) == ([10, 15], 16 * (10 * 64 + 5 * 32 + 128))
    assert (
        branch.override({"batch_size": {0: 64, 15: 8, 17: 4}, "history.10.batch_size": 64}).largest_batch == 8
    )
    assert branch.until_growth(0) == trunk and branch.until_growth(10).at(12).seq_len == 32
    assert unstored({key: x for key, x in stored_form(branch, branch).items() if key != "format"}) == branch
    assert not changes_to_past(trunk.to_dict(), branch, 10) and changes_to_past(trunk.to_dict(), branch, 11)
    operated = continued(trunk, 10, {"surgery": Shrink()})
    assert changes_to_past(trunk.to_dict(), operated, 11)
    assert changes_to_past(operated.to_dict(), operated.override({"surgery.by": 0.1}), 11)
    with pytest.raises(InputError, match="surgery needs trained weights"):
        operated.override({"history": None}).check_can_begin()
