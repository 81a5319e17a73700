import csv
import json

import pyarrow
import pyarrow.parquet
import pytest
from chats import SIMPLE, TOOLS, call, dataset_of, losses, reply, tokenizer_with, user
from texts import documents, prepared, write_jsonl

from treadle.data.prepare.account import warn_of_losses
from treadle.errors import InputError

ELM = [user("A tree?"), reply("Elm")]
ELM_TEXT = "<open>user\nA tree?<close><open>assistant\nElm"
SYSTEM_TEXT = "<open>system\nBe brief.<close>"
SHARED = [{"from": "human", "value": "A tree?"}, {"from": "gpt", "value": "Elm"}]
TIDE_TEXT = '<open>user\nTide?<close><open>assistant\nCALL tide {"port": "Hull"}'
HULL = {"name": "tide", "arguments": '{"port":"Hull"}'}
ALPACA = {"instruction": "Translate", "input": "good day", "output": "bonjour"}
FORMS = {
    "messages as JSON": ({"messages": json.dumps(ELM)}, ELM_TEXT),
    "roles in capitals": ({"messages": [one | {"role": one["role"].title()} for one in ELM]}, ELM_TEXT),
    "a refusal": ({"messages": [ELM[0], reply(None, refusal="Elm")]}, ELM_TEXT),
    "a call as a role": (
        {"messages": [user("Tide?"), {"role": "function_call", "content": json.dumps(HULL)}]},
        TIDE_TEXT,
    ),
    "ShareGPT": ({"id": "1", "conversations": SHARED}, ELM_TEXT),
    "ShareGPT as JSON, with a system": (
        {"conversations": json.dumps(SHARED), "system": "Be brief."},
        SYSTEM_TEXT + ELM_TEXT,
    ),
    "a system twice": (
        {"system": "Be brief.", "messages": [{"role": "system", "content": "Be brief."}, *ELM]},
        SYSTEM_TEXT + ELM_TEXT,
    ),
    "parts": ({"messages": [user([{"type": "text", "text": t} for t in ("A ", "tree?")]), ELM[1]]}, ELM_TEXT),
    "tools as JSON": ({"tools": '[{"name": "tide"}]', "messages": ELM}, 'TOOL {"name": "tide"};' + ELM_TEXT),
    "arguments as JSON": (
        {"messages": [user("Tide?"), reply(None, tool_calls=[{"function": HULL}])]},
        TIDE_TEXT,
    ),
    "a bare call": ({"messages": [user("Tide?"), reply(function_call=HULL)]}, TIDE_TEXT),
    "ShareGPT's call": (
        {
            "conversations": [
                {"from": "human", "value": "Tide?"},
                {"from": "function_call", "value": json.dumps(HULL)},
            ]
        },
        TIDE_TEXT,
    ),
    "a null in JSON is an argument": (
        {"messages": [user("Tide?"), reply(tool_calls=[call("tide", port=None)])]},
        TIDE_TEXT.replace('"Hull"', "null"),
    ),
    "Alpaca": (ALPACA, "<open>user\nTranslate\n\ngood day<close><open>assistant\nbonjour"),
    "Alpaca with no input": ({"instruction": "A tree?", "output": "Elm"}, ELM_TEXT),
    "Alpaca with a history": (
        {"instruction": "A tree?", "input": "", "output": "Elm", "history": [["A tree?", "Elm"]]},
        f"{ELM_TEXT}<close>{ELM_TEXT}",
    ),
}


@pytest.mark.parametrize(("record", "text"), FORMS.values(), ids=FORMS)
def test_each_form_gives_its_chat(tmp_path, record, text):
    dataset = dataset_of(tmp_path, TOOLS, [record])
    assert documents(dataset) == [text]
    assert losses(dataset)[0][-1] == text.rpartition("assistant\n")[2] + "<close>"


def test_alpacas_input_is_kept_when_two_fields_are_named(tmp_path):
    dataset = prepared(write_jsonl(tmp_path / "a.jsonl", [ALPACA]), text_field="instruction,output")
    assert (documents(dataset), losses(dataset)) == (
        ["Translate\n\ngood daybonjour"],
        [["bonjour<|endoftext|>"]],
    )


def test_parquets_filler_nulls_are_not_arguments(tmp_path):
    records = [
        {"messages": [user("?"), reply(tool_calls=[call("f", **one)])], "tools": [one], "system": "Be brief."}
        for one in ({"port": "Hull"}, {"x": 1})
    ]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    dataset = prepared(tmp_path / "a.parquet", tokenizer=tokenizer_with(tmp_path, TOOLS))
    assert losses(dataset) == [['CALL f {"port": "Hull"}<close>'], ['CALL f {"x": 1}<close>']]
    assert documents(dataset)[1].startswith('TOOL {"x": 1};' + SYSTEM_TEXT)


