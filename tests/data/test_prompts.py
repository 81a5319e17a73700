"""GRPO's prompts, as they are read from files."""

import gzip
import json

import pyarrow
import pyarrow.parquet
import pytest
from chats import SIMPLE, reply, template, tokenizer_with, user
from texts import write_jsonl

from treadle.data import prompts
from treadle.data.chat.options import ChatConfig, configure
from treadle.data.config import DataConfig
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError

ASKED = "<open>user\n1 + 2?<close><open>assistant\n"
ANSWERED = [user("1 + 2?"), reply("3")]
CONTINUE = "continue_final_message"


def opened(path, source=SIMPLE, seq_len=99, **settings):
    config = DataConfig(str(path), **{"holdout": 0} | settings)
    tokenizer = configure(
        load_tokenizer(tokenizer_with(path.parent, source)), config.chat, config.special_tokens
    )
    return tokenizer, *prompts.open_prompts(config, tokenizer, seq_len, 1)


def texts_of(folder, records, source=SIMPLE, **settings):
    tokenizer, train, _ = opened(write_jsonl(folder / "a.jsonl", records), source, **settings)
    return [tokenizer.decode(prompt.ids) for prompt in train[""].items]


def test_a_formatted_prompt_has_its_special_tokens_or_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": ASKED}])
    with pytest.raises(InputError, match=r"line 1: .*such as <open>.*data\.special_tokens=true"):
        opened(path)
    tokenizer, train, _ = opened(path, special_tokens=True)
    [prompt] = train[""].items
    assert sum(token in tokenizer.special.values() for token in prompt.ids) == 3
    assert prompt.chat  # So its completion stops at the end of the turn.


def test_a_special_token_that_a_message_spells_is_told_of(tmp_path, capsys):
    texts_of(tmp_path, [{"prompt": [user("What is <open>?")]}])
    assert "spells a special token 1 time" in capsys.readouterr().err


@pytest.mark.parametrize("skip_bad", [False, True])
def test_a_prompt_that_ends_with_a_reply_is_refused_until_the_key_is_set(tmp_path, skip_bad):
    with pytest.raises(InputError, match=f"line 1: the prompt ends with a reply.*{CONTINUE}=false"):
        texts_of(tmp_path, [{"prompt": ANSWERED}], skip_bad=skip_bad)


@pytest.mark.parametrize(("continues", "expected"), [(False, ASKED), (True, ASKED + "3")])
def test_a_last_reply_is_left_out_or_continued(tmp_path, continues, expected):
    record, said = {"prompt": ANSWERED}, {CONTINUE: continues}
    assert texts_of(tmp_path, [record | said, record | {"chat_template_kwargs": said}]) == [expected] * 2
    unanswered = {"prompt": ANSWERED[:1]}
    assert texts_of(tmp_path, [record, unanswered], chat=ChatConfig(variables=said)) == [expected, ASKED]


@pytest.mark.parametrize(
    ("body", "end"), [("{{ m.content }}", "It is "), ("{{ m.content | trim }}", "It is")]
)
def test_a_continued_reply_is_trimmed_only_if_the_template_trims(tmp_path, body, end):
    record = {"prompt": [ANSWERED[0], reply("It is ")], CONTINUE: True}
    assert texts_of(tmp_path, [record], template(body)) == [ASKED + end]


def test_a_whole_chat_loses_all_that_follows_its_last_question(tmp_path):
    worked = [ANSWERED[0], reply("I will ask."), {"role": "tool", "content": "3"}, reply("3")]
    shared = [{"from": "human", "value": "1 + 2?"}, {"from": "gpt", "value": "3"}]
    assert texts_of(tmp_path, [{"messages": ANSWERED}, {"messages": worked}]) == [ASKED] * 2
    assert texts_of(tmp_path, [{"conversations": shared}]) == [ASKED]


@pytest.mark.parametrize(
    ("record", "field", "reason"),
    [
        ({"prompt": [ANSWERED[0], {"role": "asistant", "content": "3"}]}, None, "'asistant' is unknown"),
        ({"question": "1 + 2?", "answer": "3"}, "question,answer", "must not hold its answer"),
        ({"prompt": "1 + 2?", "system": "Be brief."}, None, r"data\.ignore_fields=system"),
        ({"prompt": ANSWERED[:1], "context": "In base 3."}, None, r"data\.ignore_fields=context"),
    ],
)
def test_a_prompt_that_may_hold_too_much_or_too_little_is_refused(tmp_path, record, field, reason):
    with pytest.raises(InputError, match=reason):
        texts_of(tmp_path, [record], text_field=field)


def test_prompts_take_inner_fields_and_alpacas_input_and_rewards_get_the_whole_record(tmp_path):
    task = {"instruction": "Add", "input": "2 + 2", "output": "4"}
    assert texts_of(tmp_path, [task]) == ["Add\n\n2 + 2"]
    assert texts_of(tmp_path, [{"task": task}], text_field="task.instruction") == ["Add\n\n2 + 2"]
    tokenizer, train, _ = opened(write_jsonl(tmp_path / "b.jsonl", [task]), ignore_fields=("input",))
    [prompt] = train[""].items
    assert (tokenizer.decode(prompt.ids), prompt.record) == ("Add", task)


def test_a_run_that_is_not_strict_has_its_prompts_as_they_stand(tmp_path):
    records = [{"prompt": ANSWERED, "chat_template_kwargs": {CONTINUE: True}}, {"prompt": ASKED}]
    assert texts_of(tmp_path, records, strict=False) == [ASKED + "3<close><open>assistant\n", ASKED]
    task = {"instruction": "Add", "input": "2 + 2"}
    assert texts_of(tmp_path, [task], strict=False, text_field="instruction") == ["Add"]


@pytest.mark.parametrize("name", ["a.jsonl.gz", "a.parquet", "categories.parquet"])
def test_the_limit_goes_by_the_size_without_compression(tmp_path, monkeypatch, name):
    path, column = tmp_path / name, pyarrow.array(["a" * 90] * 300)
    if name == "a.jsonl.gz":
        path.write_bytes(gzip.compress((json.dumps({"prompt": "a" * 90}) + "\n").encode() * 300))
    else:
        column = column if name == "a.parquet" else column.dictionary_encode()
        pyarrow.parquet.write_table(pyarrow.table({"prompt": column}), path)
    assert path.stat().st_size < 10_000 and opened(path)[1][""].count == 300
    monkeypatch.setattr(prompts, "MOST_BYTES", 10_000)
    with pytest.raises(InputError, match="GB uncompressed"):
        opened(path)


def test_more_than_a_small_share_of_long_prompts_is_refused(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "b" * 20}] + [{"prompt": "b"}] * 9)
    with pytest.raises(InputError, match=r"1 of 10 prompts .* seq_len=20 would fit.*data\.max_lost=0\.1\."):
        opened(path, seq_len=19)
    assert opened(path, seq_len=19, max_lost=0.1)[1][""].count == 9


def test_a_validation_prompt_that_is_trained_on_is_not_scored(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "b"}, {"prompt": "c"}])
    other = str(write_jsonl(tmp_path / "b.jsonl", [{"prompt": "c"}, {"prompt": "d"}]))
    held, leaky = (opened(path, validation=other, score_leaked=each)[2][""] for each in (False, True))
    assert [prompt.record for prompt in held.shuffled().items] == [{"prompt": "d"}]
    assert (leaky.shuffled().count, leaky.identity) == (2, held.identity)
    with pytest.raises(InputError, match=r"none is left.*data\.score_leaked"):
        opened(path, validation=str(path))
