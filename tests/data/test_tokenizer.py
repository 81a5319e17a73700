import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import reference
from texts import (
    byte_level_tokenizer,
    documents,
    prepared,
    prose,
    sentencepiece_tokenizer,
    tokens,
    write_jsonl,
)

from treadle.data import describe
from treadle.data.rules import Rules
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError

BYTE = load_tokenizer("byte")


@given(st.text())
def test_the_byte_tokenizer_is_utf_8_and_its_saved_definition_agrees(text):
    library = Tokenizer("byte", BYTE._definition, BYTE.settings)
    assert BYTE.encode(text) == library.encode(text) == list(text.encode())
    assert BYTE.decode([*text.encode(), 256]) == f"{text}<|endoftext|>"


@pytest.mark.parametrize("make", [lambda folder: "byte", byte_level_tokenizer, sentencepiece_tokenizer])
def test_a_saved_tokenizer_comes_back_the_same_and_counts_bytes(tmp_path, make):
    first, text = load_tokenizer(make(tmp_path / "first")), prose(100)
    first.save(tmp_path / "saved")
    second = load_tokenizer(tmp_path / "saved" / "tokenizer.json")
    assert (type(second), second.identity, second.settings) == (type(first), first.identity, first.settings)
    ids = second.encode(text)
    assert second.decode(ids) == text  # Which truncation in the tokenizer.json would have cut.
    space_before = make is sentencepiece_tokenizer
    assert second.byte_lengths()[[*ids, second.eos_id]].sum() == len(text.encode()) + space_before


def test_special_token_text_stays_text_even_where_the_model_has_it_as_a_piece(tmp_path):
    pieces = [["<unk>", 0], ["</s>", 0], *([character, -5] for character in "</s>a\n")]
    model = {"type": "Unigram", "unk_id": 0, "vocab": pieces}
    (tmp_path / "tokenizer.json").write_text(json.dumps({"version": "1.0", "model": model}))
    for tokenizer in (load_tokenizer(tmp_path), load_tokenizer(byte_level_tokenizer(tmp_path / "bpe")), BYTE):
        text = f"a{tokenizer.settings['eos_token']}a"
        assert tokenizer.eos_id not in tokenizer.encode(text)
        assert tokenizer.byte_lengths()[tokenizer.encode(text)].sum() == len(text)
        assert tokenizer.encode(text, special=True)[1] == tokenizer.eos_id


def test_a_bos_appears_only_where_the_tokenizer_calls_for_it(tmp_path):
    settings = {"specials": ("<|endoftext|>", "<b>"), "bos_token": {"content": "<b>"}}
    named = load_tokenizer(byte_level_tokenizer(tmp_path / "named", **settings))
    asked = load_tokenizer(byte_level_tokenizer(tmp_path / "asked", add_bos_token=True, **settings))
    assert (named.bos_id, asked.bos_id) == (None, named.eos_id + 1)
    assert named.identity != asked.identity
    assert load_tokenizer(sentencepiece_tokenizer(tmp_path / "framed")).bos_id == 1


def test_a_tokenizer_with_no_separator_is_given_one_and_says_so(tmp_path, capsys):
    tokenizer = load_tokenizer(byte_level_tokenizer(tmp_path / "bpe", specials=()))
    assert (tokenizer.eos_id, tokenizer.vocab_size) == (264, 265)
    assert tokenizer.decode([264]) == "<|endoftext|>"
    assert "was added" in capsys.readouterr().err


@pytest.mark.parametrize(
    "content", [None, "", "[]", '{"a": 0}', '{"model": {"vocab": {"a": 0}, "type": "Odd"}}']
)
def test_a_file_that_is_no_tokenizer_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(InputError, match=r"tokenizer\.json"):
        load_tokenizer(tmp_path / "tokenizer.json")


def test_a_name_with_no_network_and_no_cached_copy_is_a_short_error(tmp_path, cli):
    env = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_CACHE": str(tmp_path)}
    done = cli("prepare", __file__, "--out", tmp_path / "out", "--tokenizer", "some/model", env=env, status=2)
    assert "no copy is cached" in done.stderr
    assert len(done.stderr.splitlines()) == 1


