"""transformers and lm-evaluation-harness on the same jobs. It runs in a Python of its own, without Treadle.

Each line of the input is a job, and gets a line with its seconds and its results.
"""

import functools
import json
import sys
import time
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer


def serve(name: str, device: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # The libraries print too.
    dtype = torch.bfloat16 if device == "cuda" else torch.float32
    model: Any = AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.to(device).eval()
    tokenizer = AutoTokenizer.from_pretrained(name)

    @functools.cache
    def harness(batch_size: int) -> Any:
        from lm_eval.models.huggingface import HFLM

        return HFLM(model, tokenizer=tokenizer, batch_size=batch_size)

    def score(pairs: list[list[str]], batch_size: int) -> list[float]:
        from lm_eval.api.instance import Instance

        requests = [Instance("loglikelihood", {}, tuple(pair), at) for at, pair in enumerate(pairs)]
        return [log_prob for log_prob, _ in harness(batch_size).loglikelihood(requests, disable_tqdm=True)]

    def generate(prompts: list[list[int]], tokens: int, ends: list[int]) -> list[list[int]]:
        ids = torch.tensor(prompts, device=device)
        options = {
            "do_sample": False,
            "max_new_tokens": tokens,
            "eos_token_id": ends,
            "pad_token_id": ends[0],
        }
        written = model.generate(ids, attention_mask=torch.ones_like(ids), **options)
        return written[:, ids.shape[1] :].tolist()

    for line in sys.stdin:
        job, began = json.loads(line), clocks()
        results = score(**job) if "pairs" in job else generate(**job)
        spent = {name: now - began[name] for name, now in clocks().items()}
        print(json.dumps(spent | {"results": results}), file=answers, flush=True)


def clocks() -> dict[str, float]:
    return {"wall": time.perf_counter(), "cpu": time.process_time()}


if __name__ == "__main__":
    serve(*sys.argv[1:])
