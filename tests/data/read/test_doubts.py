"""Records that can be read in more than one way. Each is read as it was meant, or refused with its key."""

import csv
import json
import re

import pyarrow
import pyarrow.parquet
import pytest
from chats import SIMPLE, dataset_of, losses, reply, template, tokenizer_with, user
from hypothesis import given, settings
from hypothesis import strategies as st
from texts import byte_level_tokenizer, documents, prepared, write_jsonl

from treadle.data.paths import Opener, find
from treadle.data.prepare.account import account, warn_of_splits
from treadle.data.read.sources import find_sources
from treadle.data.rules import Rules
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError

LENIENT = Rules(strict=False)
END = "<|endoftext|>"
ELM = [user("A tree?"), reply("Elm")]
PLAIN = {"prompt": "A tree?", "completion": " Elm"}
SIDES = {"chosen": "4", "rejected": "5"}
ADD = {"instruction": "Add", "input": "2 + 2"}


def saved(path, records):
    """In the format that the name says. A table has every field in every row."""
    names = list(dict.fromkeys(name for record in records for name in record))
    if path.suffix == ".parquet":
        rows = [dict.fromkeys(names) | record for record in records]
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path)
    elif path.suffix == ".csv":
        with path.open("w", newline="") as file:
            writer = csv.DictWriter(file, names)
            writer.writeheader()
            for record in records:
                writer.writerow({k: json.dumps(v) if isinstance(v, list) else v for k, v in record.items()})
    else:
        write_jsonl(path, records)
    return path


@pytest.mark.parametrize(
    ("name", "place"), [("a.jsonl", "line 121"), ("a.csv", "line 122"), ("a.parquet", "row 121")]
)
@pytest.mark.parametrize(
    ("late", "reason"),
    [
        ({"system": "Answer in French"}, "'system' is not read"),
        ({"Context": "An elm stood there."}, "'Context' is not read"),
        ({"choices": ["Elm", "Cod"]}, "'choices' is not read"),
        ({"image": "elm.png"}, "the images are left out"),
        ({"label": False}, "'label' is false"),
        ({"kto_tag": False}, "'kto_tag' is false"),
        ({"label": 0}, "'label' is 0"),
    ],
)
def test_a_late_record_is_judged_in_any_format_and_the_key_settles_it(tmp_path, name, place, late, reason):
    path = saved(tmp_path / name, [PLAIN] * 120 + [PLAIN | late])
    with pytest.raises(InputError, match=f"{place}: .*{reason}") as refusal:
        prepared(path)
    field = re.search(r"--ignore-field (\w+)", str(refusal.value))[1]
    assert documents(prepared(path, rules=Rules(ignore_fields=(field,)))) == ["A tree? Elm"] * 121


@settings(max_examples=10)
@given(st.integers(0, 149))
def test_any_piece_of_a_divided_file_is_judged(tmp_path_factory, at):
    records = [PLAIN] * at + [PLAIN | {"system": "Be brief."}] + [PLAIN] * (149 - at)
    path = write_jsonl(tmp_path_factory.mktemp("divided") / "a.jsonl", records)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("treadle.data.prepare.build.SMALLEST_SHARD", 2000)
        with pytest.raises(InputError, match=f"line {at + 1}: the field 'system'"):
            prepared(path, workers=1)
        assert "'system'" in prepared(path, workers=1, rules=LENIENT).manifest["sources"][0]["doubt"]


def test_skipping_leaves_out_a_bad_reply_and_does_not_settle_an_unread_field(tmp_path):
    bad = {"prompt": "A tree?", "completion": " Cod", "label": False}
    dataset = prepared(write_jsonl(tmp_path / "a.jsonl", [PLAIN | {"label": True}, bad]), skip_bad=True)
    assert (documents(dataset), dataset.manifest["skipped"]) == (["A tree? Elm"], 1)
    with pytest.raises(InputError, match="line 2: the field 'system'"):
        prepared(write_jsonl(tmp_path / "b.jsonl", [PLAIN, PLAIN | {"system": "No."}]), skip_bad=True)


