import json
import random

import pytest
from chats import reply, user
from texts import documents, prepared, write_jsonl

from treadle.data.prepare import exclusion
from treadle.data.prepare.curation import Curation
from treadle.data.read.sources import find_sources
from treadle.data.read.text import Part

SYSTEM = "You are a careful assistant at a library, and you answer each visitor in two plain sentences."
BRIEF = "You answer each visitor in one or two plain sentences, please."


def words(count, seed):
    draw = random.Random(seed)
    return " ".join(f"w{draw.randrange(10**6)}" for _ in range(count))


def chat(system, question, answer="Yes."):
    return {"messages": [{"role": "system", "content": system}, user(question), reply(answer)]}


def dropped(folder, records, evaluation):
    """The numbers of the `records` that are excluded. `evaluation` is records, or a path."""
    if isinstance(evaluation, list):
        evaluation = write_jsonl(folder / "e.jsonl", evaluation)
    source = write_jsonl(folder / "a.jsonl", records)
    kept = documents(prepared(source, curation=Curation(exclude=find_sources([evaluation]))))
    return [number for number, text in enumerate(documents(prepared(source))) if text not in kept]


@pytest.mark.parametrize("system", [SYSTEM, BRIEF])
@pytest.mark.parametrize(("records", "length"), [(1, 20), (2, 4), (30, 20), (30, 7), (30, 2)])
def test_a_shared_system_prompt_is_no_match_and_a_shared_question_is(tmp_path, system, records, length):
    asked = [chat(system, f"Who is {words(length, n)}?", words(1, -n)) for n in range(records)]
    clean = [chat(system, f"Who is {words(length, 1000 + n)}?") for n in range(20)]
    assert dropped(tmp_path, [*clean, asked[-1]], asked) == [20]


def test_a_question_is_found_without_the_prompt_that_it_came_with(tmp_path):
    questions = [words(length, length) for length in (6, 9, 11, 13, 30)]
    records = [*(f"Before. {question.upper()}? After." for question in questions), SYSTEM, words(5, 6)]
    assert dropped(tmp_path, records, [chat(SYSTEM, question) for question in questions]) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize("form", ["records", "files", "lines"])
def test_an_instruction_inside_the_prompts_is_boilerplate_in_any_format(tmp_path, form):
    prompts = [f"{SYSTEM} What is {n} times {n + 50}? {BRIEF}" for n in range(60)]
    (folder := tmp_path / "set").mkdir()
    if form == "records":
        write_jsonl(folder / "e.jsonl", [{"id": f"q{n}", "prompt": prompts[n]} for n in range(12)])
    elif form == "lines":
        (folder / "e.txt").write_text("\n".join(prompts[:12]))
    else:
        for n in range(12):
            (folder / f"{n}.json").write_text(json.dumps({"prompt": prompts[n]}))
    assert dropped(tmp_path, prompts[10:], folder) == [0, 1]


def test_a_short_question_is_found_without_the_fields_beside_it(tmp_path):
    chats = [chat(SYSTEM, f"What is {n} + {n + 50}?", str(2 * n + 50)) for n in range(20)]
    asked = [record | {"id": f"q{n}", "source": f"page {n}"} for n, record in enumerate(chats[:10])]
    assert dropped(tmp_path, chats[8:], asked) == [0, 1]


def test_each_of_several_instructions_is_boilerplate(tmp_path):
    asked = [f"{words(20, n % 5)} {words(15, 100 + n)}" for n in range(60)]
    clean = [f"{words(20, n)} {words(15, 200 + n)}" for n in range(5)]
    assert dropped(tmp_path, [*clean, asked[7]], asked) == [5]


def test_a_passage_with_several_questions_still_matches(tmp_path):
    asked = [{"context": words(40, n // 6), "question": words(9, 100 + n)} for n in range(24)]
    assert dropped(tmp_path, [words(40, 2), words(40, 9)], asked) == [0]


def test_a_question_that_is_asked_many_times_still_matches(tmp_path):
    asked = [{"id": f"try-{n}", "question": words(20, n % 2)} for n in range(64)]
    assert dropped(tmp_path, [words(20, 1), words(20, 2)], asked) == [0]


def test_a_system_message_that_is_one_records_own_still_matches(tmp_path):
    asked = [chat(words(20, n), "Well?") for n in range(4)]
    assert dropped(tmp_path, [words(20, 3), words(20, 4)], asked) == [0]


def test_each_document_is_counted_once_under_the_first_phrase_that_it_matches(tmp_path):
    path = write_jsonl(tmp_path / "e.jsonl", [chat(SYSTEM, words(30, n)) for n in range(3)])
    counts = exclusion.write_index(tmp_path / "index", find_sources([path]), 13)
    index = exclusion.Index(tmp_path / "index", 13)
    long = [Part(words(30, 0) + " ", True, False), Part(words(30, 2), False, True)]
    index.matches([*long, Part(words(30, 1)), Part(SYSTEM), Part(f"So: {words(30, 1)}")])
    phrases = exclusion.most_matched([index.phrases()] * 2)
    assert list(phrases.items()) == [(words(13, 1), 4), (words(13, 0), 2)]
    told = exclusion.describe_phrases(counts | {"phrases": phrases})
    assert f"4 documents: {words(13, 1)}\n" in told and "3 records: you are a careful assistant" in told


@pytest.mark.slow
def test_prepare_keeps_clean_chats_and_shows_what_matched(tmp_path, cli):
    chats = [chat(SYSTEM, words(20, n)) for n in range(200)]
    source, evaluation = (
        write_jsonl(tmp_path / "a.jsonl", chats),
        write_jsonl(tmp_path / "e.jsonl", chats[:3]),
    )
    done = cli("prepare", source, "--exclude", evaluation, "--out", tmp_path / "out", "--json")
    totals = json.loads(done.stdout)
    assert (totals["documents"], totals["excluded"], len(totals["exclude"]["phrases"])) == (197, 3, 3)
    assert "The phrases that excluded most:\n  1 document: " in done.stderr and words(8, 0) in done.stderr


@pytest.mark.parametrize("form", ["{0} {1}", "{1} {0}", "{0} {1} {0}"])
def test_a_short_question_is_found_without_the_instruction_on_its_line(tmp_path, form):
    questions = [words(length, length) for length in (5, 6, 9, 30)]
    asked = [{"id": f"q{n}", "question": form.format(SYSTEM, text)} for n, text in enumerate(questions)]
    assert dropped(tmp_path, [*(f"Before. {text} After." for text in questions), SYSTEM], asked) == [1, 2, 3]
