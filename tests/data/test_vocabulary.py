import json
import sys
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from reference import reference
from texts import documents, prepared, prose, write_jsonl

from treadle.data.read.sources import find_sources
from treadle.data.tokenizer import load_tokenizer
from treadle.data.vocabulary import PATTERN, train_tokenizer
from treadle.errors import InputError

TEXTS = [prose(500), Path(json.decoder.__file__).read_text(), "=" * 300 + " 1234567 aaaaaaa"]
UNSEEN = Path(json.encoder.__file__).read_text() + prose(50, seed=1) + "\x04 <|im_end|>"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trained")
    sources = find_sources([write_jsonl(folder / "a.jsonl", TEXTS)])
    train_tokenizer(sources, folder / "out", 800, special=["<|im_end|>"])
    return folder / "out"


@pytest.fixture(scope="module")
def tokenizer(folder):
    return load_tokenizer(folder)


def test_it_has_the_size_asked_for_and_encodes_as_the_library_that_trained_it(tokenizer):
    assert (tokenizer.vocab_size, tokenizer.special) == (800, {"<|endoftext|>": 798, "<|im_end|>": 799})
    library = pytest.importorskip("rustbpe", reason="rustbpe is not installed").Tokenizer()
    library.train_from_iterator(iter(TEXTS), 798, pattern=PATTERN)
    for text in (*TEXTS, UNSEEN):
        assert tokenizer.encode(text) == library.encode(text)


@given(st.text())
def test_any_text_comes_back(tokenizer, text):
    assert tokenizer.decode(tokenizer.encode(text)) == text


@pytest.mark.slow
def test_the_command_learns_from_chats_and_says_when_the_text_is_too_little(tmp_path, cli):
    chat = [{"role": "user", "content": "warp"}, {"role": "assistant", "content": "weft"}]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": chat}])
    done = cli("tokenizer", source, "--vocab-size", 1000, "--out", tmp_path / "out", "--json")
    assert "only 263 of the 1,000" in done.stderr and json.loads(done.stdout)["vocab_size"] == 263
    dataset = prepared(write_jsonl(tmp_path / "b.jsonl", ["weft"]), tokenizer=tmp_path / "out")
    assert (documents(dataset), len(dataset.tokens)) == (["weft"], 2)


@pytest.mark.parametrize(
    ("content", "size", "special", "reason"),
    [
        ('{"text": "ab"}\n', 256, [], "Give from 257"),
        ('{"text": "ab"}\n', 300, ["ab"], "ordinary token"),
        ('{"text": ""}\n', 300, [], "holds no text"),
        ('{"text": "ab"}\n{"text": \n', 300, [], "line 2.*--skip-bad"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(tmp_path, content, size, special, reason):
    (source := tmp_path / "a.jsonl").write_text(content)
    with pytest.raises(InputError, match=reason):
        train_tokenizer(find_sources([source]), tmp_path / "out", size, special=special)
    assert list(tmp_path.iterdir()) == [source]


def test_a_tokenizer_is_never_overwritten_and_a_missing_library_is_named(folder, monkeypatch):
    sources = find_sources([folder.parent / "a.jsonl"])
    with pytest.raises(InputError, match="not an empty folder"):
        train_tokenizer(sources, folder, 300)
    monkeypatch.setitem(sys.modules, "rustbpe", None)
    with pytest.raises(InputError, match="pip install rustbpe"):
        train_tokenizer(sources, folder.parent / "other", 300)


@pytest.mark.slow
def test_transformers_loads_it_and_gives_the_same_ids(folder, tokenizer):
    code = (
        "from transformers import AutoTokenizer\n"
        "one = AutoTokenizer.from_pretrained(sys.argv[1])\n"
        "ids = one.encode(json.loads(sys.argv[2]))\n"
        "print(json.dumps([ids, one.decode(ids), len(one), one.eos_token_id]))"
    )
    assert reference(code, folder, json.dumps(UNSEEN)) == [
        tokenizer.encode(UNSEEN, special=True),
        UNSEEN,
        800,
        798,
    ]
