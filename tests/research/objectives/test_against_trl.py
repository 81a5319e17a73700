"""Tokens, losses and gradients against TRL, which starts once. Each objective takes another layout."""

import json
import math
import os
import subprocess
from pathlib import Path

import chats
import jax
import models
import pytest
import small
from chats import call, reply, user
from safetensors.numpy import load_file
from soaks import in_ci
from texts import prose, write_jsonl

import treadle
from treadle.data.tokenizer import load_tokenizer
from treadle.research.huggingface.families import family_of
from treadle.research.huggingface.tensors import tensors_of
from treadle.research.inference.origin import inherit
from treadle.research.loop.corpus import open_data
from treadle.research.loop.experiment import Experiment

PYTHON = os.environ.get("TREADLE_REFERENCE_PYTHON")
pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not PYTHON, reason="TREADLE_REFERENCE_PYTHON names no Python with TRL"),
]

# Of uneven length. Some are cut short, and in the last the prompt fills the row.
PAIRS = [
    {"prompt": prose(n % 2, n)[:-4], "chosen": prose(n % 5, n + 9), "rejected": prose((n + 2) % 3, n + 99)}
    for n in range(8)
] + [{"prompt": "x" * 21, "chosen": "a", "rejected": "b"}]
TURNS = [user("One?"), reply("Un."), user("Two?")]
FORMS = [
    [
        {"prompt": "Who is t", "chosen": "here in", "rejected": "o"},
        {"prompt": "Say ", "chosen": "", "rejected": "the"},
    ],
    [
        {"chosen": "The sky is blue.", "rejected": "The sky is in."},
        {"chosen": "An inn", "rejected": "An inn and"},
    ],
    [{"prompt": TURNS, "chosen": [reply("Deux.")], "rejected": [reply("Non."), user("Oh?"), reply("Si.")]}],
    [{"chosen": [*TURNS, reply("Deux.")], "rejected": [*TURNS, reply("Trois.")]}],
    [
        {
            "prompt": TURNS,
            "chosen": [reply(tool_calls=[call("count", to=2)])],
            "rejected": [reply("No.")],
            "tools": json.dumps([{"type": "function", "function": {"name": "count"}}]),
        }
    ],
]
QUICK = {"xla_backend_optimization_level": 0}
NUMBERS = {"beta": 0.3, "gamma": 0.5, "temperature": 2.0, "cross_entropy": 0.25, "length": 21}
DPO = {"name": "dpo", "beta": 0.3}
DISTILL = {"name": "distill", "temperature": 2.0, "cross_entropy": 0.25}
CASES = {
    "sigmoid": (DPO, {"mesh": {"data": 2, "tensor": 2}, "microbatches": 2}),
    "ipo": (DPO | {"loss": "ipo"}, {}),
    "simpo": (DPO | {"loss": "simpo", "gamma": 0.5}, {"microbatches": 4}),
    "forward": (DISTILL, {"mesh": {"fsdp": 2, "tensor": 2}, "microbatches": 2}),
    "reverse": (DISTILL | {"kl": "reverse"}, {}),
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("trl")
    tokenizer = load_tokenizer(
        chats.tokenizer_with(folder, chats.TOOLS + "{{ '' if add_generation_prompt else '\\n' }}")
    )
    size = {"vocab_size": tokenizer.vocab_size, "bos_token_id": None, "eos_token_id": tokenizer.eos_id}
    for name, settings in (
        ("model", models.LLAMA | {"num_hidden_layers": 1}),
        ("other", models.GPT2 | {"n_layer": 1}),
    ):
        tokenizer.save(models.write_model(folder / name, settings | size, tokenizer=False))
    paths = {
        "model": folder / "model",
        "other": folder / "other",
        "tokenizer": folder / "model",
        "out": folder,
    }
    (folder / "job.json").write_text(
        json.dumps(NUMBERS | paths | {"pairs": PAIRS, "forms": FORMS}, default=str)
    )
    script = Path(chats.__file__).with_name("reference_trl.py")
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}
    done = subprocess.run(
        [PYTHON, script, folder / "job.json"], capture_output=True, text=True, env=environment
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return folder


def opened(folder, records, changes):
    data = {"train": str(write_jsonl(folder / "pairs.jsonl", records)), "holdout": 0, "max_lost": 1}
    start = {"init_from": str(folder / "model"), "data": data, "objective.name": "dpo", "optim.lr": 1e-3}
    origin = inherit(treadle.Config().override(start | changes))
    return origin, open_data(origin.config, origin.tokenizer)


@pytest.mark.parametrize("form", range(len(FORMS)))
def test_each_form_of_pair_has_trls_tokens(folder, form):
    _, corpus = opened(folder, FORMS[form], {"batch_size": len(FORMS[form]), "seq_len": 256})
    batch, found = corpus.train.host_batch(0), []
    for row in range(len(FORMS[form])):
        prompt = batch["inputs"][row, : batch["weights"][row].argmax() + 1].tolist()
        assert batch["rejected_inputs"][row, : len(prompt)].tolist() == prompt
        replies = (
            batch[f"{side}targets"][row][batch[f"{side}weights"][row] > 0] for side in ("", "rejected_")
        )
        found.append([prompt, *(each.tolist() for each in replies)])
    assert sorted(found) == sorted(json.loads((folder / "found.json").read_text())["ids"][form])


@pytest.mark.parametrize("case", in_ci(CASES, 0, 2, 3))
def test_the_loss_and_its_gradients_are_trls(folder, case):
    (objective, layout), other = CASES[case], str(folder / "other")
    objective |= (
        {"teacher": other} if "temperature" in objective else {} if case == "simpo" else {"reference": other}
    )
    origin, corpus = opened(folder, PAIRS, {"batch_size": 8, "seq_len": 20})
    config = origin.config.override({"objective": objective} | layout)
    with models.devices(math.prod(config.mesh.sizes().values())):
        program = Experiment(config, opened=corpus).detached()
    weights, batch = origin.source.read(program.network), corpus.train.host_batch(0)
    arguments = (
        weights,
        program.frozen,
        jax.device_put(batch, program.batch_sharding),
        program._settings(0)[0],
    )
    metrics, found = jax.device_get(program.lowered(program._gradients, arguments).compile(QUICK)(*arguments))
    expected, gradients = (
        json.loads((folder / "found.json").read_text())[case],
        load_file(folder / f"{case}.safetensors"),
    )
    names = {"loss": "loss", "kl": "kl"}
    if case == "sigmoid":
        names |= {
            "accuracy": "rewards/accuracies",
            "margin": "rewards/margins",
            "chosen_reward": "rewards/chosen",
        }
    for ours, theirs in names.items():
        assert theirs not in expected or metrics[ours] == pytest.approx(expected[theirs], rel=1e-4)
    errors = [
        small.relative_error(
            each.join([found[name][each.index] for name in each.weights]), gradients[each.name]
        )
        for each in tensors_of(family_of(models.LLAMA), program.network)
    ]
    assert len(errors) == len(gradients) and max(errors) < 1e-4
