"""Environments and rewards, with a stand-in for the model. The model's side is in inference/test_turns.py."""

import asyncio
import itertools
import math
import os
import signal
import threading
import time

import chats
import numpy as np
import pytest
import texts

import treadle
from treadle.data.sampling.batches import Halted, Rollout
from treadle.data.tokenizer import load_tokenizer
from treadle.parallel.cluster.signals import Abandoned, StopRequest
from treadle.research.config.run import unstored
from treadle.research.loop.corpus import open_data
from treadle.research.objectives.rollouts import calls

RECORDS = [{"prompt": f"{n}?", "number": n} for n in range(2)]
PATIENCE = 20  # Seconds, which only a failing test waits.


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("episodes")


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(chats.tokenizer_with(folder, chats.SIMPLE))


@pytest.fixture
def draw(folder, tokenizer):
    """Two prompts, three times each. Each reply is its row's number, then `in` letter by letter."""

    def reply(number, limit):
        tokens = [token for letter in f"{number}in" for token in tokenizer.encode(letter)]
        tokens = [*tokens, tokenizer.eos_id][:limit]
        text = tokenizer.decode(tokens).removesuffix("<close>")
        return Rollout(text, tokens, limit > 3, -np.ones(len(tokens)), np.ones(len(tokens)))

    def write(requests, temperature, dialogue=None):
        replies = [reply(number, request.limit) for number, request in enumerate(requests)]
        for number, first in enumerate(replies):
            dialogue.hear(number, first) if dialogue else requests[number].on_end(first)
        while dialogue and (answers := dialogue.answers(wait=True)):
            for number, turn in answers.items():
                if turn:
                    dialogue.hear(number, reply(number, turn.limit))
        return replies

    def draw(objective, records=RECORDS, **changes):
        keys = {"seq_len": 160, "batch_size": 6, "data.holdout": 0} | changes
        keys["data.train"] = texts.write_jsonl(folder / "prompts.jsonl", records)
        keys["objective"] = {"group_size": 3, "rewards": first_digit, "chat": True} | objective
        config = treadle.recipe("grpo").override(keys)
        (batch,), samples = open_data(config, tokenizer).train.draw(0, write, config.objective)
        return batch | {"samples": samples}

    return draw


def first_digit(completion, record):
    return int(completion[0])


def echo(messages, record):
    """It answers row n for n % 3 turns."""
    if sum(message["role"] == "assistant" for message in messages) <= int(messages[-1]["content"][0]) % 3:
        return [{"role": "tool", "content": f"<close>{len(messages)}"}]
    return None


def text_of(batch, row, tokenizer):
    """With brackets around what is under the loss, and without the padding."""
    pairs = list(zip(batch["targets"][row], batch["weights"][row], strict=True))
    parts = [tokenizer.decode(batch["inputs"][row, :1])]
    for weight, run in itertools.groupby(pairs, lambda pair: pair[1]):
        text = tokenizer.decode(token for token, _ in run)
        parts.append(f"[{text}]" if weight else text)
    return "".join(parts[:-1] if not pairs[-1][1] else parts)


def test_the_drawn_tokens_are_trained_and_the_environments_are_only_read(draw, tokenizer):
    batch = draw({"environment": echo, "system": "Hi"})
    question = batch["samples"][0]["messages"][1]["content"]
    asked = f"<open>system\nHi<close><open>user\n{question}<close><open>assistant\n"
    between = "<open>tool\n<close>{}<close><open>assistant\n"
    assert text_of(batch, 0, tokenizer) == asked + "[0in<close>]"
    assert text_of(batch, 1, tokenizer) == asked + "[1in<close>]" + between.format(3) + "[1in<close>]"
    assert batch["turns"].tolist() == [1, 2, 3] * 2 and (batch["length"] == 4 * batch["turns"]).all()
    assert len(tokenizer.encode("in")) == 1  # So encoding a reply again would give other tokens.
    assert (batch["log_probabilities"] == -1.0 * batch["weights"]).all() and not batch["truncated"].any()
    closes = (batch["inputs"][1] == tokenizer.eos_id)[: np.flatnonzero(batch["weights"][1])[-1]]
    assert closes.sum() == 4  # The tool's spelling of one is text.


def test_a_prompt_that_is_text_goes_on_as_text(draw, tokenizer):
    batch = draw({"environment": echo, "chat": False})
    assert text_of(batch, 1, tokenizer)[2:] == "[1in<close>]<close>2[1in<close>]"


