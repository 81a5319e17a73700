"""TRL's GRPO on given episodes: `python reference_episodes.py FOLDER`. The gradients are saved as weights.

It gets the drawn tokens and the tool's messages, and itself makes the prompts and the tokens between turns.
"""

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
rewards, episodes = runpy.run_path(job["rewards"]), job["episodes"]
tokenizer = AutoTokenizer.from_pretrained(job["model"])
tokenizer.pad_token = tokenizer.eos_token
records = [episode["record"] | {"prompt": episode["messages"][:2]} for episode in episodes]


def play(prompts, trainer):
    rows = {"prompt_ids": trainer._tokenize_prompts(prompts)[0], "completion_ids": [], "env_mask": []}
    for episode in episodes:
        tokens, mask = [], []
        for turn, reply in enumerate(episode["replies"]):
            between = trainer._get_tool_suffix_ids([episode["messages"][1 + 2 * turn]]) if turn else []
            tokens += between + reply
            mask += [0] * len(between) + [1] * len(reply)
        rows["completion_ids"].append(tokens)
        rows["env_mask"].append(mask)
    return rows | {"logprobs": None}


def adapted(function):
    return lambda **_: [function(own["messages"][-1]["content"], own["record"]) for own in episodes]


for loss_type in job["losses"]:
    settings = GRPOConfig(
        output_dir=str(folder / "trl"),
        per_device_train_batch_size=len(records),
        loss_type=loss_type,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        **job["options"],
    )
    model, saved = (AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32) for _ in range(2))
    functions = [adapted(rewards["low"]), adapted(rewards["odd"])]
    trainer = GRPOTrainer(
        model, functions, settings, Dataset.from_list(records), processing_class=tokenizer, rollout_func=play
    )
    trainer.ref_model.load_state_dict(AutoModelForCausalLM.from_pretrained(job["reference"]).state_dict())
    trainer.current_gradient_accumulation_steps = 1
    model.train()
    loss = trainer._compute_loss(model, trainer._generate_and_score_completions(records))
    loss.backward()
    saved.load_state_dict({name: weight.grad for name, weight in model.named_parameters()})
    saved.save_pretrained(folder / loss_type)
    logged = trainer._metrics["train"]
    results[loss_type] = {
        "loss": loss.item(),
        "kl": logged["kl"][-1],
        "entropy": logged["entropy"][-1],
        "reward": logged["reward"][-1],
        "length": logged["completions/mean_length"][-1],
        "truncated": logged["completions/clipped_ratio"][-1],
    }
(folder / "results.json").write_text(json.dumps(results))