@pytest.mark.parametrize(
    "records",
    [
        [PLAIN | {"id": "7", "source": "web", "system": "", "context": None, "images": [], "label": True}],
        [{"prompt": "Of oak\nand elm: a tree?", "completion": " Elm", "context": "oak and elm"}],
        [PLAIN | {"context": 4096, "options": {"temperature": 1}}],
        [{"prompt": f"Film {n}:", "completion": ["bad", "good"][n % 2], "label": n % 2} for n in range(4)],
        [{"messages": ELM, "prompt": "Which tree?", "instruction": "Write a chat."}],
        [{"text": "Leeds is a city.", "entities": [{"text": "Leeds"}], "tags": ["towns"], "label": False}],
        [{"text": "A post", "comments": [{"text": "A comment"}], "context": "A forum"}] * 2,
        [{"text": "An article", "prompt": "Write an article."}],
    ],
)
def test_an_ordinary_file_needs_no_key(tmp_path, records):
    manifest = prepared(write_jsonl(tmp_path / "a.jsonl", records)).manifest
    assert manifest["documents"] == len(records) and "doubt" not in manifest["sources"][0]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize("form", [ADD | {"output": "4"}, {"messages": ELM}, PLAIN])
def test_text_beside_a_fine_tuning_record_is_refused_until_a_field_is_named(tmp_path, name, form):
    path = saved(tmp_path / name, [{"text": "All of it"} | form])
    with pytest.raises(InputError, match="prompts included") as refusal:
        prepared(path)
    field = re.search(r"give (\S+) to --text-field", str(refusal.value))[1]
    assert prepared(path, text_field=field).manifest["masked"]
    assert documents(prepared(path, text_field="text")) == ["All of it"]


def test_a_guess_at_the_text_is_refused_when_a_later_record_belies_it(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"topic": "a"}] * 100 + [{"topic": "a", "body": "The text"}])
    with pytest.raises(InputError, match="line 101: 'topic' was taken for the text"):
        prepared(path)


@pytest.mark.parametrize("indent", [None, 1])
@pytest.mark.parametrize("field", [None, "text"])
@pytest.mark.parametrize(
    "wrap",
    [
        lambda texts: {"data": [{"text": text} for text in texts]},
        lambda texts: {"poems": [{"body": text} for text in texts]},
        lambda texts: {"set": {"rows": [{"text": text} for text in texts]}},
        lambda texts: {"documents": texts},
    ],
)
def test_a_description_is_not_taken_for_the_records_that_it_wraps(tmp_path, wrap, field, indent):
    texts = ["one", "two", "three"]
    (path := tmp_path / "a.json").write_text(
        json.dumps({"text": "About this set"} | wrap(texts), indent=indent)
    )
    with pytest.raises(InputError, match="may only describe the records") as refusal:
        prepared(path, text_field=field)
    inner = re.search(r"give '(\S+)' to --text-field", str(refusal.value))[1]
    assert documents(prepared(path, text_field=inner)) == texts


