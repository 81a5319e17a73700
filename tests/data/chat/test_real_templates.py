"""The chat templates that TRL ships, against transformers, on generated chats.

Replies are written in Greek and all other messages in Cyrillic, so each character shows whose it is.
"""

import copy
import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
from chats import reply, user
from reference import reference
from texts import byte_level_tokenizer

from treadle.data.chat.encode import STOPS, encode_chat, encode_chat_prompt, ends_of, turn_ends
from treadle.data.chat.forms import read_chat
from treadle.data.chat.options import ChatConfig, configure
from treadle.data.chat.turns import tokens_between
from treadle.data.tokenizer import load_tokenizer

pytestmark = pytest.mark.slow

OURS, THEIRS = "αβγδε", "бвгдж"
PARAMETERS = {"type": "object", "properties": {"port": {"type": "string", "description": "Where"}}}
TOOLS = [{"type": "function", "function": {"name": "tide", "description": "Tides", "parameters": PARAMETERS}}]
FIND = (
    "import importlib.util; print(json.dumps(importlib.util.find_spec('trl').submodule_search_locations[0]))"
)
TRANSFORMERS = """
import re
from transformers import PreTrainedTokenizerFast
folder, files, chats = json.load(open(sys.argv[1]))
tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)

def apply(source, chat, messages, parts, **options):
    if parts:
        messages = [one | {"content": [{"type": "text", "text": one["content"]}]} for one in messages]
    options |= chat["chat_template_kwargs"] | {"tools": chat["tools"], "chat_template": source}
    return dict(tokenizer.apply_chat_template(messages, return_dict=True, **options))

def both(source, chat):
    parts = bool(re.search("smolvlm|idefics|llava", file))
    tagged = bool(re.search(r"{%-? *generation", source))
    try:
        whole = apply(source, chat, chat["messages"], parts, return_assistant_tokens_mask=tagged)
        prompt = apply(source, chat, chat["messages"][:-1], parts, add_generation_prompt=True)
    except Exception:
        return None
    return whole["input_ids"], whole.get("assistant_masks"), prompt["input_ids"]

found = {}
for file in files:
    found[file] = [both(open(file, encoding="utf-8").read(), chat) for chat in chats]
print(json.dumps(found))
"""


def generated(seed):
    """The seed's low bits choose a system message, tools, and reasoning, so that each mixture is tried."""
    choose = random.Random(seed)

    def text(letters):
        between = choose.choices(
            [" ", "\n", '"', ", ", " 42 ", "\n\n", " assistant ", "\\"], k=choose.randint(0, 3)
        )
        return choose.choice(letters) + "".join(one + choose.choice(letters) for one in between)

    def answer(content, **more):
        if seed & 4 and seed & 8 and content:
            return reply(f"<think>\n{text(OURS)}\n</think>\n\n{content}", **more)
        return reply(content, **more, **({"reasoning_content": text(OURS)} if seed & 4 else {}))

    messages = [{"role": "system", "content": text(THEIRS)}] * (seed & 1)
    for turn in range(choose.randint(2, 3)):
        messages.append(user(text(THEIRS) + choose.choice(["", " "])))
        for step in range(choose.randint(turn == 0, 2) if seed & 2 else 0):
            name, function = f"call{turn}{step}abc", {"name": "tide", "arguments": {"port": text(OURS)}}
            messages.append(answer("", tool_calls=[{"id": name, "type": "function", "function": function}]))
            messages.append({"role": "tool", "content": text(THEIRS), "tool_call_id": name, "name": "tide"})
        messages.append(answer(text(OURS) + choose.choice(["", "\n"])))
    variables = {"enable_thinking": bool(seed & 4)} if seed & 8 else {}
    return {"messages": messages, "tools": TOOLS if seed & 2 else None, "chat_template_kwargs": variables}


