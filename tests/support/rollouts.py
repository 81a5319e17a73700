"""GRPO runs of a very small model, whose prompts and completions are of uneven length."""

import json

import models

import treadle
from treadle.research.runs.metrics import read_metrics

REWARDS = '''
import asyncio
import os

def low(completion, record):
    """Fails for the record that $FAIL names."""
    if os.environ.get("FAIL") == str(record["number"]):
        raise KeyError("no such answer")
    return sum(letter < record["below"] for letter in completion) / 4

def short(completion, record):
    return len(completion) < 4

def odd(completion, record):
    return len(completion) if record["number"] % 2 else None

async def tool(messages, record, truncated):
    """The same answers in every run, and at other times."""
    await asyncio.sleep(int.from_bytes(os.urandom(1)) / 10_000)
    if not truncated and len(messages) < 6 and len(messages[-1]["content"]) % 3:
        return [{"role": "tool", "name": "count", "content": "xyz" * (len(messages[-1]["content"]) % 5)}]
'''
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{{ m.content }}{{ eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}a:{% endif %}"
)
MODEL = models.LLAMA | {"num_hidden_layers": 1, "architectures": ["LlamaForCausalLM"]}
SETTINGS = {
    "steps": 8,
    "batch_size": 8,
    "seq_len": 16,
    "log_every": 1,
    "precision": "fp32",
    "optim.lr": 3e-4,
    "model.remat": "none",
    "eval.every": 4,
    "data.holdout": 0.4,  # Eight prompts, so that evaluation shares what the rollouts compiled.
    "objective.group_size": 4,
    "objective.max_tokens": 7,
    "objective.temperature": 0.8,
    "objective.completions_every": 4,
}
REUSED = {"objective.minibatches": 2, "objective.iterations": 2, "objective.epsilon": 0.02}


def prepare(folder):
    """Writes a model, prompts and rewards, and gives the keys that name them."""
    model = models.write_model(folder / "model", MODEL)
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [256, *range(200, 240)]}))
    records = [{"prompt": "ab" * (n % 4) + f"{n}:", "below": "mz"[n % 2], "number": n} for n in range(20)]
    (folder / "prompts.jsonl").write_text("".join(json.dumps(each) + "\n" for each in records))
    (folder / "rewards.py").write_text(REWARDS)
    return {
        "init_from": str(model),
        "data.train": str(folder / "prompts.jsonl"),
        "objective.rewards": ",".join(f"{folder}/rewards.py:{name}" for name in ("low", "short")),
        "objective.reward_weights.short": 0.5,
    }


def with_turns(folder):
    """As `prepare`, with an environment."""
    files = prepare(folder)
    (folder / "model/chat_template.jinja").write_text(TEMPLATE)
    objective = {
        "environment": f"{folder}/rewards.py:tool",
        "system": "S",
        "max_tokens": 12,
        "mask_truncated": True,
    }
    rewards = f"{folder}/rewards.py:low,{folder}/rewards.py:odd"
    del files["objective.reward_weights.short"]
    return (
        files
        | {f"objective.{key}": x for key, x in (objective | {"rewards": rewards}).items()}
        | {"seq_len": 96}
    )


def config(files, changes=None):
    return treadle.recipe("grpo").override(SETTINGS | files | (changes or {}))


def numbers(run):
    """Each row of metrics, less what depends on the clock and on the processes."""
    timed = ("seconds", "tokens_per_second", "mfu", "data_wait", "slowest_rank", "slowest_rank_lag")
    return [{name: x for name, x in row.items() if name not in timed} for row in read_metrics(run)]
