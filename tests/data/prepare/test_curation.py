import json
import re
import sys

import numpy as np
import pyarrow.parquet
import pytest
from chats import call, reply, user
from hypothesis import given, settings
from hypothesis import strategies as st
from texts import documents, prepared, prose, write_jsonl

from treadle.data.prepare import build, drafts, engine, share
from treadle.data.prepare.curation import Curation, Filter
from treadle.data.prepare.exclusion import Words
from treadle.data.read.sources import find_sources
from treadle.data.rules import Rules
from treadle.data.store.dataset import verify
from treadle.errors import InputError

QUESTION = "If a train leaves the old station at nine and goes sixty miles an hour, when is it there?"


@pytest.fixture(autouse=True)
def small_shards(monkeypatch):
    monkeypatch.setattr(build, "SMALLEST_SHARD", 1000)


def own_filter(folder, body):
    (path := folder / f"own{len(list(folder.iterdir()))}.py").write_text(f"def keep(doc):\n    {body}\n")
    return Filter.named(f"{path}:keep")


def curated(source, out=None, workers=1, **asked):
    return prepared(source, out, workers=workers, curation=Curation(**asked))


def content(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@settings(max_examples=8)
@given(seeds=st.lists(st.integers(0, 12), min_size=1, max_size=40))
def test_dedup_keeps_the_first_of_each_text(tmp_path_factory, seeds):
    texts = [prose(9 * seed, seed) for seed in seeds]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(drafts, "_DOCUMENTS", 3)
        patch.setattr(drafts, "_TOKENS", 200)
        dataset = curated(write_jsonl(tmp_path_factory.mktemp("dedup") / "a.jsonl", texts), dedup=True)
    assert documents(dataset) == list(dict.fromkeys(texts))
    assert dataset.manifest["duplicates"] == len(texts) - len(set(texts))
    verify(dataset)


def test_a_long_text_is_a_copy_in_any_format_and_only_if_it_is_equal_to_the_end(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.data.read.text.BLOCK", 300)
    monkeypatch.setattr("treadle.data.read.text._SEARCH", 100)
    (raw := tmp_path / "raw").mkdir()
    (raw / "a.txt").write_text(text := prose(900))
    write_jsonl(raw / "b.jsonl", [text, text + "!"])
    assert documents(curated(raw, dedup=True)) == [text, text + "!"]


def test_records_are_copies_only_with_the_same_mask(tmp_path):
    records = [{"prompt": p, "completion": c} for p, c in [("ab", "c"), ("a", "bc"), ("ab", "c")]]
    dataset = curated(write_jsonl(tmp_path / "a.jsonl", records), dedup=True)
    assert dataset.mask.read(0, 8).tolist() == [0, 0, 1, 1, 0, 1, 1, 1]
    assert [dataset.manifest[key] for key in ("documents", "duplicates", "loss_tokens")] == [2, 1, 5]


@pytest.mark.slow
def test_all_three_are_counted_and_give_the_same_bytes_for_any_workers(tmp_path, cli):
    texts = [prose(30, seed) for seed in range(30)]
    source = write_jsonl(
        tmp_path / "a.jsonl", [*texts, "drop", "", f"Q: {QUESTION}", *map(str.upper, texts[:4])]
    )
    evaluation = write_jsonl(
        tmp_path / "e.jsonl", [{"question": QUESTION, "answer": 1}, {"question": "Short"}]
    )
    own = own_filter(tmp_path, "print('noise'); return doc != 'drop' and doc.lower()")
    asked = {"dedup": True, "filter": own, "exclude": find_sources([evaluation])}
    one, three = (curated(source, workers=n, **asked) for n in (1, 3))
    assert documents(one) == [text.lower() for text in texts]
    assert content(one.folder) == content(three.folder)
    flags = ["--dedup", "--filter", f"{own.file}:keep", "--exclude", evaluation, "--json"]
    done = cli("prepare", source, "--out", tmp_path / "out", *flags)
    assert [json.loads(done.stdout)[key] for key in ("filtered", "excluded", "duplicates")] == [1, 1, 4]
    assert "kept (35 rewritten), 1 empty, 0 skipped, 1 filtered out, 1 excluded, 4 duplicates" in done.stderr
    assert "1 of the 2 records" in done.stderr


def test_a_stopped_dedup_keeps_its_drafts_and_an_edited_filter_does_not(tmp_path, monkeypatch):
    texts, out = [prose(30, seed % 9) for seed in range(30)], tmp_path / "out"
    source, own = write_jsonl(tmp_path / "a.jsonl", texts), own_filter(tmp_path, "return doc.upper()")
    for asked in ({"filter": own}, {}):
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(build, "join_checksums", lambda *_: 1 / 0)
            curated(source, out, dedup=True, **asked)
    monkeypatch.setattr(share, "make_shard", pytest.fail)
    assert documents(curated(source, out, dedup=True)) == texts[:9]
    with pytest.raises(InputError, match="other options"):
        curated(source, out)


def test_a_filter_gets_and_returns_the_parts_of_a_record(tmp_path):
    pairs = write_jsonl(tmp_path / "a.jsonl", [{"prompt": "a", "completion": text} for text in "bc"])
    own = own_filter(tmp_path, "return doc | {'prompt': 'x'} if doc['completion'] == 'b' else None")
    assert documents(curated(pairs, filter=own)) == ["xb"]
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    own = own_filter(tmp_path, "return [one | {'content': one['content'] * 3} for one in doc]")
    dataset = curated(write_jsonl(tmp_path / "b.jsonl", [{"messages": messages}]), filter=own)
    assert (documents(dataset), dataset.manifest["rewritten"]) == (["user:\naaa\nassistant:\nbbb"], 1)


@pytest.mark.parametrize(
    ("body", "problem"),
    [
        ("return 1 / (doc != 'b') > 0", r"a\.jsonl, line 2: the filter raised ZeroDivisionError.*py, line 2"),
        ("return len(doc)", "line 1: the filter returned int"),
        ("return False", "holds no text .*2 filtered.* Check --filter"),
        ("return (", "does not import: SyntaxError"),
        ("pass\ndel keep", "has no function keep"),
    ],
)
def test_a_faulty_filter_is_an_error_even_with_skip_bad(tmp_path, body, problem):
    source = write_jsonl(tmp_path / "a.jsonl", ["a", "b"])
    with pytest.raises(InputError, match=problem):
        prepared(source, skip_bad=True, curation=Curation(own_filter(tmp_path, body)))


@given(texts=st.lists(st.text("abAé世界 \n,", max_size=30), max_size=5), words=st.integers(1, 4))
def test_runs_have_equal_hashes_just_when_they_have_equal_letters(texts, words):
    expected = []
    for owner, text in enumerate(texts):
        found = re.findall("[世界]|[abé]+", text.lower().replace(",", ""))
        expected += [("".join(found[at : at + words]), owner) for at in range(len(found) - words + 1)]
    hashes, firsts = (found := Words(texts)).runs(words)
    assert hashes.tolist() == [found.hash_of(first, words) for first in firsts]
    runs = [run for run, _ in expected]
    assert found.owners[firsts].tolist() == [owner for _, owner in expected]
    assert len(set(zip(runs, hashes.tolist(), strict=True))) == len(set(runs)) == len(set(hashes.tolist()))


def test_thirteen_shared_words_exclude_a_document_wherever_they_lie(tmp_path, monkeypatch):
    monkeypatch.setattr("treadle.data.read.text.BLOCK", 30)
    monkeypatch.setattr("treadle.data.read.text._SEARCH", 10)
    words = QUESTION.split()
    twelve, thirteen = (" ".join(words[2 : 2 + n]) for n in (12, 13))
    kept = [f"Quiz {twelve} and so on", " ".join(words[:9]), " ".join(words[9:])]
    source = write_jsonl(
        tmp_path / "a.jsonl", [prose(40) + " " + thirteen.upper().replace(" ", ",\n"), *kept]
    )
    evaluation = write_jsonl(tmp_path / "e.jsonl", [{"context": " ".join(words[:9]), "choices": [kept[2]]}])
    assert documents(curated(source, exclude=find_sources([evaluation]))) == kept
    assert documents(curated(source, exclude=find_sources([evaluation]), exclude_words=12)) == kept[1:]
    with pytest.raises(InputError, match="no text of 6 words"):
        curated(source, exclude=find_sources([write_jsonl(tmp_path / "short.jsonl", [" ".join(words[:5])])]))


@pytest.mark.parametrize(
    ("name", "content", "records"),
    [
        ("no-header.csv", f'"{QUESTION}",yes,no,A\n{"word " * 13},yes,no,B\n', 2),
        ("equal-names.csv", f'q,q\n"{QUESTION}",{"word " * 13}\n', 1),
        ("as-json.jsonl", json.dumps({"messages": json.dumps([user(QUESTION.replace(" ", "\n"))])}), 1),
        ("binary.parquet", {"q": [QUESTION.encode()], "image": [b"\xff\xd8"]}, 1),
    ],
)
def test_all_the_text_of_an_evaluation_set_excludes(tmp_path, name, content, records):
    if isinstance(content, str):
        (tmp_path / name).write_text(content)
    else:
        pyarrow.parquet.write_table(pyarrow.table(content), tmp_path / name)
    source = write_jsonl(tmp_path / "a.jsonl", [QUESTION, "kept"])
    dataset = curated(source, exclude=find_sources([tmp_path / name]))
    counts = dataset.manifest["curation"]["exclude"]
    assert (documents(dataset), counts["records"], counts["too_short"]) == (["kept"], records, 0)


def test_json_in_an_evaluation_set_that_is_no_chat_is_matched_as_written(tmp_path):
    source = write_jsonl(
        tmp_path / "a.jsonl", [text := json.dumps([{"n": n, "a": "b"} for n in range(4)]), "a"]
    )
    assert documents(curated(source, exclude=find_sources([write_jsonl(tmp_path / "e.jsonl", [text])]))) == [
        "a"
    ]


def test_a_number_of_words_needs_an_evaluation_set():
    with pytest.raises(InputError, match="does nothing alone"):
        Curation(exclude_words=8)


def test_a_cell_of_an_evaluation_set_that_does_not_decode_is_an_error(tmp_path):
    (path := tmp_path / "e.csv").write_text(f'q,a\n"{QUESTION}",x\nCafé,x\n', "latin-1")
    with pytest.raises(InputError, match=r"e\.csv, line 3: .*UTF-8"):
        curated(write_jsonl(tmp_path / "a.jsonl", ["a"]), exclude=find_sources([path]))


def test_reasoning_and_tool_calls_are_searched_for_an_evaluation_set(tmp_path):
    extras = [{"thinking": QUESTION}, {"tool_calls": [call("search", query=QUESTION)]}, {}]
    source = write_jsonl(tmp_path / "a.jsonl", [{"messages": [user("?"), reply("a", **x)]} for x in extras])
    curation = Curation(exclude=find_sources([write_jsonl(tmp_path / "e.jsonl", [QUESTION])]))
    dataset = prepared(source, curation=curation, rules=Rules(strict=False))  # No template writes the call.
    assert (dataset.manifest["excluded"], dataset.manifest["documents"]) == (2, 1)


def test_without_duckdb_the_command_to_install_it_comes_before_any_work(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "duckdb", None)
    with pytest.raises(InputError, match="pip install duckdb"):
        curated(write_jsonl(tmp_path / "a.jsonl", ["a"]), tmp_path / "out", dedup=True)
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_copies_are_found_among_more_hashes_than_the_engine_may_hold(tmp_path):
    keys = np.random.default_rng(0).integers(2**22, size=2**22, dtype=np.uint64)
    rows = np.column_stack(
        [keys * np.uint64(0x9E3779B97F4A7C15), ~keys, np.arange(len(keys), dtype=np.uint64)]
    )
    assert rows.nbytes > 2 * engine.memory_limit(len(rows))
    found = engine.query(drafts._LATER_COPIES, ["high", "low", "document"], np.split(rows, 128), tmp_path)
    later = np.ones(len(keys), bool)
    later[np.unique(keys, return_index=True)[1]] = False
    assert np.array_equal(np.concatenate(list(found)), np.flatnonzero(later))
