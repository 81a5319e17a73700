from types import SimpleNamespace

import models
import pytest
import runs

import treadle

# Its projections are fused, and the same model could be exported as a Llama, whose are not.
PHI3 = models.LLAMA | {"model_type": "phi3", "num_hidden_layers": 1, "pad_token_id": None}
PHI3 |= {"original_max_position_embeddings": 32}


@pytest.fixture(scope="session")
def lora_run(tmp_path_factory):
    """A finished run, whose source has since moved to `base`."""
    folder = tmp_path_factory.mktemp("lora")
    source = models.write_model(folder / "source", PHI3)
    changes = {"init_from": str(source), "lora.rank": 2, "steps": 12, "batch_size": 4, "seq_len": 16}
    changes |= {
        "optim.lr": 1e-2,
        "optim.ema": 0.5,
        "checkpoint.every": 4,
        "checkpoint.keep": 3,
        "log_every": 1,
    }
    changes |= {"data": {"train": str(runs.write_text(folder / "text.txt")), "feed": "numpy", "holdout": 0}}
    config = treadle.recipe("lora").override(changes)
    with models.devices(1):
        trainer = treadle.Trainer(config, folder / "run")
        state = runs.trained(trainer)
    base = source.rename(folder / "moved")
    return SimpleNamespace(path=trainer.path, config=config, trainer=trainer, state=state, base=base)
