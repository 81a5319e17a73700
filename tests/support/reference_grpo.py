"""TRL's GRPO on given completions: `python reference_grpo.py FOLDER`. Gradients are saved as weights."""

import json
import runpy
import sys
from pathlib import Path

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import GRPOConfig, GRPOTrainer

folder = Path(sys.argv[1])
job, results = json.loads((folder / "job.json").read_text()), {}
rewards, records = runpy.run_path(job["rewards"]), job["records"]
tokenizer = AutoTokenizer.from_pretrained(job["old"])
tokenizer.pad_token = tokenizer.eos_token


def load(name):
    return AutoModelForCausalLM.from_pretrained(job[name], dtype=torch.float32)


def adapted(function):
    return lambda below, number, **_: [
        float(function(text, {"below": b, "number": n}))
        for text, b, n in zip(job["texts"], below, number, strict=True)
    ]


for case, options in job["cases"].items():
    settings = GRPOConfig(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=len(records),
        reward_weights=[1, 0.5],
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        **options,
    )
    trainer = GRPOTrainer(
        load("old"),
        [adapted(rewards["low"]), adapted(rewards["short"])],
        settings,
        Dataset.from_list(records),
        processing_class=tokenizer,
    )
    model = trainer.model.train()
    if trainer.ref_model:
        trainer.ref_model.load_state_dict(load("reference").state_dict())
    trainer._generate_single_turn = lambda *_: (job["completions"], None, None)
    trainer.current_gradient_accumulation_steps = 1
    inputs = trainer._generate_and_score_completions(records)
    with torch.no_grad():
        trainer._compute_loss(model, inputs)
    model.load_state_dict(load("new").state_dict())
    loss = trainer._compute_loss(model, inputs)
    loss.backward()
    logged, saved = trainer._metrics["train"], load("new")
    saved.load_state_dict({name: each.grad for name, each in model.named_parameters()})
    saved.save_pretrained(folder / case)
    results[case] = {
        "loss": loss.item(),
        "entropy": logged["entropy"][0],  # Of the weights that wrote.
        "clipped": logged["clip_ratio/region_mean"][-1],
        "reward": logged["reward"][-1],
        "length": logged["completions/mean_length"][-1],
    } | ({"kl": logged["kl"][-1]} if options.get("beta") else {})
(folder / "results.json").write_text(json.dumps(results))