def test_a_turn_that_is_cut_off_is_closed_and_answered_and_a_full_row_ends_its_episode(draw, tokenizer):
    told = []

    def endless(messages, record, truncated):
        told.append(truncated)
        return {"role": "user", "content": "On"}

    batch = draw({"environment": endless, "max_tokens": 2}, seq_len=60)
    assert text_of(batch, 0, tokenizer).endswith("[0i]<close><open>user\nOn<close><open>assistant\n[0i]")
    assert all(told) and batch["truncated"].all()
    told.clear()
    batch = draw({"environment": endless, "mask_truncated": True}, seq_len=60)
    assert not any(told) and batch["truncated"].all() and not batch["weights"].any()


def test_rewards_see_the_messages_and_what_the_environment_kept_for_that_episode(draw):
    async def counting(messages, record):
        record["calls"] = record.get("calls", 0) + 1
        return echo(messages, record)

    def seen(completion, record, *, messages, truncated):
        assert messages[-1] == {"role": "assistant", "content": completion} and truncated is False
        return 10 * record["calls"] + len(messages)

    assert draw({"environment": counting, "rewards": seen})["reward"].tolist() == [12, 24, 36] * 2


def test_an_episode_is_rewarded_while_another_still_waits(draw):
    rewarded = threading.Event()

    def slow(messages, record):
        assert messages[-1]["content"][0] != "0" or rewarded.wait(PATIENCE)

    def quick(completion, record):
        rewarded.set()
        return 1

    assert draw({"environment": slow, "rewards": quick})["reward"].all()


def test_a_text_prompt_gets_its_records_system_message_before_the_objectives(draw, tokenizer):
    batch = draw({"system": "Ours"}, [{"prompt": "Q", "system": "Its"}])
    assert text_of(batch, 0, tokenizer).startswith("<open>system\nIts<close><open>user\nQ<close>")


@pytest.mark.parametrize(
    ("answer", "said"),
    [
        (lambda: 1 / 0, r"raised ZeroDivisionError.*\(test_episodes.py, line \d+\)"),
        (lambda: "4", "returned '4' .give None, or messages"),
        (lambda: [{"content": "4"}], "each with a role"),
        (lambda: [{"role": "tool", "content": 4}], "is int, not text"),
        (lambda: [{"role": "tool", "contents": "4"}], "each message a `content`"),
        (lambda: [chats.reply("4")], "the model's to write"),
    ],
)
def test_an_environment_that_fails_names_its_record(draw, answer, said):
    with pytest.raises(Halted, match=rf"The environment .*{said}.* record at .*prompts.jsonl, line \d"):
        draw({"environment": lambda messages, record: answer()})


def test_an_environment_that_returns_the_whole_chat_is_refused(draw):
    with pytest.raises(Halted, match="only the new messages"):
        draw({"environment": lambda messages, record: [*messages, {"role": "user", "content": "4"}]})


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_rewards_run_side_by_side_and_keep_to_the_limit(draw, kind):
    running, counts, three = set(), [], threading.Barrier(3, timeout=PATIENCE)

    def plain(completion, record):
        running.add(completion)
        three.wait()
        time.sleep(0.01)  # For a fourth to begin, if it could.
        counts.append(len(running))
        three.wait()
        running.remove(completion)
        return int(completion[0])

    async def waiting(completion, record):
        return await asyncio.to_thread(plain, completion, record)

    batch = draw({"rewards": plain if kind == "plain" else waiting, "concurrency": 3})
    assert batch["reward"].tolist() == list(range(6)) and counts == [3] * 6


def test_a_reward_that_needs_the_main_thread_is_told_how_to_get_it(draw):
    order = []

    def alarmed(completion, record):
        signal.signal(signal.SIGUSR2, signal.getsignal(signal.SIGUSR2))
        order.append(completion[0])
        return 1

    with pytest.raises(Halted, match=r"objective\.concurrency=0"):
        draw({"rewards": alarmed})
    assert draw({"rewards": alarmed, "concurrency": 0})["reward"].all() and "".join(order) == "012345"


