import jax
import jax.numpy as jnp
import models
import numpy as np
import pytest
import small
from jax.nn import log_softmax, logsumexp
from soaks import in_ci
from texts import byte_level_tokenizer

import treadle
from treadle.data.tokenizer import load_tokenizer
from treadle.parallel.mesh import MeshConfig, build_mesh
from treadle.parallel.regions import vocabulary
from treadle.research.inference.origin import open_frozen
from treadle.research.model.prediction import Prediction
from treadle.research.objectives.config import Distill
from treadle.research.objectives.distill import token_terms


def on_mesh(**sizes):
    mesh = build_mesh(MeshConfig(**sizes), jax.devices()[: np.prod([*sizes.values(), 1])])
    return mesh, jax.sharding.use_abstract_mesh(mesh.abstract_mesh)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kl", "theirs", "whole"),
    in_ci([("forward", 41, False), ("reverse", 17, False), ("forward", 30, True)], 1),
)
def test_vocabularies_that_are_split_and_padded_unalike_give_the_plain_formula(
    kl, theirs, whole, monkeypatch
):
    monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", 200)
    random, shared = np.random.default_rng(0), min(37, theirs)
    x, table, y, other = (
        random.normal(size=each).astype("f") for each in [(2, 8, 4), (37, 4), (2, 8, 6), (theirs, 6)]
    )
    targets, (mesh, tracing) = random.integers(shared, size=(2, 8)), on_mesh(fsdp=2, tensor=2)

    def ours(x, table):
        teacher = Prediction(y, other, cap=3.0)
        teacher = Prediction(teacher.logits) if whole else teacher
        divergence, nats = token_terms(
            Distill(kl=kl, temperature=2.0), Prediction(x, table, targets), teacher
        )
        return (divergence + 0.3 * nats).sum()

    def plain(x, table):
        logits = x @ table.T
        student, teacher = (
            log_softmax(logits / 2)[..., :shared],
            log_softmax(3 * jnp.tanh(y @ other[:shared].T / 3) / 2),
        )
        p, q = (teacher, log_softmax(student)) if kl == "forward" else (log_softmax(student), teacher)
        nats = -jnp.take_along_axis(log_softmax(logits), targets[..., None], -1)
        return (jnp.exp(p) * (p - q)).sum() - logsumexp(student, -1).sum() + 0.3 * nats.sum()

    placed = jax.device_put((x, table), jax.NamedSharding(mesh, jax.P()))
    with tracing:
        found = jax.jit(jax.value_and_grad(ours, (0, 1)))(*placed)
    expected = jax.jit(jax.value_and_grad(plain, (0, 1)))(x, table)
    assert max(jax.tree.leaves(jax.tree.map(small.relative_error, found, expected))) < 1e-5


@pytest.mark.slow
def test_neither_pass_holds_a_batchs_logits():
    mesh, tracing = on_mesh(tensor=2)
    rows, length, size = 16, 8192, 128_256

    def loss(x, table, y, other, targets):
        return sum(token_terms(Distill(), Prediction(x, table, targets), Prediction(y, other))).sum()

    shapes = [((rows, length, 8), "f"), ((size, 8), "f")] * 2 + [((rows, length), "i")]
    given = [jax.ShapeDtypeStruct(*each, sharding=jax.NamedSharding(mesh, jax.P())) for each in shapes]
    with tracing:
        held = jax.jit(jax.grad(loss, (0, 1))).lower(*given).compile().memory_analysis().temp_size_in_bytes
    assert held < 4 * 2**30 < rows * length * size * 4 / 2 / 7


def test_a_teacher_needs_the_same_ids_and_not_the_same_end_token(tmp_path):
    specials = ("<|endoftext|>", "<|im_end|>")
    for name, own, end in (("student", specials, 0), ("chat", specials, 1), ("swapped", specials[::-1], 0)):
        models.write_model(tmp_path / name, models.LLAMA | {"vocab_size": 300}, tokenizer=False)
        tokenizer = byte_level_tokenizer(tmp_path / f"{name}-tokens", specials=own, eos_token=specials[end])
        load_tokenizer(tokenizer).save(tmp_path / name)
    ours = load_tokenizer(tmp_path / "student")
    config = treadle.recipe("distill-tiny").override({"seq_len": 16, "init_from": str(tmp_path / "student")})
    teacher = open_frozen(config.override({"objective.teacher": str(tmp_path / "chat")}), ours)["teacher"]
    assert teacher.tokenizer.eos_id == ours.eos_id + 1
    with pytest.raises(treadle.InputError, match=r"gives the id 264 another meaning\. Name a model with"):
        open_frozen(config.override({"objective.teacher": str(tmp_path / "swapped")}), ours)


def test_a_missing_teacher_and_another_tokenizer_are_refused(tmp_path):
    config = treadle.recipe("distill-tiny").override({"seq_len": 16})
    with pytest.raises(treadle.InputError, match=r"Set objective\.teacher"):
        open_frozen(config)
    config = config.override({"objective.teacher": str(models.write_model(tmp_path / "teacher"))})
    assert open_frozen(config, load_tokenizer("byte")).keys() == {"teacher"}
    with pytest.raises(treadle.InputError, match="its tokenizer is not this run's"):
        open_frozen(config, load_tokenizer(byte_level_tokenizer(tmp_path / "other")))
    with pytest.raises(treadle.InputError, match="does not take images"):
        open_frozen(config.override({"model.vision": {}}), load_tokenizer("byte"))
    (tmp_path / "teacher/tokenizer.json").unlink()
    with pytest.raises(treadle.InputError, match="no tokenizer"):
        open_frozen(config, load_tokenizer("byte"))
