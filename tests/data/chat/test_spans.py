import json

import numpy as np
import pytest
from chats import (
    CALLS,
    PROMPT,
    SIMPLE,
    TOOLS,
    call,
    dataset_of,
    losses,
    reply,
    template,
    tokenizer_with,
    user,
)
from hypothesis import given
from hypothesis import strategies as st
from texts import byte_level_tokenizer, documents, prepared, sentencepiece_tokenizer, tokens, write_jsonl

from treadle.data.chat.encode import encode_chat
from treadle.data.chat.forms import Chat
from treadle.data.chat.template import Template
from treadle.data.prepare.account import warn_of_losses
from treadle.data.rules import Rules
from treadle.data.tokenizer import Tokenizer, load_tokenizer
from treadle.errors import InputError

SYSTEM = {"role": "system", "content": "Keep it short."}
RESULT = {"role": "tool", "content": "level 3 m"}
TWO = [user("Name a fruit."), reply("Plum."), user("And a tree?"), reply("Oak.")]
BOTH = ["Plum.<close>", "Oak.<close>"]
REASONING = "{% if m.reasoning_content %}[{{ m.reasoning_content }}]{% endif %}{{ m.content }}"
MOVES_SYSTEM = (
    "{% set talk = messages[1:] %}{% for m in talk %}{% if m.role == 'user' %}<open>{% if loop.last %}"
    "{{ messages[0].content }} | {% endif %}{{ m.content }}<end>{% else %}{{ m.content }}<close>{% endif %}"
    "{% endfor %}"
)
LATE_REASONING = template(
    REASONING.replace("m.reasoning_content %}", "m.reasoning_content and loop.index0 > s.q %}") + CALLS,
    "{% set s = namespace(q=0) %}{% for m in messages %}{% if m.role == 'user' %}{% set s.q = loop.index0 %}"
    "{% endif %}{% endfor %}",
)
STRIPS = template("{{ m.content.split(']')[-1] }}")
RESULTS_INSIDE = (
    "{% for m in messages %}{% if m.role != 'tool' %}<open>{{ m.role }}\n{{ m.content }}"
    + CALLS
    + "{% for r in messages[loop.index:loop.index + 1] if r.role == 'tool' %}"
    "<call>({{ r.content }}){% endfor %}"
    "<close>{% endif %}{% endfor %}" + PROMPT
)
TAGGED = template(
    "{% if m.role == 'assistant' %}Well, {% generation %}{{ m.content }}{% endgeneration %}"
    "{% else %}{{ m.content }}{% endif %}"
)
CASES = {
    "a special token opens a tool call": (
        TOOLS.replace("CALL ", "<call>"),
        [user("Tide?"), reply(tool_calls=[call("tide", port="Hull")])],
        ['<call>tide {"port": "Hull"}<close>'],
    ),
    "the answer also stands in the reasoning": (
        template(REASONING),
        [user("6 x 7?"), reply("42", reasoning_content="Six sevens make 42, and 42/7 is 6.")],
        ["[Six sevens make 42, and 42/7 is 6.]42<close>"],
    ),
    "the system message moves to the last question": (MOVES_SYSTEM, [SYSTEM, *TWO], BOTH),
    "reasoning is kept only after the last question": (
        LATE_REASONING,
        [
            *(user("Tide?"), reply(reasoning_content="Look it up.", tool_calls=[call("tide")]), RESULT),
            *(reply("High."), user("Thanks"), reply("Welcome.")),
        ],
        ["CALL tide {}<close>", "High.<close>", "Welcome.<close>"],
    ),
    "a reply has weight 0": (
        SIMPLE,
        [user("2+2?"), reply("5", weight=0), user("Try again."), reply("4", weight=1)],
        ["4<close>"],
    ),
    "reasoning is stripped": (
        STRIPS,
        [user("6 x 7?"), reply("[Six sevens, counted one by one.]42")],
        ["42<close>"],
    ),
    "a reply repeats the question and the role": (
        SIMPLE,
        [user("assistant"), reply("assistant"), user(""), reply("", weight=1)],
        ["assistant<close>", "<close>"],
    ),
    "the generation prompt starts as the reply does": (
        template(REASONING).replace("<open>assistant\n", "<open>assistant\n[ponder]"),
        [user("6 x 7?"), reply("42", reasoning_content="Count.")],
        ["[Count.]42<close>"],
    ),
    "the loop counts": (
        SIMPLE.replace("m in messages %}", "i in range(messages | length) %}{% set m = messages[i] %}"),
        [*TWO, user("More?"), reply(weight=1)],
        [*BOTH, "<close>"],
    ),
    "the loop is in a macro, over copies": (
        "{% macro all() %}{% set s = namespace(all=[]) %}{% for m in messages %}"
        "{% set s.all = s.all + [{'role': m.role, 'content': m.content}] %}{% endfor %}"
        + SIMPLE.replace("in messages", "in s.all")
        + "{% endmacro %}{{ all() }}",
        TWO,
        BOTH,
    ),
    "the next turn's first token ends a reply": (
        SIMPLE.replace("<close>", ""),
        TWO,
        ["Plum.<open>", "Oak.<close>"],
    ),
    "results stand inside the turn": (
        RESULTS_INSIDE,
        [user("Tide?"), *[reply(tool_calls=[call("tide")]), RESULT], *[reply("?"), RESULT | {"content": ""}]],
        ["CALL tide {}<call>", "<close>", "?<call>", "<close>"],
    ),
    "generation tags": (TAGGED, [*TWO, user("More?"), reply("No.", weight=0)], ["Plum.", "Oak."]),
    "arguments are added to a string": (
        TOOLS.replace("c.function.arguments | tojson", "'' + c.function.arguments"),
        [user("Tide?"), reply(tool_calls=[call("tide", port="Hull")])],
        ['CALL tide {"port": "Hull"}<close>'],
    ),
    "only parts are written": (template("{% for p in m.content %}{{ p.text }}{% endfor %}"), TWO, BOTH),
    "the template compares a message with a word": (
        template("{{ 'Aye.' if m.content == 'yes' else m.content }}"),
        [user("Sure?"), reply("yes")],
        ["Aye.<close>"],
    ),
}


