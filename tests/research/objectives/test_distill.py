import jax
import jax.numpy as jnp
import pytest
import small

from treadle.parallel.regions import vocabulary
from treadle.research.model.context import context_for
from treadle.research.training.program import Program

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kl", "teacher_size", "layout"),
    [
        ("forward", 41, {"mesh": {"data": 2, "fsdp": 2, "tensor": 2}, "microbatches": 2}),
        ("reverse", 17, {"mesh.tensor": 2}),
    ],
)
def test_any_layout_and_any_padding_of_the_vocabulary_gives_the_plain_formula(
    kl, teacher_size, layout, monkeypatch
):
    monkeypatch.setattr(vocabulary, "CHUNK_LOGITS", 1000)
    objective = {"name": "distill", "kl": kl, "temperature": 2.0, "cross_entropy": 0.25}
    plain = small.program({"model.layers": 1})
    other = small.program({"model": {"layers": 1, "width": 16, "vocab_size": teacher_size, "logit_cap": 1.0}})
    laid = small.program({"model.layers": 1, "objective": objective} | layout)
    program = Program(laid.config, list(laid.mesh.devices.flat), frozen={"teacher": other.config.model})
    ours, theirs = (jax.device_get(each.initialize()["weights"]) for each in (plain, other))
    batch, shared = small.batch(plain.config, masked=True), min(small.VOCAB, teacher_size)
    batch["inputs"] = batch["inputs"] % shared

    def formula(weights):
        def logits(network, weights):
            return network(weights, batch["inputs"], context_for(batch["inputs"], network.compute)).logits

        own = logits(plain.network, weights)
        teacher = jax.nn.log_softmax(logits(other.network, theirs)[..., :shared] / 2)
        student = jax.nn.log_softmax(own / 2)[..., :shared]
        if kl == "forward":
            each = (jnp.exp(teacher) * (teacher - student)).sum(-1)
        else:
            each = (jax.nn.softmax(student) * (jax.nn.log_softmax(student) - teacher)).sum(
                -1
            ) - jax.nn.logsumexp(student, -1)
        nats = -jnp.take_along_axis(jax.nn.log_softmax(own), batch["targets"][..., None], -1)[..., 0]
        return jnp.average(0.75 * 4 * each + 0.25 * nats, weights=batch["weights"].astype(float))

    def placed(weights, abstract):
        return {name: jax.device_put(x, abstract[name].sharding) for name, x in weights.items()}

    program.frozen = {"teacher": placed(theirs, program.frozen["teacher"])}
    found = program.gradients(
        placed(ours, program.network.abstract), jax.device_put(batch, program.batch_sharding)
    )
    expected = jax.jit(jax.value_and_grad(formula))(ours)
    assert max(jax.tree.leaves(jax.tree.map(small.relative_error, found, expected))) < 1e-4
