import json
from datetime import date

import models
from chats import SIMPLE, TOOLS, call, reply, template, tokenizer_with, user

import treadle
from treadle.data.tokenizer import load_tokenizer
from treadle.research.inference.prompts import encode_prompt


def prompted(tokenizer, messages):
    ids, stops = encode_prompt(messages, tokenizer)
    return tokenizer.decode(ids), {tokenizer.decode([stop]) for stop in stops}


def test_a_prompt_keeps_the_whole_generation_prompt_and_stops_at_the_turns_end(tmp_path):
    ponders = SIMPLE.replace("assistant\n", "assistant\n[ponder]")
    tokenizer = load_tokenizer(tokenizer_with(tmp_path, ponders, eos_token="<end>"))
    expected = "<open>user\nHi<close><open>assistant\n[ponder]"
    assert prompted(tokenizer, [user("Hi")]) == (expected, {"<end>", "<close>"})


def test_a_prompt_may_hold_tool_calls_and_has_todays_date(tmp_path):
    tokenizer = load_tokenizer(tokenizer_with(tmp_path, "{{ strftime_now('%Y') }}" + TOOLS))
    messages = [user("Tide?"), reply(None, tool_calls=[call("tide")]), {"role": "tool", "content": "3"}]
    text, _ = prompted(tokenizer, messages)
    assert text.startswith(str(date.today().year)) and "CALL tide {}<close><open>tool\n3" in text


def test_an_export_stops_at_the_turns_end_and_keeps_its_sources_settings(tmp_path):
    source = template(before="{{ 'Quick. ' if enable_thinking is false }}")
    folder = tokenizer_with(tmp_path, source, eos_token="<end>")
    models.write_model(folder, models.LLAMA | {"vocab_size": 272}, tokenizer=False)
    settings = {"do_sample": True, "temperature": 0.6, "pad_token_id": 7}
    (folder / "generation_config.json").write_text(json.dumps(settings | {"eos_token_id": 9}))
    lm = treadle.load(folder, {"data.chat.variables.enable_thinking": False})
    lm.export(tmp_path / "out")
    ends = [lm.tokenizer.special["<end>"], 9, lm.tokenizer.special["<close>"]]
    generation = json.loads((tmp_path / "out" / "generation_config.json").read_text())
    assert generation == settings | {"bos_token_id": None, "eos_token_id": ends}
    assert json.loads((tmp_path / "out" / "config.json").read_text())["eos_token_id"] == ends
    assert prompted(load_tokenizer(tmp_path / "out"), [user("Hi")])[0].startswith("Quick. ")