@pytest.mark.parametrize("kind", ["plain", "async"])
def test_a_reward_that_hangs_stops_the_run_or_counts_as_asked(draw, kind, monkeypatch, capsys):
    over = threading.Event()

    def plain(completion, record):
        return over.wait(PATIENCE)

    async def waiting(completion, record):
        await asyncio.sleep(PATIENCE)

    monkeypatch.setattr(calls, "BLOCKED", PATIENCE)  # A busy machine is no blocked loop.
    keys = {"rewards": plain if kind == "plain" else waiting, "timeout": 0.05}
    try:
        with pytest.raises(Halted, match=r"took over 0.05 s .* or set objective\.timeout_reward"):
            draw(keys)
        assert draw(keys | {"timeout_reward": -1})["reward"].tolist() == [-1] * 6
        assert "6 calls of the rewards took over 0.05 s" in capsys.readouterr().err
    finally:
        over.set()


def test_a_coroutine_that_blocks_the_others_does_not_make_them_count_as_slow(draw):
    over = threading.Event()

    async def blocking(completion, record):
        return completion[0] != "0" or over.wait(PATIENCE)

    try:
        with pytest.raises(Halted, match=r"blocked the event loop.* a plain function"):
            draw({"rewards": blocking, "timeout": 0.5, "timeout_reward": -1})
    finally:
        over.set()


@pytest.mark.parametrize("key", ["rewards", "environment"])
def test_a_signal_ends_the_wait_for_a_slow_function(draw, key):
    over = threading.Event()

    def slow(given, record):
        os.kill(os.getpid(), signal.SIGTERM)
        over.wait(PATIENCE)

    with StopRequest(), pytest.raises(Abandoned):
        try:
            draw({key: slow, "concurrency": 1})
        finally:
            time.sleep(0.1)  # For the calls in the queue to be cancelled, before this one makes room.
            over.set()


def test_a_reward_whose_parameters_are_in_another_order_is_refused(draw):
    with pytest.raises(treadle.InputError, match=r"takes \(record, completion\)"):
        draw({"rewards": lambda record, completion: 1})


def test_a_reward_may_take_a_whole_group(draw):
    async def rank(completions, record, truncated):
        assert truncated == [False] * 3
        return np.argsort(completions)[::-1]

    assert draw({"rewards": rank})["reward"].tolist() == [2, 1, 0] * 2
    with pytest.raises(Halted, match=r"returned \[1\], not a finite number for each of the 3"):
        draw({"rewards": lambda completions, record: [1]})


def test_none_leaves_a_reward_out_and_a_completion_with_no_reward_needs_a_word(draw):
    def early(completion, record):
        return 10 if int(completion[0]) < 2 else None

    def late(completions, record):
        return [1, 2, 6] if completions[0][0] == "3" else None

    with pytest.raises(Halted, match=r"Every reward returned None .* '2in'.*skip_unscored=true"):
        draw({"rewards": [early, late]})
    batch = draw({"rewards": [early, late], "skip_unscored": True, "scale_rewards": False})
    np.testing.assert_array_equal(batch["reward"], [10, 10, math.nan, 1, 2, 6])
    assert batch["advantages"].tolist() == [0, 0, 0, -2, -1, 3] and batch["tied_groups"].tolist()[::3] == [
        1,
        0,
    ]
    assert ["reward/early" in sample for sample in batch["samples"]] == [True, True, False]


def test_a_run_in_which_all_is_cut_off_and_left_out_stops(draw):
    with pytest.raises(Halted, match="mask_truncated left out every completion"):
        draw({"max_tokens": 2, "mask_truncated": True, "max_ties": 1})


def test_naming_the_rewards_again_does_not_import_a_stored_environment(folder):
    keys = {
        "data.train": texts.write_jsonl(folder / "stored.jsonl", RECORDS),
        "objective.rewards": "math:hypot",
    }
    stored = treadle.recipe("grpo").override(keys).to_dict()
    stored["objective"]["environment"] = "math:atan2"
    with pytest.raises(treadle.InputError, match=r"objective\.environment holds math:atan2"):
        open_data(unstored(stored).override(keys))
    assert open_data(
        unstored(stored).override({"objective.environment": "math:atan2"})
    ).train.play.environment


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"name": "distill", "max_tokens": 9}, "Set objective.on_policy=true"),
        ({"name": "distill", "on_policy": True, "cross_entropy": 0.1}, "Set objective.cross_entropy=0"),
        ({"name": "grpo", "rewards": ["a.py:f"], "environment": "b.py:f"}, "both called f"),
        ({"name": "grpo", "environment": "calculator"}, "FILE.py:FUNCTION"),
    ],
)
def test_keys_that_cannot_work_are_refused(keys, said):
    with pytest.raises(treadle.InputError, match=said):
        treadle.Config().override({"objective": keys})
