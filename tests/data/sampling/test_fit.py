import random
import re

import pytest
from chats import reply, user
from texts import write_jsonl

from treadle.data.config import DataConfig
from treadle.data.corpus import BatchSource, open_evaluation
from treadle.data.pairs import PairSource
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError


def opened(path, seq_len, kind=BatchSource, **settings):
    source = kind()
    config = source.settled(DataConfig(str(path), **settings))
    return source.open(config, seq_len=seq_len, batch_size=1, seed=0)


def records(path, lengths):
    """A record of a prompt and a completion of these lengths needs a `seq_len` of their sum."""
    return write_jsonl(
        path, [{"prompt": f"{n:0{p}}", "completion": "c" * c} for n, (p, c) in enumerate(lengths)]
    )


@pytest.mark.parametrize("long", [(90, 5), (5, 90)], ids=["left out", "cut"])
def test_a_run_that_would_lose_most_records_is_refused_with_the_length_that_fits(tmp_path, long):
    path = records(tmp_path / "a.jsonl", [(5, 5)] * 16 + [long] * 184)
    with pytest.raises(InputError, match=r"184 of 200 records .*seq_len=95 would .*data\.max_lost=0\.92\.$"):
        opened(path, 64)
    assert opened(path, 95).train.sources[""].count == 180
    assert opened(path, 64, max_lost=0.92, holdout=0).train.sources[""].count == (16 if long[0] > 64 else 200)


def test_a_small_loss_is_told_of_once_for_the_whole_source(tmp_path, capsys):
    path = records(tmp_path / "a.jsonl", [(5, 5)] * 190 + [(5, 900)] * 6 + [(900, 5)] * 4)
    opened(path, 64)
    assert capsys.readouterr().err.count("6 are cut short at the end, and 4 are left out") == 1
    with pytest.raises(InputError, match="10 of 200"):
        opened(path, 64, max_lost=0.04)


@pytest.mark.parametrize("seed", range(5))
def test_the_lesser_length_that_is_advised_is_the_least_that_will_do(tmp_path, seed):
    draw = random.Random(seed)
    path = records(tmp_path / "a.jsonl", [(draw.randint(3, 200), draw.randint(1, 200)) for _ in range(100)])
    with pytest.raises(InputError) as refusal:
        opened(path, 100)
    enough = int(re.search(r"seq_len=(\d+) would fit enough", str(refusal.value))[1])
    opened(path, enough)
    with pytest.raises(InputError, match=r"data\.max_lost"):
        opened(path, enough - 1)


def test_a_few_long_chats_may_hold_too_many_of_the_replies(tmp_path):
    chats = [[user(f"{n:02}"), reply("a")] * (40 if n < 2 else 1) for n in range(100)]
    path = write_jsonl(tmp_path / "a.jsonl", [{"messages": messages} for messages in chats])
    # A turn and its reply are 22 or 23 tokens, so a row holds two of a chat's forty.
    with pytest.raises(InputError, match=r"2 of 100 records .* 76 of 178 replies"):
        opened(path, 50)


def test_pairs_are_held_to_the_same_share_by_their_longer_side(tmp_path):
    pairs = [{"prompt": f"{n:02}", "chosen": "a", "rejected": "b" * (30 if n < 3 else 1)} for n in range(20)]
    path = write_jsonl(tmp_path / "a.jsonl", pairs)
    with pytest.raises(InputError, match=r"3 of 20 pairs .* 3 of 40 replies.*seq_len=32 would fit them all"):
        opened(path, 16, PairSource)
    assert opened(path, 32, PairSource).train.sources[""].count == 18


def test_no_loss_is_measured_on_what_is_left_of_long_records(tmp_path):
    short, long = (
        records(tmp_path / "a.jsonl", [(3, 3)] * 9),
        records(tmp_path / "v.jsonl", [(4, 4), (4, 40)]),
    )
    with pytest.raises(InputError, match=r"1 of 2 records in \S+v\.jsonl"):
        opened(short, 16, validation=str(long))
    with pytest.raises(InputError, match=r"1 of 2 records in \S+v\.jsonl"):
        open_evaluation(long, load_tokenizer("byte"), seq_len=16, batch_size=2)
