"""GRPO's prompts, rewards and batches, with a stand-in for the model."""

import functools
import json
import math

import chats
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import texts
from hypothesis import given, settings
from hypothesis import strategies as st

import treadle
from treadle.data.sampling.batches import Halted, Rollout
from treadle.data.tokenizer import load_tokenizer
from treadle.imports import named_files
from treadle.research.analysis.movement import movement
from treadle.research.config.run import unstored
from treadle.research.loop.corpus import open_data

RECORDS = [{"prompt": f"{n}+{n}=", "answer": str(2 * n)} for n in range(24)]


def size(completion, record):
    return len(completion)


def write(requests, temperature):
    """Each completion's length follows from its key."""
    lengths = [1 + int(each.key[0]) % each.limit for each in requests]
    return [Rollout("x" * n, [120] * n, True, np.full(n, -1.0), np.ones(n)) for n in lengths]


def configured(path, changes=None):
    keys = {"seq_len": 16, "batch_size": 6, "data.holdout": 0, "objective.group_size": 3}
    keys |= {"data.train": path, "objective.rewards": size}
    return treadle.recipe("grpo").override(keys | (changes or {}))


def drawn(config, done=0):
    return open_data(config).train.draw(done, write, config.at(done).objective).batches


def prompts_in(batch):
    rows = zip(batch["inputs"], batch["weights"], strict=True)
    return [bytes(row[: mask.argmax() + 1].tolist()).decode() for row, mask in rows]


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return texts.write_jsonl(tmp_path_factory.mktemp("prompts") / "prompts.jsonl", RECORDS)


@settings(max_examples=12)
@given(st.sampled_from([1, 2, 3]), st.integers(1, 3), st.integers(0, 99), st.sampled_from([None, 4]))
def test_an_epoch_has_each_prompt_once_in_a_group_of_rows(path, minibatches, iterations, seed, most):
    keys = {"minibatches": minibatches, "iterations": iterations, "max_tokens": most}
    config, seen = configured(path, {"seed": seed, "objective": keys}), []
    train, steps = open_data(config).train, 12 * iterations
    for done in range(0, steps, minibatches * iterations):
        for batch in train.draw(done, write, config.objective).batches:
            prompts, lengths = prompts_in(batch), batch["weights"].sum(1)
            assert {name: (x.shape[1:], x.dtype) for name, x in batch.items()} == {
                name: each[:2] for name, each in train.arrays.items()
            }
            assert prompts == np.repeat(prompts[::3], 3).tolist() and lengths.max() <= (most or 16)
            assert (batch["reward"] == lengths).all() and (
                batch["targets"][batch["weights"] > 0] == 120
            ).all()
            assert (batch["log_probabilities"] == -1.0 * batch["weights"]).all()
            assert batch["advantages"].reshape(2, 3).sum(1) == pytest.approx(0, abs=1e-5)
            seen += prompts[::3]
    assert sorted(seen) == sorted(each["prompt"] for each in RECORDS) and train.epochs(steps) == {"": 1}


def test_the_seed_and_the_step_fix_the_draws(tmp_path):
    config = configured(texts.write_jsonl(tmp_path / "one.jsonl", RECORDS[:1]))
    ways = [(config, 5), (config, 5), (config, 6), (config.override({"seed": 1}), 5)]
    first, again, *others = (drawn(*way)[0]["length"].tolist() for way in ways)
    assert first == again and first not in others


def test_a_ramp_a_skip_and_a_mixture_deal_prompts(path, tmp_path):
    plain = [prompts_in(drawn(configured(path), done)[0]) for done in range(3)]
    assert prompts_in(drawn(configured(path, {"skip_batches": {2: 1}}), 1)[0]) == plain[2]
    assert prompts_in(drawn(configured(path, {"batch_size": {0: 6, 1: 12}}), 1)[0]) == plain[1] + plain[2]
    other = texts.write_jsonl(tmp_path / "other.jsonl", [{"prompt": "other"}])
    mixed = {"a": {"path": path, "weight": {0: 1, 3: 0}}, "b": {"path": other, "weight": {0: 0, 3: 1}}}
    config = configured(mixed, {"objective.iterations": 2})
    assert ["other" in prompts_in(drawn(config, done)[0]) for done in (0, 2, 4)] == [False, False, True]


def test_copies_of_a_held_out_prompt_are_not_trained_on(path, tmp_path, capsys):
    config = configured(texts.write_jsonl(tmp_path / "twice.jsonl", RECORDS * 2), {"data.holdout": 0.25})
    corpus, held = open_data(config), []
    corpus.validation[""].score(lambda *asked: held.extend(asked[0]) or write(*asked), config.objective, None)
    trained = {tuple(each.ids) for each in corpus.train.sources[""].items}
    assert (len(held), len(trained)) == (12, 18) and not trained & {tuple(each.prompt) for each in held}
    assert "training prompts too" not in capsys.readouterr().err
    open_data(configured(path, {"data.validation": path, "data.score_leaked": True}))
    assert "24 of the validation prompts are training prompts too" in capsys.readouterr().err