CHATS = [generated(seed) for seed in (0, 1, 2, 5, 7, 8, 11, 13)]


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """For each template: its name, a tokenizer with it, and what transformers makes of each chat."""
    folder = tmp_path_factory.mktemp("real")
    files = sorted(Path(reference(FIND), "chat_templates").glob("*.jinja"))
    sources = "".join(file.read_text() for file in files)
    marks = re.findall(r"<[|｜][\w▁]+[|｜]?>|<\w+\|>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]", sources)
    specials = sorted({*marks, "<s>", "</s>"})
    plain = byte_level_tokenizer(folder / "tokenizer", specials=specials, bos_token="<s>", eos_token="</s>")
    (folder / "asked.json").write_text(json.dumps([str(plain), list(map(str, files)), CHATS]))
    found, tokenizer = reference(TRANSFORMERS, folder / "asked.json"), load_tokenizer(plain)
    assert len(files) > 100
    return [
        (file.stem, configure(tokenizer, ChatConfig(str(file)), False), found[str(file)]) for file in files
    ]


def letters(text, alphabet):
    return [one for one in text if one in alphabet]


def test_tokens_are_transformers_and_the_loss_is_on_the_replies_alone(compared):
    for name, tokenizer, results in compared:
        assert any(results), name
        for number, (record, expected) in enumerate(zip(CHATS, results, strict=True)):
            if expected is None:  # The template has no such roles.
                continue
            (whole, tags, prompt), chat, case = expected, read_chat(record, ("messages",)), (name, number)
            assert encode_chat_prompt(chat._replace(messages=chat.messages[:-1]), tokenizer) == prompt, case
            ids, mask = encode_chat(chat, tokenizer)
            text, trained = tokenizer.decode(ids), tokenizer.decode(ids[mask])
            assert not letters(trained, THEIRS), case
            # Tags may leave reasoning out on purpose. Their mask is compared below.
            assert tags or letters(trained, OURS) == letters(text, OURS) != [], case
            if "strftime_now" not in tokenizer.chat_template:  # Training fixes the date.
                # White space after the last turn is dropped, and a separator may be added.
                shared = min(len(ids) - 1, len(whole))
                assert ids[:shared].tolist() == whole[:shared], case
                assert tokenizer.decode(whole[shared:]).strip() in ("", "</s>"), case
                assert tags is None or np.array_equal(mask[:shared], tags[:shared]), case
        if name in ("qwen3", "llama3_1", "gemma3", "gptoss", "glm4moe"):
            ends = {"qwe": "<|im_end|>", "lla": "<|eot_id|>", "gem": "<end_of_turn>", "gpt": "<|return|>"}
            assert tokenizer.decode(turn_ends(tokenizer)) == ends.get(name[:3], "<|user|>")


def test_what_follows_a_reply_is_the_end_of_transformers_prompt(compared):
    checked = set()
    for name, tokenizer, results in compared:
        tokenizer = copy.copy(tokenizer)  # With the ends that these models' generation_config.json lists.
        ends = ("<|call|>", "<|observation|>", "<|tool_response>", "<|eom_id|>", "<|eom|>")
        tokenizer.settings = tokenizer.settings | {
            STOPS: [tokenizer.special[x] for x in ends if x in tokenizer.special]
        }
        for record, expected in zip(CHATS, results, strict=True):
            if expected is None:
                continue
            chat, whole = read_chat(record, ("messages",)), tokenizer.decode(expected[2])
            *_, answer, _ = chat.messages
            first = chat._replace(messages=chat.messages[: 1 + (chat.messages[0]["role"] == "system")])
            case, text = (name, answer["role"]), letters(answer["content"], THEIRS)
            if letters(whole, THEIRS)[-len(text) :] != text:  # The template has no such role.
                with pytest.raises(ValueError, match="leaves out"):
                    tokens_between(first, [answer], tokenizer, is_closed=True)
                continue
            ids = tokens_between(first, [answer], tokenizer, is_closed=True)
            assert letters(tokenizer.decode(ids), THEIRS) == text, case
            if name.startswith("deepseek") and answer["role"] == "tool":  # Some open only the first result.
                continue
            assert expected[2][-len(ids) :] == ids, case
            # These close an earlier reply with another token than the model's end.
            if not re.match("gptoss|laguna|olmo3|phi.*_training", name):
                assert expected[2][-len(ids) - 1] in ends_of(tokenizer, chat=True), case
            checked.add(case)
    assert len(checked) > 300