def test_a_file_that_only_describes_the_data_beside_it_is_refused(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    write_jsonl(raw / "a.jsonl", ["one"])
    (raw / "meta.json").write_text(json.dumps({"description": "About this set", "version": 2}))
    with pytest.raises(InputError, match=r"meta\.json, line 1: .*may be a note on the data"):
        prepared(raw)
    assert documents(prepared(raw / "meta.json", text_field="description")) == ["About this set"]


def test_fields_are_named_inside_a_list_of_records(tmp_path):
    (path := tmp_path / "a.json").write_text(json.dumps({"version": 1, "data": [{"q": "1?", "a": "1"}] * 2}))
    with pytest.raises(InputError, match=r"inner fields: data\.\*"):
        prepared(path)
    assert losses(prepared(path, text_field="data.*.q,data.*.a")) == [["1" + END]] * 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_a_pairs_prompt_has_alpacas_input(tmp_path, name):
    dataset = prepared(saved(tmp_path / name, [ADD | SIDES]), text_field="instruction,chosen,rejected")
    assert documents(dataset) == [f"Add\n\n2 + 24{END}Add\n\n2 + 25"]
    assert losses(dataset) == [["4" + END, "5" + END]]


def test_what_lies_beside_an_inner_field_is_read_and_judged(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [{"doc": ADD | SIDES}])
    assert documents(prepared(path, text_field="doc.instruction,doc.chosen")) == ["Add\n\n2 + 24"]
    assert "2 + 25" in documents(prepared(path, text_field="doc.instruction,doc.chosen,doc.rejected"))[0]
    chat = {"doc": {"messages": ELM, "system": "Be brief."}}
    assert "Be brief." in documents(dataset_of(tmp_path, SIMPLE, [chat], text_field="doc.messages"))[0]
    with pytest.raises(InputError, match="'label' is false"):
        dataset_of(tmp_path, SIMPLE, [{"doc": {"messages": ELM, "label": False}}], text_field="doc.messages")


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_the_parts_of_a_chat_are_read_in_any_letter_case(tmp_path, name):
    record = {"System": "Be brief.", "Instruction": "Add", "Input": "2 + 2", "Output": "4"}
    assert documents(prepared(saved(tmp_path / name, [record]))) == [
        "system:\nBe brief.\nuser:\nAdd\n\n2 + 2\nassistant:\n4"
    ]


@pytest.mark.parametrize("name", ["question", "q"])
def test_a_pair_whose_prompt_has_another_name_is_refused(tmp_path, name):
    first = {"prompt": "1 + 1?", "chosen": " It is 2", "rejected": " It is 3"}
    path = write_jsonl(
        tmp_path / "a.jsonl", [first, {name: "2 + 2?", "chosen": " It is 4", "rejected": " It is 5"}]
    )
    with pytest.raises(InputError, match=r"line 2: .*'prompt'") as refusal:
        prepared(path, text_field="prompt,chosen,rejected")
    assert "--ignore-field" not in str(refusal.value)  # The pair would still have no prompt.


@pytest.mark.parametrize(
    ("record", "field"), [({"dialog": ELM}, "dialog"), ({"prompt": ELM[:1], "completion": ELM[1:]}, None)]
)
def test_messages_in_a_cell_are_a_chat_under_any_name(tmp_path, record, field):
    assert losses(prepared(saved(tmp_path / "a.csv", [record]), text_field=field)) == [["Elm" + END]]
    printed = saved(tmp_path / "b.csv", [{name: repr(value) for name, value in record.items()}])
    with pytest.raises(InputError, match=r"line 2: .* holds messages as Python prints them"):
        prepared(printed, text_field=field)


def test_a_pairs_prompt_is_not_lost_to_a_system_message_that_both_sides_have(tmp_path):
    sides = {name: [{"role": "system", "content": "Be brief."}, reply(text)] for name, text in SIDES.items()}
    with pytest.raises(InputError, match="'prompt' is not read"):
        dataset_of(tmp_path, SIMPLE, [{"prompt": "2 + 2?"} | sides], text_field="prompt,chosen,rejected")


def test_a_pair_with_one_reply_on_both_sides_is_left_out_and_counted(tmp_path):
    records = [{"prompt": "2 + 2?"} | SIDES, {"prompt": "1 + 3?", "chosen": "4", "rejected": "4"}]
    manifest = prepared(
        write_jsonl(tmp_path / "a.jsonl", records), text_field="prompt,chosen,rejected"
    ).manifest
    assert (manifest["documents"], manifest["tied_pairs"]) == (1, 1)


@pytest.mark.parametrize(
    ("more", "reason"),
    [
        ({"system": "Be brief."}, r"message 1 \(system\)"),
        ({"tools": [{"name": "tide"}]}, "the list of tools"),
    ],
)
@pytest.mark.parametrize(
    ("record", "field"), [({"messages": ELM}, None), ({"prompt": ELM[:1]} | SIDES, "prompt,chosen,rejected")]
)
def test_a_template_that_drops_a_part_of_the_prompt_is_refused(tmp_path, record, field, more, reason):
    source = template("{{ m.content if m.role != 'system' }}")
    with pytest.raises(InputError, match=f"leaves out {reason}.*--chat-template"):
        dataset_of(tmp_path, source, [record | more], text_field=field)


def test_tools_that_the_system_message_describes_need_no_place_in_the_template(tmp_path):
    record = {"system": "You may call tide.", "tools": [{"name": "tide"}], "messages": ELM}
    assert losses(dataset_of(tmp_path, SIMPLE, [record])) == [["Elm<close>"]]


@pytest.mark.parametrize(
    ("record", "field"),
    [
        ({"text": "<open>user\nHi<close>\n<open>assistant\nYes"}, None),
        ({"prompt": "<open>user\nHi<close>\n<open>assistant\n", "completion": "Yes"}, None),
        ({"prompt": "<open>user\nHi<close>\n<open>assistant\n"} | SIDES, "prompt,chosen,rejected"),
    ],
)
def test_text_that_a_template_wrote_is_not_spelled_out(tmp_path, record, field):
    with pytest.raises(InputError, match=r"formatted with special tokens.*--special-tokens"):
        dataset_of(tmp_path, SIMPLE, [record], text_field=field)


def test_a_stray_special_token_in_a_corpus_stays_text(tmp_path):
    texts = ["Some text."] * 20 + ["It ends in <close>", "The token <open> opens."]
    path = write_jsonl(tmp_path / "a.jsonl", texts)
    assert documents(prepared(path, tokenizer=tokenizer_with(tmp_path, None))) == texts


def test_a_tokenizer_that_lacks_much_of_the_text_is_refused(tmp_path):
    tokenizer = byte_level_tokenizer(tmp_path / "bpe", without="q")
    with pytest.raises(InputError, match="lacks 20 characters"):
        prepared(write_jsonl(tmp_path / "a.jsonl", ["quiet"] * 20), tokenizer=tokenizer)


@pytest.mark.parametrize(
    ("names", "refused"),
    [
        (["train.jsonl", "test.jsonl"], True),
        (["wiki.train.txt", "wiki.valid.txt"], True),
        (["train/0.jsonl.gz", "validation/1.jsonl"], True),
        (["train-00000-of-00002-a09b74b3ef9c3b56.jsonl", "test-00000-of-00001-86f1c4a2d90b77aa.jsonl"], True),
        (["train/00.jsonl", "val.jsonl"], True),
        (["train/a.txt", "test/b.txt"], True),
        (["train_sft.jsonl", "test_gen.jsonl"], True),
        (["00.jsonl", "val.jsonl"], True),
        (["package.json", "test/a.json"], False),
        (["train-to-leeds.txt", "test-of-nerve.txt"], False),
        (["train.py", "test.py"], False),
        (["the-night-train.txt", "a-test-of-nerve.txt"], False),
    ],
)
def test_a_folder_that_holds_a_held_out_split_is_refused_and_named_files_are_not(tmp_path, names, refused):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        write_jsonl(tmp_path / name, ["Some text."])
    warn_of_splits(find_sources([tmp_path / name for name in names]))
    if refused:
        with pytest.raises(InputError, match=f"includes .*{names[1]}.*--val-data"):
            warn_of_splits(find_sources([tmp_path]))
    else:
        warn_of_splits(find_sources([tmp_path]))


def test_the_cache_and_an_earlier_dataset_never_stand_in_for_a_strict_reading(tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    path, fields = write_jsonl(tmp_path / "a.jsonl", [ADD | SIDES]), "instruction,chosen,rejected"
    for rules, prompt in [(LENIENT, "Add"), (Rules(), "Add\n\n2 + 2"), (Rules(True, ("input",)), "Add")] * 2:
        dataset = Opener(load_tokenizer("byte"), fields, rules=rules).open(find(path))
        assert documents(dataset) == [f"{prompt}4{END}{prompt}5"]
    prepared(path, tmp_path / "out", text_field=fields, rules=LENIENT)
    with pytest.raises(InputError, match=r"made with a warning.*'input' is not read"):
        prepared(path, tmp_path / "out", text_field=fields)


def advised(path, field=None, **options):
    """The dataset that the refusal's first advice for --text-field gives."""
    with pytest.raises(InputError) as refusal:
        prepared(path, text_field=field, **options)
    advice = re.search(r"give '?([^\s']+)'? to --text-field", str(refusal.value))[1]
    return prepared(path, text_field=advice, **options)


DOLLY = {"instruction": "Who?", "context": "Bob did.", "response": "Bob"}
ORCA = {"system_prompt": "Be kind.", "question": "Who?", "response": "Bob"}


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "field", "prompt", "completion"),
    [
        (DOLLY, "instruction,context,response", "Who?\n\nBob did.", "Bob"),
        (DOLLY, "instruction,response", "Who?\n\nBob did.", "Bob"),
        (ORCA, "system_prompt,question,response", "Be kind.\n\nWho?", "Bob"),
        (ORCA | {"context": "Bob did."}, "question,response", "Be kind.\n\nWho?\n\nBob did.", "Bob"),
        (DOLLY | {"input": "Say."}, "instruction,response", "Who?\n\nBob did.\n\nSay.", "Bob"),
        ({"q": "Who?", "table": "Bob", "answer": "He"}, "q,table,answer", "Who?\n\nBob", "He"),
        ({"q": "Who?", "cot": "Hm.", "answer": "He"}, "q,cot,answer", "Who?", "Hm.\n\nHe"),
        (ADD | {"context": "Sums", "output": "4"}, None, "user:\nAdd\n\nSums\n\n2 + 2\nassistant:\n", "4"),
        (ADD | {"reasoning": "Hm.", "output": "4"}, None, "user:\nAdd\n\n2 + 2\nassistant:\n", "Hm.\n\n4"),
    ],
)
def test_the_advice_joins_the_parts_of_a_prompt_or_reply(tmp_path, name, record, field, prompt, completion):
    dataset = advised(saved(tmp_path / name, [record]), field)
    assert (documents(dataset), losses(dataset)) == ([prompt + completion], [[completion + END]])


