"""The harness's tasks, against the harness's own evaluation of its own transformers model."""

import json
import math
import socket
import sys

import models
import pytest
import quizzes
from reference import reference

import treadle
from treadle.research.evaluation import results

pytestmark = pytest.mark.slow

TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}>{{ m.content }};{% endfor %}{{ 'a>' * add_generation_prompt }}"
)
CHOOSE = {"output_type": "multiple_choice", "doc_to_text": "context", "doc_to_target": "answer"}
CHOOSE |= {"doc_to_choice": "choices", "target_delimiter": ""}
WRITE = {
    "output_type": "generate_until",
    "doc_to_text": "context",
    "doc_to_target": "{{choices[answer]}}",
    "generation_kwargs": {"until": ["e", "9"], "max_gen_toks": 12},
    "metric_list": [{"metric": "exact_match", "aggregation": "mean", "higher_is_better": True}],
    "filter_list": [{"name": "first", "filter": [{"function": "take_first"}]}],
}
TASKS = {
    "choose": CHOOSE,
    "pairs": CHOOSE
    | {"doc_to_choice": "{{choices[:2]}}", "metric_list": [{"metric": "acc"}, {"metric": "mcc"}]},
    "blank": CHOOSE | {"doc_to_text": "answer", "doc_to_target": "context", "target_delimiter": " "},
    "cloze": {"output_type": "loglikelihood", "doc_to_text": "{{context * 9}} ", "doc_to_target": "context"},
    "roll": {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "{{context * 15}}"},
    "write": WRITE,
    "prefixed": WRITE | {"gen_prefix": "So", "description": "Go."},
}
SETTINGS = [{"shots": None, "chat": False}, {"shots": 2, "chat": True}]
HARNESS = """
import contextlib, lm_eval
from lm_eval.tasks import TaskManager
def evaluate(model, folder, settings, iters=0):
    with contextlib.redirect_stdout(sys.stderr):
        found = lm_eval.evaluator.simple_evaluate(
            model, tasks=["both", "blank", "cloze", "roll", "write", "prefixed"], limit=7,
            task_manager=TaskManager(include_path=folder, include_defaults=False), torch_random_seed=None,
            num_fewshot=settings["shots"], apply_chat_template=settings["chat"], bootstrap_iters=iters,
        )
    answers = {name: [sum(each["resps"], []) for each in own] for name, own in found["samples"].items()}
    return json.loads(json.dumps([found["results"], answers]))
"""
TRANSFORMERS = """
import lm_eval.evaluator, torch
from lm_eval.models.huggingface import HFLM
torch.set_num_threads(1)
model = HFLM(sys.argv[1] + "/model", device="cpu", dtype="float32")
print(json.dumps([evaluate(model, sys.argv[1], each, 100) for each in json.loads(sys.argv[2])]))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tasks")
    for number, (name, keys) in enumerate(TASKS.items()):
        quizzes.write_task(folder, name, quizzes.items(6 if name == "pairs" else 9, number), **keys)
    averaged = "aggregate_metric_list: [{metric: acc, weight_by_size: true}]"
    (folder / "both.yaml").write_text(f"group: both\ntask: [choose, pairs]\n{averaged}\n")
    model = models.write_model(folder / "model", models.LLAMA | {"max_position_embeddings": 64})
    (model / "chat_template.jinja").write_text(TEMPLATE)
    with pytest.MonkeyPatch.context() as patch:
        import datasets

        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder / "cache")
        for name, value in {"HF_HOME": folder / "hf", "HF_HUB_OFFLINE": 1, "DISABLE_MULTIPROC": 1}.items():
            patch.setenv(name, str(value))
        yield folder


@pytest.fixture(scope="module")
def lm(folder):
    return treadle.load(folder / "model")


@pytest.fixture(scope="module")
def expected(folder):
    return reference(HARNESS + TRANSFORMERS, folder, json.dumps(SETTINGS))


def leaves(tree):
    return [leaf for each in tree for leaf in leaves(each)] if isinstance(tree, list) else [tree]


@pytest.mark.parametrize("case", range(2), ids=["plain", "chat with shots"])
def test_each_answer_and_each_score_is_the_harnesss_own(case, folder, lm, expected, tmp_path):
    files = [folder / f"{name}.yaml" for name in ("both", *list(TASKS)[2:])]
    found = treadle.evaluate_tasks(lm, files, limit=7, out=tmp_path, **SETTINGS[case])
    scores, answers = expected[case]
    assert found.keys() == scores.keys()
    for name in TASKS:
        ours = [item["responses"] for item in results.read(tmp_path, name).items]
        assert leaves(ours) == pytest.approx(leaves(answers[name]), abs=1e-3), name
    assert len(set(map(len, leaves(answers["write"])))) > 1 and found["cloze"]["truncated"]
    for name, theirs in scores.items():
        for key, value in theirs.items():
            drawn = key.startswith(("perplexity_stderr", "mcc_stderr")) or (name, key) == (
                "both",
                "acc_stderr,none",
            )
            if "," in key and value != "N/A" and not drawn:
                assert found[name][key.removesuffix(",none")] == pytest.approx(value, rel=1e-4), (name, key)
    assert found["pairs"]["mcc_stderr"] == pytest.approx(scores["pairs"]["mcc_stderr,none"], rel=0.3)
    group = results.read(tmp_path, "both")
    assert sum(group.terms["acc"]) / 13 == pytest.approx(scores["both"]["acc,none"])


def test_the_harness_itself_gets_the_same_answers_from_treadle_as_its_model(
    folder, lm, expected, monkeypatch
):
    import datasets
    import lm_eval.evaluator

    monkeypatch.setattr(datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", False)
    scope = {"json": json, "sys": sys, "lm_eval": lm_eval}
    exec(HARNESS, scope)
    _, answers = scope["evaluate"](treadle.harness_model(lm), folder, SETTINGS[1])
    for name in TASKS:
        assert leaves(answers[name]) == pytest.approx(leaves(expected[1][1][name]), abs=1e-3), name


@pytest.mark.parametrize("name", ["choose", "write"])
def test_bits_per_byte_are_the_right_answers_and_a_local_task_opens_no_connection(
    name, folder, lm, monkeypatch
):
    attempts = []

    def refuse(*address):
        attempts.append(address)
        raise OSError("no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr(socket.socket, "connect", refuse)
    records = quizzes.items(9, list(TASKS).index(name))
    rows = [(each["context"].encode(), each["choices"][each["answer"]].encode()) for each in records]
    nats = sum(models.losses(lm, [list(before + after)])[0, -len(after) :].sum() for before, after in rows)
    found = treadle.evaluate_tasks(lm, folder / f"{name}.yaml")[name]["bits_per_byte"]
    assert found == pytest.approx(nats / math.log(2) / sum(len(after) for _, after in rows), rel=1e-5)
    assert not attempts


def test_reasoning_is_skipped_as_the_harness_skips_it_and_counts_for_nothing_if_cut_off(
    folder, lm, tmp_path, monkeypatch, capsys
):
    from lm_eval.models.utils import postprocess_generated_text

    replies = ["1.\n\n2 <t>\n\n1\n\n9", "<t>1", "1\n\nNo thought.", "1\n\n" + "hm " * 20]

    def write(weights, drafts, *_, **__):
        for draft, reply in zip(drafts, replies, strict=False):
            for token in [*reply.encode(), 256]:
                if not draft.finish:
                    draft.add([token], [0.0])

    monkeypatch.setattr(lm._generator, "write", write)
    keys = WRITE | {"doc_to_target": "{{answer}}", "generation_kwargs": {"until": ["\n\n"]}}
    task = quizzes.write_task(tmp_path, "think", [x | {"answer": "1"} for x in quizzes.items(4)], **keys)
    found = treadle.evaluate_tasks(lm, task, reasoning_end="<t>", max_tokens=30, out=tmp_path / "out")[
        "think"
    ]
    result = results.read(tmp_path / "out", "think")
    expected = [postprocess_generated_text(reply, ["\n\n"], "<t>") for reply in replies[:3]]
    assert [item["responses"][0] for item in result.items] == [*expected, ""] == ["1", "1", "1", ""]
    assert (found["exact_match,first"], found["unfinished"], result.reasoning_end) == (0.75, 1, "<t>")
    assert "1 item whose reply was cut off before <t>" in capsys.readouterr().err


def test_flawed_items_are_counted(folder, lm, tmp_path, capsys):
    first, *rest = quizzes.items(4)
    records = [first, rest[0] | {"answer": 7}, rest[1] | {"answer": 7}, rest[2] | {"choices": ["a", ""]}]
    task = quizzes.write_task(tmp_path, "flawed", records, **CHOOSE | {"target_delimiter": " "})
    assert treadle.evaluate_tasks(lm, task)["flawed"]["items"] == 4
    said = capsys.readouterr().err
    assert "2 items with an answer that is out of range" in said and "1 item with an empty choice" in said


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        (CHOOSE | {"doc_to_text": "{{question}}"}, "'question' is undefined"),
        (CHOOSE | {"test_split": "dev"}, "KeyError: 'dev'"),
        (CHOOSE | {"dataset_kwargs": {"data_files": "absent.jsonl"}}, "fails .*absent.jsonl"),
        (CHOOSE | {"unsafe_code": True}, "runs the code that the model writes"),
        (WRITE | {"generation_kwargs": {"until": ["."]}}, "may write 256 tokens"),
        (WRITE | {"metric_list": [{"metric": "exact_match", "regexes_to_ignore": ["("]}]}, "missing \\)"),
    ],
)
def test_a_mistake_in_a_yaml_file_is_found_before_the_model_is_asked(
    keys, said, folder, lm, tmp_path, monkeypatch
):
    monkeypatch.setattr(lm, "score", None)
    monkeypatch.setattr(lm, "sample", None)
    with pytest.raises(treadle.InputError, match=said):
        treadle.evaluate_tasks(lm, quizzes.write_task(tmp_path, "wrong", quizzes.items(), **keys))
