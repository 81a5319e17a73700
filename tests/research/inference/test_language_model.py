import math

import models
import numpy as np
import pytest

import treadle
from treadle.research.inference import language_model

TEXT = models.TEXT[:150]
IDS = [*TEXT.encode(), 256]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    (folder / "text.txt").write_text(TEXT)
    return models.write_model(folder, models.GPT2)


@pytest.fixture(scope="module")
def lm(folder):
    return treadle.load(folder)


@pytest.mark.parametrize(
    ("length", "stride", "overrides"),
    [(32, None, {"batch_size": 2}), (15, 4, {"mesh.tensor": 2, "mesh.fsdp": 2})],
)
def test_evaluation_counts_each_token_once_with_the_context_of_its_window(
    lm, folder, length, stride, overrides
):
    each = {}
    for start in range(0, len(IDS) - 1, stride or length):
        row = IDS[start : start + length + 1]
        for offset, loss in enumerate(models.losses(lm, [(row + [0] * 33)[:33]])[0, : len(row) - 1]):
            each.setdefault(start + offset, loss)
    nats, size = sum(each.values()), len(TEXT.encode()) - 1
    with models.devices(8 if stride else 1):
        found = treadle.load(folder, overrides).evaluate(folder / "text.txt", seq_len=length, stride=stride)
    assert found == {
        "loss": pytest.approx(nats / len(each), abs=1e-5),
        "perplexity": pytest.approx(math.exp(nats / len(each)), rel=1e-5),
        "bits_per_byte": pytest.approx(nats / math.log(2) / size, abs=1e-5),
        "tokens": len(IDS) - 1,
        "bytes": size,
        "seq_len": length,
        "stride": stride or length,
    }


def test_a_window_far_longer_than_the_text_costs_only_the_text(lm, tmp_path, monkeypatch):
    (tmp_path / "short.txt").write_text("The cat")
    ids, place = [*lm.tokenizer.encode("The cat"), lm.tokenizer.eos_id], language_model._place

    def place_if_short(config, *others):
        assert config.seq_len <= len(ids)
        return place(config, *others)

    monkeypatch.setattr(language_model, "_place", place_if_short)
    found = lm.evaluate(tmp_path / "short.txt", seq_len=32)
    assert found["loss"] == pytest.approx(models.losses(lm, [ids]).mean(), abs=1e-5)
    assert (found["tokens"], found["seq_len"]) == (len(ids) - 1, 32)


@pytest.mark.slow
def test_bf16_changes_logits_by_rounding_only_and_generates(lm, folder):
    rounded = treadle.load(folder, {"precision": "bf16"})
    found, expected = rounded.logits([IDS[:27]]), lm.logits([IDS[:27]])
    assert (found.dtype, found.shape) == (np.float32, (1, 27, 257))
    assert 0 < np.abs(found - expected).mean() < 0.02 * expected.std()
    assert rounded.generate(TEXT[:9], max_tokens=2, temperature=0) == lm.tokenizer.decode(
        lm.logits([[*IDS[:9], expected[0, 8].argmax(), *[0] * 17]])[0, 8:10].argmax(-1)
    )


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        ([1, 2], "rows of token ids"),
        ([[]], "rows of token ids"),
        ("text", "rows of token ids"),
        ([[1, 2], [3]], "differ in length"),
        ([[257]], "257 is outside"),
        ([[-1]], "-1 is outside"),
        ([[0] * 33], "32 learned positions"),
    ],
)
def test_ids_that_the_model_cannot_take_are_refused(lm, ids, message):
    with pytest.raises(treadle.InputError, match=message):
        lm.logits(ids)


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ({"optim.lr": 1}, "optim.lr has no effect"),
        ({"mesh.tensr": 2}, "Did you mean mesh.tensor"),
        ({"model.layers": 3}, "do not fit the change to model.layers"),
        ({"seq_len": 64}, "learned_positions=32"),
    ],
)
def test_overrides_that_cannot_apply_are_refused(folder, overrides, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.load(folder, overrides)


def test_a_model_without_a_tokenizer_gives_logits_and_can_be_given_one(tmp_path, capsys):
    bare = treadle.load(models.write_model(tmp_path, tokenizer=False))
    assert bare.logits([[0] * 40]).shape == (1, 40, 257)
    assert "was trained on 32 tokens at a time" in capsys.readouterr().err
    with pytest.raises(treadle.InputError, match=r"no tokenizer\.json"):
        bare.generate("a")
    assert treadle.load(tmp_path, {"data.tokenizer": "byte"}).tokenizer.encode("a") == [97]


def test_a_name_without_hf_is_a_path_and_is_never_downloaded():
    with pytest.raises(treadle.InputError, match=r"no folder openai-community/gpt2.* hf:NAME"):
        treadle.load("openai-community/gpt2")


def test_a_peft_adapter_is_named_as_one(tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    with pytest.raises(treadle.InputError, match="is a peft adapter"):
        treadle.load(tmp_path)