def test_a_joined_field_may_be_empty_late_or_inner_and_may_not_be_misspelled(tmp_path):
    early = [{"instruction": "Who?", "response": "Bob"}] * 120
    path = write_jsonl(tmp_path / "a.jsonl", [*early, DOLLY | {"context": ""}, DOLLY])
    assert documents(advised(path, "instruction,response"))[-3:] == ["Who?Bob"] * 2 + ["Who?\n\nBob did.Bob"]
    with pytest.raises(InputError, match="has no field"):
        prepared(path, text_field="instruction+contxt,response")
    path = write_jsonl(tmp_path / "b.jsonl", [{"data": [{"doc": DOLLY}]}])
    assert documents(advised(path, "data.*.doc.instruction,doc.response")) == ["Who?\n\nBob did.Bob"]
    path = write_jsonl(tmp_path / "c.jsonl", [{"a": "1", "b": "2", "a+b": "3"}])
    assert [documents(prepared(path, text_field=field)) for field in ("a+b", "b+a")] == [["3"], ["2\n\n1"]]


@pytest.mark.parametrize("field", [None, "chosen,rejected", "rejected,chosen", "question,rejected,chosen"])
def test_a_pairs_sides_are_not_taken_for_a_prompt_and_its_completion(tmp_path, field):
    dataset = advised(
        write_jsonl(tmp_path / "a.jsonl", [{"system": "Add.", "question": "2+2"} | SIDES]), field
    )
    assert documents(dataset) == [f"Add.\n\n2+24{END}Add.\n\n2+25"]
    assert account(dataset.manifest).startswith("1 preference pair kept")


