"""peft's LoRA step on the same model and batch. It runs in a Python of its own, without Treadle.

Each line of the input has a step's tokens, and gets a line with its seconds, its loss and the peak memory.
"""

import json
import resource
import sys
import time
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def serve(job: dict[str, Any]) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # The libraries print too.
    device = job["device"]
    base: Any = AutoModelForCausalLM.from_pretrained(
        job["model"], dtype=torch.bfloat16 if device == "cuda" else torch.float32
    )
    adapters = LoraConfig(r=job["rank"], lora_alpha=job["alpha"], target_modules="all-linear")
    model = get_peft_model(base.to(device), adapters).train()
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, job["lr"], (0.9, 0.95), weight_decay=0, fused=True)
    for line in sys.stdin:
        tokens = torch.tensor(json.loads(line), device=device)
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        wall, cpu = time.perf_counter(), time.process_time()
        logits = model(inputs, use_cache=False).logits
        loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), targets.flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        answer = {"loss": loss.item(), "trained": sum(parameter.numel() for parameter in trained)}
        answer |= {"wall": time.perf_counter() - wall, "cpu": time.process_time() - cpu}
        print(json.dumps(answer | {"peak_bytes": peak_bytes(device)}), file=answers, flush=True)


def peak_bytes(device: str) -> int:
    if device == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
