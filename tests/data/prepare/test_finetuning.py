import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from texts import byte_level_tokenizer, prepared, sentencepiece_tokenizer, tokens, write_jsonl

from treadle.data.config import DataConfig, MixtureEntry
from treadle.data.corpus import open_corpus, open_evaluation
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError

CHATML = (
    "{% for m in messages %}{% if m.role == 'tool' %}{{ raise_exception('no tools') }}{% endif %}"
    "<|im_start|>{{ m.role }}\n{{ m.content | trim }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TURNS = [
    ("system", "Be brief."),
    ("user", "Yes? <|im_end|>"),
    ("assistant", "Yes "),
    ("user", "No?"),
    ("assistant", "No"),
]
MESSAGES = [{"role": role, "content": content} for role, content in TURNS]
PAIRS = [{"prompt": f"Q{i}" + "?" * (i % 7), "completion": f"={i}"} for i in range(40)]


@pytest.fixture
def chatml(tmp_path):
    specials = ("<|im_start|>", "<|im_end|>")
    return byte_level_tokenizer(
        tmp_path / "chatml", specials=specials, eos_token="<|im_end|>", chat_template=CHATML
    )


def learned(dataset):
    return dataset.tokenizer.decode(tokens(dataset)[dataset.mask.read(0, len(dataset.mask)) == 1])


def opened(path, seq_len=16, batch_size=4, **settings):
    return open_corpus(DataConfig(str(path), **settings), seq_len=seq_len, batch_size=batch_size, seed=0)


def weighted(batches, count, tokenizer=None):
    """For each row, its inputs and the targets that have weight."""
    decode = (tokenizer or load_tokenizer("byte")).decode
    all_ = [batches.host_batch(index) for index in range(count)]
    rows = (row for b in all_ for row in zip(b["inputs"], b["targets"], b["weights"], strict=True))
    return [(decode(inputs), decode(targets[weights == 1])) for inputs, targets, weights in rows]


def test_the_loss_is_on_the_completion_and_its_end(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", [{"question": "the in", "answer": "the"}])
    dataset = prepared(
        source, tokenizer=sentencepiece_tokenizer(tmp_path / "spm"), text_field="question,answer"
    )
    assert dataset.tokenizer.decode(tokens(dataset)) == "<s> the inthe</s>"
    assert learned(dataset) == "the</s>"


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_the_loss_is_on_each_reply_and_the_end_of_its_turn(tmp_path, chatml, name):
    write_jsonl(tmp_path / "a.jsonl", [{"id": "1", "messages": MESSAGES}])
    pyarrow.parquet.write_table(pyarrow.table({"messages": [MESSAGES]}), tmp_path / "a.parquet")
    dataset = prepared(tmp_path / name, tokenizer=chatml)
    expected = "\n".join(f"<|im_start|>{role}\n{content.strip()}<|im_end|>" for role, content in TURNS)
    assert dataset.tokenizer.decode(tokens(dataset)) == expected
    assert learned(dataset) == "Yes<|im_end|>No<|im_end|>"
    # Not the one that the user typed.
    assert np.count_nonzero(tokens(dataset) == dataset.tokenizer.eos_id) == 5


def test_replies_inside_a_prompt_of_messages_have_no_loss(tmp_path, chatml):
    source = write_jsonl(tmp_path / "a.jsonl", [{"prompt": MESSAGES[:4], "completion": MESSAGES[4:]}])
    assert learned(prepared(source, tokenizer=chatml)) == "No<|im_end|>"


def test_a_tokenizer_with_no_template_gets_a_plain_one_and_says_so(tmp_path, capsys):
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": MESSAGES[3:]}])
    [(inputs, targets)] = weighted(opened(source, 32, 1, holdout=0).train, 1)
    assert inputs.startswith("user:\nNo?\nassistant:\nNo<|endoftext|>")
    assert targets == "No<|endoftext|>"
    assert "no chat template" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("messages", "reason"),
    [(MESSAGES[:2], "nothing to learn"), ([{"role": "tool"}, *MESSAGES], "no tools"), (["hi"], "a role")],
)
def test_a_chat_that_cannot_be_learned_is_a_broken_record(tmp_path, chatml, messages, reason):
    with pytest.raises(InputError, match=f"line 2: .*{reason}"):
        prepared(
            write_jsonl(tmp_path / "a.jsonl", [{"messages": MESSAGES}, {"messages": messages}]),
            tokenizer=chatml,
        )


@pytest.mark.parametrize("pack", [False, True])
def test_an_epoch_and_its_holdout_have_each_completion_once_after_its_whole_prompt(tmp_path, pack):
    corpus = opened(write_jsonl(tmp_path / "a.jsonl", PAIRS), batch_size=1, pack=pack)
    steps, held = round(1 / corpus.epochs(1)[""]), corpus.validation[""]
    seen = []
    for inputs, targets in weighted(corpus.train, steps) + weighted(held, held.count):
        for completion in targets.split("<|endoftext|>")[:-1]:
            seen.append(int(completion[1:]))
            assert PAIRS[seen[-1]]["prompt"] + completion in inputs
    assert sorted(seen) == list(range(40))
    assert held.count == 4
    assert steps < 30 if pack else steps == 36


def test_records_longer_than_a_row_keep_their_prompts_and_are_reported(tmp_path, capsys):
    records = [{"prompt": "p" * p, "completion": "c" * c} for p, c in [(2, 2), (5, 20), (30, 2)]]
    source = write_jsonl(tmp_path / "a.jsonl", records)
    rows = weighted(opened(source, 8, 2, holdout=0, max_lost=1).train, 1)
    assert sorted(targets for _, targets in rows) == ["cc<|endoftext|>", "cccc"]
    said = capsys.readouterr().err
    assert "1 are cut short at the end, and 1 are left out" in said
    assert "seq_len=32 would fit" in said
    with pytest.raises(InputError, match="every prompt is longer"):
        opened(source, 1, holdout=0)


def test_evaluation_counts_the_completions_only(tmp_path):
    source = write_jsonl(tmp_path / "a.jsonl", PAIRS[:3])
    batches = open_evaluation(source, load_tokenizer("byte"), seq_len=16, batch_size=2)
    assert [targets[:2] for _, targets in weighted(batches, batches.count)] == ["=0", "=1", "=2", ""]


def test_packing_refuses_chats_whose_turns_end_with_the_separator(tmp_path, chatml):
    with pytest.raises(InputError, match="would cut the records"):
        opened(
            write_jsonl(tmp_path / "a.jsonl", [{"messages": MESSAGES}] * 3), tokenizer=str(chatml), pack=True
        )


def test_text_and_records_go_together_in_a_mixture_but_not_in_a_dataset(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    (raw / "a.txt").write_text("x" * 500)
    write_jsonl(raw / "b.jsonl", PAIRS)
    with pytest.raises(InputError, match="both plain text and fine-tuning"):
        prepared(raw)
    config = DataConfig({name: MixtureEntry(str(raw / name)) for name in ("a.txt", "b.jsonl")})
    rows = weighted(open_corpus(config, seq_len=16, batch_size=4, seed=0).train, 1)
    assert (
        sorted(targets[0] if targets[0] == "=" else targets for _, targets in rows)
        == ["="] * 2 + ["x" * 16] * 2
    )
