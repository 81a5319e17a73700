"""The text of a sample, from tokens that are given. No model runs."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import treadle
from treadle.data.tokenizer import load_tokenizer
from treadle.research.inference.samples import TextContinuation, limits_for, stops_for

BYTES = load_tokenizer("byte")
LETTERS = "ab é語"


def written(tokenizer, prompt, tokens, stops, stretch, reasoning_end=None):
    pieces = []
    draft = TextContinuation(
        prompt,
        np.zeros(2),
        len(tokens),
        [tokenizer.eos_id],
        tokenizer=tokenizer,
        stops=stops,
        on_text=pieces.append,
        reasoning_end=reasoning_end,
    )
    for at in range(0, len(tokens), stretch):
        if not draft.finish:
            draft.add(tokens[at : at + stretch], [-1.0] * len(tokens[at : at + stretch]))
    return draft.sample(), pieces


@given(
    st.text(LETTERS, min_size=1, max_size=12),
    st.text(LETTERS, min_size=1, max_size=40),
    st.lists(st.text(LETTERS, min_size=1, max_size=3), max_size=3),
    st.integers(1, 9),
)
def test_text_ends_where_a_reader_of_each_token_would_stop_and_streams_whole(prompt, text, stops, stretch):
    sample, pieces = written(BYTES, BYTES.encode(prompt), BYTES.encode(text), stops, stretch)
    read = next((text[:n] for n in range(len(text) + 1) if any(stop in text[:n] for stop in stops)), None)
    if read is None:
        assert (sample.text, sample.finish) == (text, "length")
    else:
        assert (sample.text, sample.finish) == (read[: min(read.find(s) for s in stops if s in read)], "stop")
    assert sample.tokens == BYTES.encode(read or text) and len(sample.log_probabilities) == len(sample.tokens)
    assert "".join(pieces) == sample.text and all(pieces)


@given(
    st.text("ab \n", max_size=12),
    st.text("ab \n", max_size=12),
    st.sampled_from(["\n", "ab"]),
    st.integers(1, 9),
)
def test_stop_strings_count_only_after_the_reasoning_and_its_white_space(thought, answer, stop, stretch):
    sample, pieces = written(BYTES, [97], BYTES.encode(f"{thought}</t>\n{answer}"), [stop], stretch, "</t>")
    space = answer[: len(answer) - len(answer.lstrip())]
    assert sample.text == f"{thought}</t>\n{space}{answer.lstrip().partition(stop)[0]}" == "".join(pieces)
    assert sample.finish == ("stop" if stop in answer.lstrip() else "length")


def test_the_end_token_is_among_the_tokens_and_not_in_the_text():
    sample, pieces = written(BYTES, [97], [98, 99, 256], ["cd"], 1)
    assert (sample.text, sample.tokens, sample.finish, pieces) == ("bc", [98, 99, 256], "end", ["b", "c"])


def test_limits_and_stops_are_for_all_prompts_or_for_each():
    assert limits_for(3, 2) == [3, 3] and limits_for((1, np.int64(2)), 2) == [1, 2]
    assert stops_for("ab", 2) == [["ab"], ["ab"]] and stops_for(["a", "b"], 2) == [["a", "b"], ["a", "b"]]
    assert stops_for([["a"], []], 2) == [["a"], []] and stops_for(None, 1) == stops_for([], 1) == [[]]


@pytest.mark.parametrize(
    ("read", "value", "message"),
    [
        (limits_for, [1], "1 entries for 2 prompts"),
        (limits_for, 2.5, "whole number"),
        (stops_for, [["a"]], "1 entries for 2 prompts"),
        (stops_for, "", "cannot be a stop string"),
        (stops_for, ["a", ["b"]], "cannot be a stop string"),
        (stops_for, 10, "cannot be a stop string"),
    ],
)
def test_what_fits_neither_form_is_refused(read, value, message):
    with pytest.raises(treadle.InputError, match=message):
        read(value, 2)
