import shlex

import pytest
from chats import reply, template, tokenizer_with, user
from texts import write_jsonl

from treadle.data.chat.options import ChatConfig
from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.data.store.dataset import open_prepared
from treadle.errors import InputError
from treadle.research.loop import preflight


def test_the_suggested_command_makes_the_tokens_that_the_run_would(tmp_path, monkeypatch, cli):
    monkeypatch.setenv("TREADLE_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(preflight, "RAW_TEXT_LIMIT", 0)
    (tmp_path / "my own.jinja").write_text(template(before="{{ 'Quick. ' if think is false }}{{ [mood] }}"))
    record = {"messages": [user("Tide?"), reply("a<call>")], "context": "Hull"}
    data = DataConfig(
        str(write_jsonl(tmp_path / "a.jsonl", [record])),
        holdout=0,
        tokenizer=str(tokenizer_with(tmp_path, None)),
        chat=ChatConfig(str(tmp_path / "my own.jinja"), {"think": False, "mood": "1"}),
        special_tokens=True,
        ignore_fields=("context",),
    )
    with pytest.raises(InputError, match="Prepare it first") as refusal:
        preflight.refuse_unprepared(data)
    arguments = shlex.split(str(refusal.value).splitlines()[-1])[1:]
    arguments[arguments.index("--out") + 1] = tmp_path / "out"
    cli(*arguments)
    own = open_corpus(data, seq_len=99, batch_size=1, seed=0).datasets[""]
    assert open_prepared(tmp_path / "out").identity == own.identity
