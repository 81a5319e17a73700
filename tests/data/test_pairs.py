import csv
import json

import chats
import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from chats import reply, user
from hypothesis import given, settings
from hypothesis import strategies as st
from texts import prepared, write_jsonl

from treadle.data.config import DataConfig, MixtureEntry
from treadle.data.corpus import open_corpus
from treadle.data.describe import describe_step
from treadle.data.pairs import PairSource
from treadle.data.prepare.curation import Curation, Filter
from treadle.data.sampling.pairs import SIDES
from treadle.errors import InputError

FIELDS = "prompt,chosen,rejected"
ASKED, YES, NO = [user("Well?")], [reply("Yes.")], [reply("No.")]


def corpus_of(path, rows=1, seq_len=64, **options):
    config = PairSource().settled(
        DataConfig(path if isinstance(path, dict) else str(path), **{"holdout": 0} | options)
    )
    return PairSource().open(config, seq_len=seq_len, batch_size=rows, seed=0)


def pairs_in(batch):
    """Each row's prompt and two replies, as bytes with 256 for the separator."""
    return sorted(
        (
            batch["inputs"][row, : batch["weights"][row].argmax() + 1].tolist(),
            *(batch[f"{side}targets"][row][batch[f"{side}weights"][row] > 0].tolist() for side in SIDES),
        )
        for row in np.flatnonzero(batch["weights"].any(1))
    )


@settings(max_examples=20)
@given(
    st.lists(
        st.tuples(st.text("ab é", min_size=1, max_size=9), *[st.text("cd\n", max_size=9)] * 2), max_size=6
    )
)
def test_an_epoch_has_each_pair_once_cut_to_the_row(tmp_path_factory, texts):
    texts = [("a", "c", "d"), *texts]
    records = [dict(zip(FIELDS.split(","), each, strict=True)) for each in texts]
    expected = sorted(
        ([*prompt.encode()], *([*side.encode(), 256][: 11 - len(prompt.encode())] for side in sides))
        for prompt, *sides in texts
        if len(prompt.encode()) <= 10 and sides[0] != sides[1]
    )
    path = write_jsonl(tmp_path_factory.mktemp("pairs") / "a.jsonl", records)
    corpus = corpus_of(path, len(expected), 10, max_lost=1)
    batch = corpus.train.host_batch(0)
    assert pairs_in(batch) == expected
    declared = {
        name: ((len(expected), *each.shape), each.dtype) for name, each in PairSource().arrays(10).items()
    }
    assert {name: (x.shape, x.dtype) for name, x in batch.items()} == declared


@pytest.mark.parametrize(
    ("suffix", "record"),
    [
        ("jsonl", {"chosen": ASKED + YES, "rejected": ASKED + NO}),
        (
            "parquet",
            {"prompt": "Well?", "chosen": ASKED + YES, "rejected": ASKED + NO, "messages": ASKED + YES},
        ),
        ("jsonl", {"prompt": ASKED, "chosen": ASKED + YES, "rejected": ASKED + NO}),
        ("jsonl", {"prompt": "Well?", "chosen": YES, "rejected": NO}),
        ("jsonl", {"Prompt": ASKED, "Chosen": "Yes.", "Rejected": "No."}),
        (
            "jsonl",
            {
                "prompt": [{"from": "human", "value": "Well?"}],
                "chosen": {"from": "gpt", "value": "Yes."},
                "rejected": NO,
            },
        ),
        ("csv", {"prompt": json.dumps(ASKED), "chosen": json.dumps(YES), "rejected": json.dumps(NO)}),
    ],
)
def test_every_form_of_a_chat_gives_the_same_pair(tmp_path, suffix, record):
    path = tmp_path / f"pairs.{suffix}"
    if suffix == "parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist([record]), path)
    elif suffix == "csv":
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([record, record.values()])
    else:
        write_jsonl(path, [record])
    expected = ([*b"user:\nWell?\nassistant:\n"], [*b"Yes.", 256], [*b"No.", 256])
    assert pairs_in(corpus_of(path).train.host_batch(0)) == [expected]


@pytest.mark.parametrize(
    ("record", "message"),
    [
        ({"prompt": "a", "chosen": "b", "rejected": None}, "line 2.*has no 'rejected'"),
        ({"prompt": "a", "chosen": 1, "rejected": "c"}, "'chosen' is int"),
        ({"chosen": YES, "rejected": NO}, "do not start alike"),
        ({"messages": ASKED, "chosen": "yes", "rejected": "no"}, "do not start alike.*FIELD,chosen,rejected"),
        (
            {"prompt": ASKED, "chosen": ASKED, "rejected": NO},
            "'chosen' has no message with the role 'assistant'",
        ),
        ({"prompt": ASKED, "chosen": YES, "rejected": [reply("No.", weight=0)]}, "scored whole"),
        ({"prompt": ASKED, "chosen": [1], "rejected": NO}, "neither text nor a list of messages"),
        ({"prompt": "", "chosen": "", "rejected": "c"}, "no 'prompt', though others in the file do"),
    ],
)
def test_a_broken_pair_is_named_or_skipped(tmp_path, record, message):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}, record])
    with pytest.raises(InputError, match=message):
        corpus_of(path)
    assert corpus_of(path, skip_bad=True).datasets[""].manifest["skipped"] == 1