@pytest.mark.parametrize(("source", "messages", "expected"), CASES.values(), ids=CASES)
def test_the_loss_is_on_the_replies_and_nothing_else(tmp_path, source, messages, expected):
    rules = Rules(strict=source != MOVES_SYSTEM)  # That template leaves the system's message out.
    assert losses(dataset_of(tmp_path, source, [messages], rules=rules)) == [expected]


@pytest.mark.parametrize(
    ("source", "reason"),
    [
        ("{{ messages | map(attribute='content') | join('<close>') }}", "outside that message's turn"),
        (template("{{ messages[0].content }}{{ m.content }}"), "text of message 1 inside a reply"),
        (template("{{ m.content | unique | list | length }}"), "cannot be followed"),
        (
            SIMPLE.replace("\n{{ m.content }}", "\n{{ m.content }}{{ '!' * add_generation_prompt }}"),
            "not lead",
        ),
    ],
)
def test_a_template_that_hides_the_replies_is_refused(tmp_path, source, reason):
    with pytest.raises(InputError, match=f"line 1: .*{reason}"):
        dataset_of(tmp_path, source, [TWO])


def test_a_token_that_joins_a_question_to_its_reply_is_refused(tmp_path):
    with pytest.raises(InputError, match="one token join"):
        dataset_of(tmp_path, "{% for m in messages %}{{ m.content }}{% endfor %}", [[user("a"), reply("n")]])


@pytest.mark.parametrize(
    ("source", "record", "warning"),
    [
        (MOVES_SYSTEM, [SYSTEM, *TWO], "In 2 places, the template left a message out"),
        (STRIPS, [user("6 x 7?"), reply("[Count.]42")], "In 2 messages, the template left text out"),
        (SIMPLE, [user("Tide?"), reply("So:", tool_calls=[call("tide")])], "left text out"),
        (
            SIMPLE,
            {"messages": TWO, "tools": [{"name": "tide"}]},
            "In 2 chats, the template left the list of tools",
        ),
        (TOOLS, [user("<open>?"), reply(tool_calls=[call("f", x="<end>")])], "special token 4 times"),
        (template("{{ m.content | trim | tojson }}"), [user(' "é\\\n'), reply("\tb\n")], None),
    ],
)
def test_what_a_template_does_to_the_text_is_counted(tmp_path, capsys, source, record, warning):
    dataset = dataset_of(tmp_path, source, [record] * 2, rules=Rules(strict=False))
    warn_of_losses(dataset.manifest, dataset.tokenizer)
    said = capsys.readouterr().err
    assert said.count("Warning") == bool(warning) and (warning or "") in said


