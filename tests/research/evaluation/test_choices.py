"""A user's own tasks, up to the model's answers and from them on."""

import gzip
import json
import math
import sys

import pytest
import quizzes
from hypothesis import given
from hypothesis import strategies as st

from treadle.cli.eval import command
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError
from treadle.research.evaluation import questions
from treadle.research.evaluation.choices import Choices
from treadle.research.evaluation.suite import Suite, open_tasks
from treadle.research.evaluation.task import Request, TaskSettings

BYTES = load_tokenizer("byte")
GOOD = {"context": "The cat", "choices": [" sat", " flew"], "answer": 0}


def posed(path, **settings):
    return [(each.context, each.continuation) for each in Choices(path).pose(TaskSettings(**settings), BYTES)]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ('{"context": "a", "choices": [" b"', "not valid JSON"),
        ("[1]", "not a JSON object"),
        ({"answer": None}, 'no "answer"'),
        ({"context": 3}, "not text"),
        ({"choices": " a"}, "not a list of texts"),
        ({"choices": [" a", ""]}, "choice 1 is empty"),
        ({"choices": [" a"]}, "all items have one choice or none"),
        ({"choices": [" a", "\ud800"]}, "surrogate"),
        ({"answer": 2}, "out of range: the choices count from 0 to 1"),
        ({"answer": -1}, "out of range"),
        ({"answer": 0.5}, "out of range"),
        ({"answer": True}, "not the number of a choice"),
        ({"choices": [" 1", " 2"], "answer": "1"}, "text or its number"),
        ({"answer": "A"}, "not the number of a choice"),
    ],
)
def test_a_bad_item_is_refused_with_its_line_and_the_number_of_others(line, said, tmp_path):
    bad = line if isinstance(line, str) else json.dumps(GOOD | line)
    (tmp_path / "quiz.jsonl").write_text(f"{json.dumps(GOOD)}\n\n{bad}\n{bad}\n")
    with pytest.raises(InputError, match=rf"quiz\.jsonl, line 3: .*{said}.* and 1 other\."):
        open_tasks(tmp_path / "quiz.jsonl")


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("quiz.jsonl", lambda text: text.replace("\n", "\r\n").encode("utf-8-sig")),
        ("quiz.jsonl", lambda text: text.encode("utf-16")),
        ("quiz.jsonl", lambda text: text.replace("}", ".0}").encode()),
        ("quiz.jsonl", lambda text: text.replace("0}", '"0"}').encode()),
        ("quiz.jsonl.gz", lambda text: gzip.compress(text.encode())),
        ("quiz.json", lambda text: json.dumps(quizzes.items(), indent=2).encode()),
    ],
)
def test_a_file_as_people_save_it_is_the_same_task(name, save, tmp_path):
    clean, saved = quizzes.write_quiz(tmp_path), tmp_path / "a, b" / name
    saved.parent.mkdir()
    saved.write_bytes(save(clean.read_text()))
    assert open_tasks(saved).names == ["quiz"] and Choices(saved)._given == Choices(clean)._given


def test_the_scores_follow_their_definitions(tmp_path):
    records = [GOOD, {"context": "A", "choices": [" é", " long one"], "answer": 0}]
    suite = Suite(open_tasks(quizzes.write_lines(tmp_path / "q.jsonl", records)), TaskSettings(), BYTES, 64)
    (result,) = suite.judge([(-3.0, False), (-2.0, True), (-4.0, False), (-9.0, False)])
    assert [(item["acc"], item["acc_norm"]) for item in result.items] == [(0, 0), (1, 0)]
    assert (result.scores["acc"], result.scores["acc_stderr"]) == (0.5, 0.5)
    assert result.scores["bits_per_byte"] == pytest.approx((3 + 4) / math.log(2) / (4 + 3))


def test_a_lone_choice_is_right_if_it_is_the_greedy_one(tmp_path):
    file = quizzes.write_lines(tmp_path / "q.jsonl", [GOOD | {"choices": [" sat"]}] * 2)
    (result,) = Suite(open_tasks(file), TaskSettings(), BYTES, 64).judge([(-1.0, True), (-3.0, False)])
    assert (result.scores["acc"], result.scores["perplexity"]) == pytest.approx((0.5, math.exp(2)))


def test_shots_are_other_items_solved_and_the_same_under_any_limit(tmp_path):
    records = quizzes.items(4)
    file = quizzes.write_lines(tmp_path / "q.jsonl", [*records, *records[:1] * 9])
    *shots, question = posed(file, shots=3, limit=1)[0][0].split("\n\n")
    assert sorted(shots) == sorted(each["context"] + each["choices"][each["answer"]] for each in records[1:])
    assert question == records[0]["context"]
    assert posed(file, shots=3)[:2] == posed(file, shots=3, limit=1)
    with pytest.raises(InputError, match="3 other items"):
        posed(file, shots=4)