def test_a_side_with_no_token_to_score_is_a_broken_pair(tmp_path):
    with pytest.raises(InputError, match="no token after the prompt"):
        corpus_of(write_jsonl(tmp_path / "a.jsonl", [{"prompt": "", "chosen": "", "rejected": "c"}]))


def test_a_last_turn_that_both_sides_repeat_is_not_doubled(tmp_path):
    prompt = [{"role": "system", "content": "Be brief."}, *ASKED]
    records = [{"prompt": prompt, "chosen": again + YES, "rejected": again + NO} for again in ([], ASKED)]
    first, second = pairs_in(corpus_of(write_jsonl(tmp_path / "a.jsonl", records), 2).train.host_batch(0))
    assert first == second


def test_a_spreadsheets_blank_row_is_counted_as_empty(tmp_path):
    (tmp_path / "a.csv").write_text("prompt,chosen,rejected\na,b,c\n,,\n")
    manifest = corpus_of(tmp_path / "a.csv").datasets[""].manifest
    assert (manifest["documents"], manifest["empty"]) == (1, 1)


def test_long_pairs_and_an_unread_prompt_are_told_of(tmp_path, capsys):
    records = [
        {"system": "s", "question": "q" * n, "chosen": "rc", "rejected": "r" * m}
        for n, m in [(1, 2), (1, 20), (9, 2)]
    ]
    path = write_jsonl(tmp_path / "a.jsonl", records)
    with pytest.raises(InputError, match=r"give system\+question,chosen,rejected"):
        corpus_of(path)
    with pytest.raises(InputError, match="'system' is not read"):
        corpus_of(path, text_field="question,chosen,rejected")
    corpus_of(path, seq_len=8, text_field="question,chosen,rejected", max_lost=1, ignore_fields=("system",))
    said = " ".join(capsys.readouterr().err.split())
    assert "2 of 3 pairs" in said and "1 are cut short" in said and "seq_len=21 would" in said
    with pytest.raises(InputError, match="images are left out"):
        corpus_of(
            write_jsonl(tmp_path / "b.jsonl", [records[0] | {"images": ["a.png"]}]),
            text_field="question,chosen,rejected",
        )
    with pytest.raises(InputError, match="has no pairs in 'qestion"):
        corpus_of(path, text_field="qestion,chosen,rejected")


def test_pairs_and_text_are_not_taken_for_each_other(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "chosen": "b", "rejected": "c"}])
    with pytest.raises(InputError, match="holds preference pairs"):
        open_corpus(
            DataConfig(str(prepared(path, text_field=FIELDS).folder)), seq_len=8, batch_size=1, seed=0
        )
    with pytest.raises(InputError, match="does not hold preference pairs"):
        corpus_of(prepared(path, text_field="prompt,chosen").folder)
    with pytest.raises(InputError, match=r"data\.pack=false"):
        corpus_of(path, pack=True)


def test_curation_mixtures_and_holding_out_keep_a_pair_whole(tmp_path):
    records = [{"prompt": [user(str(n // 2))], "chosen": YES, "rejected": NO} for n in range(12)]
    (tmp_path / "keep.py").write_text("def keep(pair): return pair['prompt'][0]['content'] != '0'")
    curation = Curation(Filter.named(f"{tmp_path}/keep.py:keep"), dedup=True)
    tokenizer = chats.tokenizer_with(tmp_path, chats.SIMPLE)
    dataset = prepared(
        write_jsonl(tmp_path / "a.jsonl", records), tokenizer=tokenizer, text_field=FIELDS, curation=curation
    )
    assert [dataset.manifest[key] for key in ("documents", "chats", "filtered", "duplicates")] == [5, 5, 2, 5]
    other = write_jsonl(
        tmp_path / "b.jsonl", [{"chosen": f"{n} Yes.", "rejected": f"{n} No."} for n in range(5)]
    )
    corpus = corpus_of(
        {"a": MixtureEntry(str(dataset.folder)), "b": MixtureEntry(str(other))}, 8, holdout=0.2
    )
    rows = describe_step(corpus, 1)["rows"]
    assert {row["source"] for row in rows} == {"a", "b"}
    assert all(row["text"].split("Yes.")[0] == row["rejected_text"].split("No.")[0] for row in rows)
    held = [pair for each in corpus.validation.values() for pair in pairs_in(each.host_batch(0))]
    assert len(held) == 2 and not any(pair in pairs_in(corpus.train.host_batch(0)) for pair in held)