TALK = "\n\nHuman: A tree?\n\nAssistant:"


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "text"),
    [
        ({"prompt": "A tree?", "chosen": ELM, "rejected": [ELM[0], reply("Cod")]}, None),
        ({"chosen": ELM, "rejected": [ELM[0], reply("Cod")]}, None),
        ({"prompt": ELM[:1], "chosen": ELM, "rejected": [ELM[0], reply("Cod")]}, None),
        ({"prompt": "A tree?", "chosen": ELM[1:], "rejected": [reply("Cod")]}, None),
        ({"prompt": ELM[:1], "chosen": "Elm", "rejected": "Cod"}, None),
        ({"chosen": f"{TALK} An elm", "rejected": f"{TALK} An eel"}, " An elm"),
    ],
)
def test_the_chosen_reply_of_any_pair_can_be_trained_alone(tmp_path, name, record, text):
    dataset = prepared(saved(tmp_path / name, [record]), text_field="prompt,chosen")
    assert documents(dataset) == [TALK + text if text else "user:\nA tree?\nassistant:\nElm"]
    assert losses(dataset) == [[(text or "Elm") + END]]


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
@pytest.mark.parametrize("last", [{"response": "Oak"}, {"chosen": reply("Oak"), "rejected": reply("Cod")}])
def test_a_chats_last_reply_is_not_lost_in_a_field_beside_it(tmp_path, name, last):
    path = saved(tmp_path / name, [{"messages": [*ELM, user("Another?")]} | last])
    assert losses(advised(path)) == [["Oak" + END]]
    assert losses(prepared(path, rules=LENIENT))[0][0].startswith("Elm")