def test_in_a_chat_each_shot_is_a_pair_of_turns(tmp_path):
    file = quizzes.write_lines(tmp_path / "q.jsonl", [GOOD, GOOD | {"context": "A bird", "answer": 1}])
    context = "user:\nA bird\nassistant:\n flew<|endoftext|>user:\nThe cat\nassistant:\n"
    assert posed(file, shots=1, chat=True)[0] == (context, " sat")


def test_long_contexts_are_counted_and_a_choice_that_cannot_fit_is_refused(tmp_path, capsys):
    long = GOOD | {"context": "x" * 99}
    tasks = open_tasks(
        quizzes.write_lines(tmp_path / "q.jsonl", [GOOD, long, long | {"choices": [" a"] * 2}])
    )
    assert Suite(tasks, TaskSettings(), BYTES, 11).outlines[0].truncated == 2
    said = capsys.readouterr().err
    assert "q has 2 items too long" in said and "line 2" in said
    with pytest.raises(InputError, match="line 1: a choice has 5 tokens"):
        Suite(tasks, TaskSettings(), BYTES, 4)


@given(st.text("ab", max_size=9), st.text("cde", max_size=30), st.integers(1, 8))
def test_rolling_windows_score_each_token_once_after_all_that_fits_before_it(context, text, size):
    question = questions._question(Request("rolling", "", context, text), BYTES, size)
    seen = list(context.encode()) or [BYTES.eos_id]
    for before, after in question.windows:
        seen += after.tolist()
        assert len(before) and [*before, *after] == seen[-size - 1 :]
    assert bytes(seen[len(context) or 1 :]).decode() == text


def test_only_the_harnesss_tasks_need_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    assert open_tasks(quizzes.write_quiz(tmp_path)).names == ["quiz"]
    with pytest.raises(InputError, match=r'piqa needs .* pip install "\.\[eval\]"'):
        open_tasks("piqa")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({}, "Give --tasks"),
        ({"data": "quiz.jsonl", "shots": 0}, "--shots has no effect without --tasks"),
        ({"tasks": ["quiz.jsonl"], "follow": True, "out": "x"}, "--follow does not go with --out"),
        ({"tasks": [" ,"]}, "No task is named"),
        ({"tasks": ["absent.jsonl"]}, "no file absent.jsonl"),
        ({"tasks": ["absent.yaml"]}, "no file absent.yaml"),
        ({"tasks": ["empty.jsonl"]}, "has no items"),
        ({"tasks": ["quiz.jsonl,./quiz.jsonl"]}, "Two tasks have the name quiz"),
        ({"tasks": ["quiz.jsonl"], "follow": True, "wait": 0}, "has no checkpoint, and is not training"),
    ],
)
def test_the_command_refuses_mistakes_before_it_looks_for_the_model(options, said, tmp_path, monkeypatch):
    monkeypatch.chdir(quizzes.write_quiz(tmp_path).parent)
    (tmp_path / "empty.jsonl").touch()
    with pytest.raises(InputError, match=said):
        command("no-such-model", **options)


def test_a_task_that_is_given_as_text_is_told_of(tmp_path, capsys):
    text = quizzes.write_lines(tmp_path / "text.jsonl", [{"text": "The cat"}])
    for file, told in ((text, False), (quizzes.write_quiz(tmp_path), True)):
        with pytest.raises(InputError, match="no-such-model"):
            command("no-such-model", data=str(file))
        assert ("use --tasks" in capsys.readouterr().err) == told


@pytest.mark.parametrize("choices", [["sat", "flew"], ["sat", "42"]])
def test_choices_that_all_lack_their_space_are_refused_until_a_delimiter_is_given(choices, tmp_path):
    path = quizzes.write_lines(tmp_path / "quiz.jsonl", [GOOD | {"choices": choices}])
    with pytest.raises(InputError, match="--delimiter"):
        posed(path)
    for delimiter in ("", " "):
        assert posed(path, delimiter=delimiter) == [("The cat", delimiter + each) for each in choices]


@pytest.mark.parametrize(
    ("context", "choices"), [("The cat", [" sat", "s"]), ("2+2=", ["4", "5"]), ("首都是", ["巴黎", "罗马"])]
)
def test_choices_that_need_no_space_are_appended_as_they_are(context, choices, tmp_path):
    path = quizzes.write_lines(tmp_path / "quiz.jsonl", [GOOD | {"context": context, "choices": choices}])
    assert posed(path) == [(context, each) for each in choices]


def test_a_copy_of_the_right_choice_is_right(tmp_path):
    item = GOOD | {"choices": [" sat", " ran", " sat"], "answer": 2}
    task = Choices(quizzes.write_lines(tmp_path / "quiz.jsonl", [item]))
    task.pose(TaskSettings(), BYTES)
    scores = task.judge([(-1.0, False), (-2.0, False), (-1.0, False)]).scores
    assert (scores["acc"], scores["acc_norm"]) == (1, 1)
