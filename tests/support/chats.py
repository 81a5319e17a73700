"""Chats, small templates for them, and what `prepare` puts under the loss."""

import json

from texts import byte_level_tokenizer, prepared, write_jsonl

from treadle.data.describe import loss_as_json

SPECIALS = ("<end>", "<open>", "<close>", "<call>")
PROMPT = "{% if add_generation_prompt %}<open>assistant\n{% endif %}"
CALLS = (
    "{% for c in m.tool_calls or [] %}CALL {{ c.function.name }} {{ c.function.arguments | tojson }}"
    "{% endfor %}"
)


def template(body="{{ m.content }}", before=""):
    return before + "{% for m in messages %}<open>{{ m.role }}\n" + body + "<close>{% endfor %}" + PROMPT


SIMPLE = template()
TOOLS = template("{{ m.content }}" + CALLS, "{% for t in tools or [] %}TOOL {{ t | tojson }};{% endfor %}")


def user(content):
    return {"role": "user", "content": content}


def reply(content="", **more):
    return {"role": "assistant", "content": content, **more}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def tokenizer_with(folder, source, **settings):
    """A new folder in `folder`, with a tokenizer whose chat template is `source`."""
    settings = {"specials": SPECIALS, "eos_token": "<close>", "chat_template": source} | settings
    return byte_level_tokenizer(folder / f"tokenizer-{len(list(folder.iterdir()))}", **settings)


def dataset_of(folder, source, records, **options):
    """A record may be given as its messages."""
    records = [{"messages": one} if isinstance(one, list) else one for one in records]
    tokenizer = tokenizer_with(folder, source)
    return prepared(write_jsonl(folder / "chats.jsonl", records), tokenizer=tokenizer, **options)


def losses(dataset):
    return [json.loads(line) for line in "".join(loss_as_json(dataset)).splitlines()]