@pytest.mark.parametrize("make", [lambda folder: "byte", sentencepiece_tokenizer])
def test_a_long_document_is_decoded_in_pieces_without_loss(tmp_path, monkeypatch, make):
    monkeypatch.setattr(describe._decode, "__defaults__", (37,))
    texts = [prose(500), "short"]
    assert (
        documents(prepared(write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=make(tmp_path / "t"))) == texts
    )


NAMES = [
    "openai-community/gpt2",
    "HuggingFaceTB/SmolLM2-135M-Instruct",
    "FacebookAI/roberta-base",
    "google-t5/t5-small",
]
CHAT = [{"role": role, "content": f"{role} says\nthis."} for role in ["user", "assistant"] * 2]
TRANSFORMERS = """
from transformers import AutoTokenizer
texts, chat, names = json.load(open(sys.argv[1]))
loaded = [AutoTokenizer.from_pretrained(name) for name in names]
ids = [one(texts, split_special_tokens=True)["input_ids"] for one in loaded]
print(json.dumps([ids, loaded[1].apply_chat_template(chat, return_dict=False)]))
"""


@pytest.mark.slow
def test_real_tokenizers_give_the_tokens_of_transformers(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.data.read.text.BLOCK", 200)
    monkeypatch.setattr("treadle.data.read.text._SEARCH", 200)
    texts = [prose(2000), Path(json.decoder.__file__).read_text(), "One <|endoftext|> two<|im_end|>."]
    (tmp_path / "asked.json").write_text(json.dumps([texts, CHAT, NAMES]))
    expected, chat = reference(TRANSFORMERS, tmp_path / "asked.json")
    for name, ids in zip(NAMES, expected, strict=True):
        # One of the vocabularies lacks the emoji and Chinese, and must replace them as transformers does.
        dataset = prepared(
            write_jsonl(tmp_path / "a.jsonl", texts), tokenizer=name, rules=Rules(strict=False)
        )
        eos = dataset.tokenizer.eos_id
        assert tokens(dataset).tolist() == [i for one in ids for i in one + [eos] * (one[-1] != eos)], name
    dataset = prepared(write_jsonl(tmp_path / "b.jsonl", [{"messages": CHAT}]), tokenizer=f"hf:{NAMES[1]}")
    assert tokens(dataset).tolist() == chat[:-1]  # Less the newline after the last turn.
    learned = tokens(dataset)[dataset.mask.read(0, len(dataset.mask)) == 1]
    assert dataset.tokenizer.decode(learned) == "assistant says\nthis.<|im_end|>" * 2
    assert (
        prepared(write_jsonl(tmp_path / "c.jsonl", ["a\x04b"]), tokenizer=NAMES[1]).manifest["unknown"] == 1
    )


@pytest.mark.slow
def test_tokenizers_0_2x_gives_the_same_dataset(tmp_path, cli):
    package = Path(reference("import tokenizers; print(json.dumps(tokenizers.__path__[0]))"))
    (old := tmp_path / "old").mkdir()
    for part in package.parent.glob("tokenizers*"):
        (old / part.name).symlink_to(part)
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(old), *filter(None, sys.path)])}
    source = write_jsonl(tmp_path / "a.jsonl", [prose(500), "One <|endoftext|> two </s>."])
    for name in (NAMES[0], sentencepiece_tokenizer(tmp_path / "spm"), byte_level_tokenizer(tmp_path / "bpe")):
        new = prepared(source, tokenizer=name)
        cli("prepare", source, "--out", out := Path(f"{new.folder}-old"), "--tokenizer", name, env=env)
        manifest = json.loads((out / "manifest.json").read_text())
        assert manifest["tokenizer"]["library"].startswith("tokenizers 0.2")
        assert manifest["tokenizer"]["identity"] == new.tokenizer.identity
        assert np.array_equal(np.fromfile(out / "shards" / "00000.tokens", "<u2"), tokens(new))
