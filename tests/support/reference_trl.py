"""What TRL makes of some pairs and models. It runs where PyTorch is: `python reference_trl.py JOB.json`."""

import json
import sys
import tempfile
from pathlib import Path

import torch
from datasets import Dataset
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import DPOConfig, DPOTrainer
from trl.experimental.cpo import CPOTrainer
from trl.experimental.gkd import GKDTrainer

job = json.loads(Path(sys.argv[1]).read_text())
tokenizer = AutoTokenizer.from_pretrained(job["tokenizer"])
tokenizer.pad_token = tokenizer.eos_token


def load(name):
    return AutoModelForCausalLM.from_pretrained(job[name], dtype=torch.float32)


def trainer_for(records, **options):
    arguments = DPOConfig(
        tempfile.mkdtemp(dir=job["out"]),
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        **options,
    )
    data = Dataset.from_list(records)
    return DPOTrainer(load("model"), load("other"), arguments, train_dataset=data, processing_class=tokenizer)


def finish(name, model, loss, **metrics):
    loss.backward()
    save_file({key: each.grad for key, each in model.named_parameters()}, f"{job['out']}/{name}.safetensors")
    found[name] = {"loss": loss.item(), **metrics}


found = {"ids": []}
for records in job["forms"]:
    rows = trainer_for(records).train_dataset
    found["ids"].append([[row[f"{key}_ids"] for key in ("prompt", "chosen", "rejected")] for row in rows])

for kind in ("sigmoid", "ipo"):
    trainer = trainer_for(job["pairs"], loss_type=[kind], beta=job["beta"], max_length=job["length"])
    batch = trainer.data_collator(list(trainer.train_dataset))
    loss = trainer.compute_loss(trainer.model.train(), batch)
    logged = {key: values[-1] for key, values in trainer._metrics["train"].items()}
    finish(kind, trainer.model, loss, **logged)

ids, labels = batch["input_ids"], batch["input_ids"].masked_fill(batch["completion_mask"] == 0, -100)
model = load("model")
sides = CPOTrainer.get_batch_logps(model(ids).logits, labels, average_log_prob=True).chunk(2)
options = {"loss_type": "simpo", "simpo_gamma": job["gamma"], "alpha": 0.0, "label_smoothing": 0.0}
stand_in = type("Options", (), options | {"beta": job["beta"], "accelerator": trainer.accelerator})
finish("simpo", model, CPOTrainer.cpo_loss(stand_in, *sides)[0].mean())

ids, labels = ids.chunk(2)[0], labels.chunk(2)[0][:, 1:]
for kind, beta in (("forward", 0), ("reverse", 1)):
    model, temperature, share = load("model"), job["temperature"], job["cross_entropy"]
    ours, theirs = model(ids).logits[:, :-1], load("other")(ids).logits[:, :-1].detach()
    kl = GKDTrainer.generalized_jsd_loss(ours, theirs, labels, beta, temperature)
    nats = torch.nn.functional.cross_entropy(ours.flatten(0, 1), labels.flatten())
    finish(kind, model, (1 - share) * temperature**2 * kl + share * nats, kl=kl.item())
Path(job["out"], "found.json").write_text(json.dumps(found))