def test_a_chat_gets_the_templates_generation_prompt_in_any_format(tmp_path):
    tokenizer, messages = load_tokenizer(chats.tokenizer_with(tmp_path, chats.SIMPLE)), [chats.user("Hi")]
    pyarrow.parquet.write_table(pyarrow.table({"prompt": [messages]}), tmp_path / "a.parquet")
    texts.write_jsonl(tmp_path / "a.jsonl", [{"prompt": messages}])
    (tmp_path / "a.csv").write_text('Prompt,n\n"' + json.dumps(messages).replace('"', '""') + '",1\n,\n')
    for name in ("a.parquet", "a.jsonl", "a.csv"):
        corpus = open_data(configured(tmp_path / name, {"seq_len": 64}), tokenizer)
        (prompt,) = corpus.train.sources[""].items
        assert prompt.chat and tokenizer.decode(prompt.ids) == "<open>user\nHi<close><open>assistant\n"


def test_a_tool_that_reads_batches_again_is_refused_before_it_builds_a_step(path):
    unfit = configured(path, {"mesh.fsdp": 3})
    with pytest.raises(treadle.InputError, match="cannot be read again"):
        movement(unfit)


def test_no_prompt_is_dropped_or_cramped_in_silence(tmp_path, capsys):
    records = [{"prompt": "a" * 17}, {"prompt": "b" * 16}, {"prompt": "c"}, {"question": "d"}]
    config = configured(texts.write_jsonl(tmp_path / "p.jsonl", records), {"objective.max_tokens": 4})
    with pytest.raises(treadle.InputError, match=r"p.jsonl, line 4: the record has no field 'prompt'"):
        open_data(config)
    (batch,) = drawn(config.override({"data.skip_bad": True, "data.max_lost": 0.5}))
    said = capsys.readouterr().err
    assert "Skipped 1 broken" in said and "1 of 3 prompts" in said and "room for under 4" in said
    assert "seq_len=20 would fit" in said and set(prompts_in(batch)) == {"b" * 16, "c"}


def test_an_edited_answer_is_other_data(path, tmp_path):
    edited = texts.write_jsonl(tmp_path / "edited.jsonl", [RECORDS[0] | {"answer": "1"}, *RECORDS[1:]])
    moved = texts.write_jsonl(tmp_path / "moved.jsonl", RECORDS)
    first, second, third = (open_data(configured(each)).identity for each in (path, moved, edited))
    assert first == second != third


@pytest.mark.parametrize(
    "value", [math.nan, -math.inf, 1e39, 10**400, None, "1", [1.0]], ids=lambda x: str(x)[:5]
)
def test_a_reward_that_is_no_finite_number_names_its_record(path, value):
    def odd(completion, record):
        return value if record["answer"] == "6" else np.float32(1)

    with pytest.raises(
        Halted, match=r"The reward odd .* record at .*prompts.jsonl, line 4, and the completion 'x"
    ):
        drawn(configured(path, {"objective.rewards": odd, "batch_size": 72}))


def test_a_reward_cannot_spoil_its_record(path):
    rewards = [lambda completion, record: int(record.pop("answer")), functools.partial(size)]
    (batch,) = drawn(configured(path, {"objective": {"rewards": rewards, "reward_weights": {"size": -2}}}))
    answers = [2 * int(each.partition("+")[0]) for each in prompts_in(batch)]
    assert (batch["reward"] == answers - 2 * batch["length"]).all()


def test_a_stored_config_runs_no_code_that_the_user_did_not_name(path, tmp_path):
    file = tmp_path / "unnamed_reward.py"
    file.write_text("def one(completion, record): return 1")
    stored = configured(path).to_dict()
    for name in ("os:system", f"{file}:one"):
        stored["objective"]["rewards"] = [name]
        with pytest.raises(treadle.InputError, match="imports no code that you did not name"):
            open_data(unstored(stored).override({"objective.beta": 0.0}))
    assert file not in named_files
    treadle.imports.import_file(file)  # As --code does.
    assert (drawn(unstored(stored))[0]["reward"] == 1).all()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective.rewards": []}, "needs a reward"),
        ({"objective.rewards": "correct"}, "FILE.py:FUNCTION"),
        ({"objective.rewards": "missing.py:f"}, "no Python file"),
        ({"objective.rewards": "math:sqr"}, "Did you mean sqrt"),
        ({"objective.rewards": "no_such_module:f"}, "does not import"),
        ({"objective.rewards": [size, size]}, "two functions called size"),
        ({"objective.reward_weights.sise": 1}, "Did you mean size"),
        ({"batch_size": 8}, "not a multiple of objective.group_size=3"),
        ({"data.pack": True}, "cannot pack"),
        ({"data.train": None}, "needs prompts"),
        ({"data.train": __file__}, "holds no records"),
        ({"seq_len": 2}, "every prompt is longer"),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_what_cannot_work_is_refused(path, changes, message):
    with pytest.raises(treadle.InputError, match=message):
        open_data(configured(path, changes))