def test_only_the_template_writes_special_tokens(tmp_path):
    spelled = reply("<end>", reasoning_content="<end>", tool_calls=[call("<end>", **{"<end>": ["<end>"]})])
    source = template(REASONING + CALLS + "{{ m.tool_calls }}", "{{ tools }}")
    dataset = dataset_of(
        tmp_path, source, [{"messages": [user("<end>"), spelled], "tools": [{"a": "<end>"}]}]
    )
    assert documents(dataset)[0].count("<end>") == 10
    assert dataset.tokenizer.special["<end>"] not in tokens(dataset)


def test_a_token_that_lies_across_a_replys_start_is_trained(tmp_path):
    source = "{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    folder = sentencepiece_tokenizer(
        tmp_path / "spm", chat_template=source + "{{ 'assistant: ' if add_generation_prompt }}"
    )
    chats = write_jsonl(
        tmp_path / "a.jsonl", [{"messages": [user("in"), reply("the é"), user("x"), reply("é")]}]
    )
    assert losses(prepared(chats, tokenizer=folder)) == [[" the é</s>", "é</s>"]]


@pytest.mark.parametrize("source", [SIMPLE, SIMPLE.replace("<open>", "").replace("<close>", ";")])
def test_the_work_grows_as_the_turns_do(tmp_path, monkeypatch, source):
    tokenizer, work = load_tokenizer(tokenizer_with(tmp_path, source)), []
    render, encode = Template._render, Tokenizer.encode
    monkeypatch.setattr(Template, "_render", lambda t, c: work.append(len(c["messages"])) or render(t, c))
    monkeypatch.setattr(Tokenizer, "encode", lambda t, s, **k: work.append(len(s)) or encode(t, s, **k))
    totals = []
    for repeats in (20, 200):
        work.clear()
        encode_chat(Chat(TWO * repeats), tokenizer)
        totals.append(sum(work))
    assert totals[1] < 11 * totals[0]


@pytest.fixture(scope="module")
def merging(tmp_path_factory):
    """Its merges join white space and letters across the edges of messages."""
    folder = tmp_path_factory.mktemp("merging") / "tokenizer"
    source = template(REASONING + CALLS)
    return load_tokenizer(
        byte_level_tokenizer(
            folder, specials=["<open>", "<close>"], eos_token="<close>", chat_template=source
        )
    )


TEXT = st.lists(
    st.sampled_from(
        ["the", " ", "\n", "in", "é", "🙂", "𠀀", '"', "\\", "<close>", "assistant\n", "[", "\ufdd0"]
    ),
    max_size=5,
).map("".join)
MESSAGE = st.builds(dict, role=st.sampled_from(["user", "system", "tool"]), content=TEXT) | st.builds(
    reply,
    TEXT,
    reasoning_content=TEXT,
    weight=st.sampled_from([0, 1, 1]),
    tool_calls=st.lists(st.builds(call, st.just("f"), x=TEXT), max_size=2),
)


@given(st.lists(MESSAGE, max_size=6), TEXT)
def test_any_chat_has_its_replies_whole_under_the_loss(merging, messages, last):
    messages = [user("Go"), *messages, reply(last)]
    ids, mask = encode_chat(Chat(messages), merging)
    expected = [
        (f"[{one['reasoning_content']}]" if one.get("reasoning_content") else "")
        + one["content"]
        + "".join(
            "CALL f " + json.dumps(c["function"]["arguments"], ensure_ascii=False)
            for c in one.get("tool_calls", [])
        )
        + "<close>"
        for one in messages
        if one["role"] == "assistant" and one.get("weight", 1)
    ]
    edges = np.flatnonzero(np.diff(mask, prepend=0, append=0))
    for start, stop, text in zip(edges[::2], edges[1::2], expected, strict=True):
        # The header's newline may be in one token with the reply's.
        assert merging.decode(ids[start:stop]) in ((text, "\n" + text) if text[0] == "\n" else (text,))