@pytest.mark.parametrize(
    ("record", "reason"),
    [
        (ADD | {"output": ["4", "5"]}, "'output' is a list of texts"),
        (ADD | {"input": ["2", "2"], "output": "4"}, "'input' is a list of texts"),
        ({"messages": [ELM[0], reply(["Elm", "Cod"])]}, "a message's content is a list of texts"),
        ({"messages": ELM, "image_path": "a.jpg"}, "images are left out"),
        ({"messages": ELM, "file_name": "a.JPG"}, "images are left out"),
        (PLAIN | {"image_1": "a.png"}, "images are left out"),
        (PLAIN | {"videos": ["a.mp4"]}, "'videos' is not read"),
        (PLAIN | {"label": -1}, "'label' is -1"),
        ({"messages": ELM, "reasoning": "Hm."}, "'reasoning' is not read"),
        ({"text": "A tree?", "role": "prompter", "parent_id": None}, "one message of a chat"),
    ],
)
def test_what_would_be_glued_or_dropped_is_refused_unless_it_is_taken_as_it_stands(tmp_path, record, reason):
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    with pytest.raises(InputError, match=reason):
        prepared(path)
    assert prepared(path, rules=LENIENT).manifest["documents"] == 1


def test_an_empty_reply_is_not_trained(tmp_path):
    chats = [[ELM[0], reply("")], [ELM[0], reply(None)], [ELM[0], reply(" "), *ELM]]
    dataset = dataset_of(tmp_path, SIMPLE, chats)
    assert (losses(dataset), dataset.manifest["empty"]) == ([["Elm<close>"]], 2)


def test_other_names_for_the_system_and_the_user_are_read_unless_taken_as_they_stand(tmp_path):
    record = {"system_prompt": "Be brief.", "messages": [ELM[0] | {"role": "prompter"}, ELM[1]]}
    path = write_jsonl(tmp_path / "a.jsonl", [record])
    assert documents(prepared(path)) == ["system:\nBe brief.\nuser:\nA tree?\nassistant:\nElm"]
    assert documents(prepared(path, rules=LENIENT)) == ["prompter:\nA tree?\nassistant:\nElm"]


@pytest.mark.parametrize("header", ["text,id", '"Text","ID"', "text,label", "text,id,label"])
def test_a_later_header_with_other_columns_is_refused(tmp_path, header):
    (path := tmp_path / "a.csv").write_text(f'id,text\n1,text\n"id","text"\n{header}\nworld,3\n')
    with pytest.raises(InputError, match="line 4: the row is a header"):
        prepared(path, skip_bad=True)
    path.write_text('id,text\n1,text\n"id","text"\n2,id\n')
    assert documents(prepared(path)) == ["text", "id"]
    assert documents(prepared(path, rules=LENIENT)) == ["text", "text", "id"]
