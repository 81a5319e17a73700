import json

import pytest
from chats import SIMPLE, TOOLS, call, dataset_of, losses, reply, template, tokenizer_with, user
from texts import documents, prepared, sentencepiece_tokenizer, write_jsonl

import treadle
from treadle.data.chat.options import configure
from treadle.data.corpus import open_corpus
from treadle.data.prepare.build import prepare
from treadle.data.read.sources import find_sources
from treadle.data.store.dataset import open_prepared
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError

ELM = [user("A tree?"), reply("Elm")]
NAMED = [{"name": "default", "template": SIMPLE}, {"name": "tool_use", "template": TOOLS}]
THINKS = template(before="{{ 'Quick. ' if enable_thinking is false }}")


def opened(path, settings, tokenizer=None):
    config = treadle.Config().override({"data.train": str(path), "data.holdout": 0} | settings).data
    return open_corpus(config, seq_len=63, batch_size=1, seed=0, tokenizer=tokenizer)


def first_row(corpus):
    return corpus.tokenizer.decode(corpus.train.host_batch(0)["inputs"][0])


def test_a_chat_with_tools_takes_the_template_named_tool_use(tmp_path):
    tide = {"tools": [{"name": "tide"}], "messages": [user("Tide?"), reply(tool_calls=[call("tide")])]}
    dataset = dataset_of(tmp_path, NAMED, [tide, ELM])
    assert losses(dataset) == [["CALL tide {}<close>"], ["Elm<close>"]]
    assert [text[:5] for text in documents(dataset)] == ["TOOL ", "<open"]


def test_a_template_is_chosen_by_name_or_file_and_the_runs_copy_keeps_it(tmp_path):
    folder, chats = tokenizer_with(tmp_path, None), write_jsonl(tmp_path / "a.jsonl", [{"messages": ELM}])
    (folder / "additional_chat_templates").mkdir()
    (file := folder / "additional_chat_templates" / "terse.jinja").write_text("Terse. " + SIMPLE)
    with pytest.raises(InputError, match=r"no default chat template.*Name one of terse"):
        opened(chats, {"data.tokenizer": str(folder)})
    with pytest.raises(InputError, match="Give a Jinja file or one of the tokenizer's: terse"):
        opened(chats, {"data.tokenizer": str(folder), "data.chat.template": "ters"})
    for name in (str(file), "terse"):
        corpus = opened(chats, {"data.tokenizer": str(folder), "data.chat.template": name})
        assert first_row(corpus).startswith("Terse. ")
        corpus.tokenizer.save(tmp_path / "copy")
        for again in ({}, {"data.chat.template": name}):
            assert opened(chats, again, load_tokenizer(tmp_path / "copy")).identity == corpus.identity


def test_variables_reach_the_template_and_the_cache_tells_them_apart(tmp_path):
    chats = write_jsonl(tmp_path / "a.jsonl", [{"messages": ELM}])
    settings = {"data.tokenizer": str(tokenizer_with(tmp_path, THINKS))}
    for value, start in (("false", "Quick"), ("true", "<open"), ("False", "Quick")):
        assert (
            first_row(opened(chats, settings | {"data.chat.variables.enable_thinking": value}))[:5] == start
        )
    with pytest.raises(InputError, match="Did you mean enable_thinking"):
        opened(chats, settings | {"data.chat.variables.enable_think": "false"})
    own = {"messages": ELM, "chat_template_kwargs": {"enable_thinking": False}}
    assert [text[:5] for text in documents(dataset_of(tmp_path, THINKS, [own, ELM]))] == ["Quick", "<open"]


def test_a_run_takes_the_template_that_its_dataset_was_prepared_with(tmp_path, capsys):
    dataset, bare = dataset_of(tmp_path, THINKS, [ELM]), load_tokenizer(tokenizer_with(tmp_path, None))
    assert opened(dataset.folder, {}, bare).tokenizer.chat_template == THINKS
    assert not capsys.readouterr().err
    with pytest.raises(InputError, match="prepared with another template or other variables"):
        opened(dataset.folder, {"data.chat.variables.enable_thinking": False}, bare)


@pytest.mark.parametrize(
    "record",
    [
        {"text": "<s>the<unk>in</s>\n"},
        {"prompt": "<s>the<unk>", "completion": "in</s>"},
        {"messages": [user("the<unk>"), reply("in")]},
    ],
)
def test_special_tokens_in_text_are_counted_or_read_as_tokens(tmp_path, capsys, record):
    source = write_jsonl(tmp_path / "a.jsonl", [record])
    folder = sentencepiece_tokenizer(tmp_path / "spm")
    for special in (False, True):
        config = treadle.Config().override(
            {
                "data": {
                    "train": str(source),
                    "holdout": 0,
                    "tokenizer": str(folder),
                    "special_tokens": special,
                    "strict": special,
                }
            }
        )
        corpus = open_corpus(config.data, seq_len=3 if "text" in record else 63, batch_size=8, seed=0)
        assert (0 in corpus.train.host_batch(0)["targets"]) == special
        assert ("--special-tokens" in capsys.readouterr().err) != special


def test_prepare_takes_the_options_and_inspect_shows_the_loss(tmp_path, cli):
    (tmp_path / "own.jinja").write_text(THINKS)
    chats = write_jsonl(tmp_path / "a.jsonl", [{"messages": [*ELM, user("More?"), reply("a<call>")]}])
    options = ["--chat-template", tmp_path / "own.jinja", "--chat-variable", "enable_thinking=false"]
    tokenizer = ["--tokenizer", tokenizer_with(tmp_path, None), "--special-tokens"]
    said = cli("prepare", chats, "--out", tmp_path / "out", *tokenizer, *options).stderr
    assert "Warning" not in said and documents(open_prepared(tmp_path / "out"))[0].startswith("Quick. ")
    assert json.loads(cli("inspect", tmp_path / "out", "--loss").stdout) == ["Elm<close>", "a<call><close>"]


def test_a_bos_or_separator_that_the_text_spells_is_not_doubled(tmp_path):
    tokenizer = configure(load_tokenizer(sentencepiece_tokenizer(tmp_path / "spm")), None, True)
    prepare(find_sources([write_jsonl(tmp_path / "a.jsonl", ["<s>the</s>\n"])]), tmp_path / "out", tokenizer)
    bare = prepared(write_jsonl(tmp_path / "b.jsonl", ["the"]), tokenizer=tmp_path / "spm")
    assert open_prepared(tmp_path / "out").identity == bare.identity