def test_a_table_holds_chats_as_json(tmp_path):
    with (tmp_path / "a.csv").open("w", newline="") as file:
        csv.writer(file).writerows([["messages", "tools", "system"], [json.dumps(ELM), "", ""]])
    assert documents(prepared(tmp_path / "a.csv", tokenizer=tokenizer_with(tmp_path, TOOLS))) == [ELM_TEXT]


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        ({"messages": '[{"role": '}, "not valid JSON"),
        ({"messages": ELM, "tools": "tide"}, "'tools' is a string that is not valid JSON"),
        ({"messages": [user([{"type": "image_url"}]), ELM[1]]}, "part of the type 'image_url'"),
        ({"messages": [ELM[0], reply("Elm", weight=0.5)]}, "neither 0 nor 1"),
        ({"messages": [ELM[0], reply("Elm", weight=0)]}, "nothing to learn"),
        ({"messages": [ELM[0], reply("Elm", train="no")]}, "the train 'no', which is neither 0 nor 1"),
        ({"messages": [ELM[0], reply("Elm", mask=True)]}, "'mask' may mean"),
        ({"messages": [ELM[0], reply("Cod", label=False)]}, "'label' is false"),
        ({"messages": [ELM[0], {"role": "asistant", "content": "Oak"}, *ELM]}, "'asistant' is unknown"),
        ({"messages": [ELM[0], reply("So:", tool_calls=[call("tide")])]}, "leaves out the tool calls"),
        ({"system": "a", "system_prompt": "Be brief.", "messages": ELM}, "'system_prompt' is not read"),
        (
            {"instruction": "Which?", "context": "An elm stood there.", "output": "Elm"},
            "'context' is not read",
        ),
        ({"prompt": "A fish?", "completion": ELM}, "'completion' starts with a prompt of its own"),
        ({"messages": [{"role": "user", "text": "A tree?"}, ELM[1]]}, "'text' where 'content' belongs"),
        ({"messages": [ELM[0], reply(tool_calls=[{"id": "1"}])]}, "names no function"),
        ({"messages": [{"role": "system", "content": "a"}, *ELM], "system": "b"}, "two different system"),
        ({"conversations": [{"from": "narrator", "value": "So"}, *SHARED]}, "from 'narrator'"),
    ],
)
def test_a_chat_that_is_unclear_is_a_broken_record(tmp_path, record, reason):
    with pytest.raises(InputError, match=f"line 1: .*{reason}"):
        dataset_of(tmp_path, SIMPLE, [record])


def test_text_under_a_chats_name_is_no_chat(tmp_path):
    log = "[10:00] Hello"
    assert documents(prepared(write_jsonl(tmp_path / "a.jsonl", [{"conversation": log}]))) == [log]
    with pytest.raises(InputError, match="fields are: conversation, body"):
        prepared(write_jsonl(tmp_path / "b.jsonl", [{"conversation": "c1", "body": log}]))


def warnings_of(dataset, capsys):
    warn_of_losses(dataset.manifest, dataset.tokenizer)
    return " ".join(capsys.readouterr().err.split())


@pytest.mark.parametrize("role", ["model", "gpt", "Bot", "AI", "CHATBOT"])
def test_a_reply_is_trained_under_any_usual_name_for_its_role(tmp_path, role):
    first = [{"role": "human", "content": "A tree?"}, {"role": role, "content": "Elm"}]
    dataset = dataset_of(tmp_path, SIMPLE, [first + ELM])
    assert documents(dataset) == [f"{ELM_TEXT}<close>{ELM_TEXT}"]
    assert losses(dataset) == [["Elm<close>"] * 2]


@pytest.mark.parametrize(
    "message", [{"role": "developer"}, {"role": "observation"}, {"role": "x", "weight": 0}]
)
def test_a_role_that_is_plainly_no_reply_goes_to_the_template(tmp_path, message):
    dataset = dataset_of(tmp_path, SIMPLE, [[ELM[0], message | {"content": "Oak"}, *ELM]])
    assert f"<open>{message['role']}\nOak" in documents(dataset)[0]
    assert losses(dataset) == [["Elm<close>"]]


@pytest.mark.parametrize(
    ("key", "off"),
    [("train", False), ("training", False), ("loss", False), ("loss_mask", 0), ("masked", True)],
)
def test_other_tools_marks_keep_a_reply_out_of_the_loss(tmp_path, key, off):
    chat = [ELM[0], reply("Wrong", **{key: off}), ELM[0], reply("Elm", **{key: not off})]
    assert losses(dataset_of(tmp_path, SIMPLE, [chat])) == [["Elm<close>"]]


def test_a_conversations_id_beside_the_text_gets_no_warning(tmp_path, capsys):
    assert not warnings_of(
        prepared(write_jsonl(tmp_path / "a.jsonl", [{"text": "a", "conversation": "c1"}])), capsys
    )


def test_alpacas_three_fields_may_be_named(tmp_path):
    dataset = dataset_of(tmp_path, SIMPLE, [ALPACA | {"text": "All"}], text_field="instruction,input,output")
    assert documents(dataset) == [FORMS["Alpaca"][1]]
