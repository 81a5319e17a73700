"""TRL's GRPOTrainer on the same model and prompts. It runs in a Python of its own, without Treadle.

Each line of the input lets it take a step, and gets a line with the step's seconds.
"""

import json
import sys
import time
from pathlib import Path
from typing import Any, TextIO

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback
from trl import GRPOConfig, GRPOTrainer


def letters(completions: list[Any], **_: Any) -> list[float]:
    return [len(set(reply["content"])) for (reply,) in completions]


class Turns(TrainerCallback):
    """Holds the trainer before each step, and times it."""

    def __init__(self, trainer: Any, answers: TextIO) -> None:
        self._answers, self._write = answers, trainer._generate_and_score_completions
        trainer._generate_and_score_completions = self._timed_rollouts

    def on_step_begin(self, *_: Any, **__: Any) -> None:
        if not sys.stdin.readline():
            raise SystemExit
        self._wall, self._cpu = time.perf_counter(), time.process_time()

    def on_step_end(self, *_: Any, **__: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        seconds = {"wall": time.perf_counter() - self._wall, "cpu": time.process_time() - self._cpu}
        print(json.dumps(seconds | self._rollouts), file=self._answers, flush=True)

    def _timed_rollouts(self, records: Any) -> Any:
        batch = self._write(records)
        length = batch["completion_mask"].sum(1).float().mean().item()
        self._rollouts = {"rollouts": time.perf_counter() - self._wall, "length": length}
        return batch


def serve(job: dict[str, Any]) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # The libraries print too.
    records = [json.loads(line) for line in Path(job["prompts"]).read_text().splitlines()]
    settings = GRPOConfig(
        **job["settings"],
        gradient_checkpointing=False,  # TRL's default would take a second forward pass.
        max_steps=10**6,
        lr_scheduler_type="constant",
        save_strategy="no",
        logging_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    trainer = GRPOTrainer(model, letters, settings, Dataset.from_list(records))
    trainer.add_callback(Turns(trainer, answers))
    trainer.train()


if __name__ == "__main__":
    serve(json.loads(sys.argv[1]))
