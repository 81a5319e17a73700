"""Sparse upcycling (Komatsuzaki and others, 2022): each trained MLP becomes a mixture of its copies.

The branch begins with the dense model's function and its optimizer's state. A dense branch is the control.
"""

import sys

import treadle

EXPERTS = {"model.experts": 4, "model.top_k": 2}


def recipe() -> treadle.Config:
    """The upcycled run as one config: dense for 100 steps, and then a mixture."""
    history = {100: {"model.experts": 0}}
    return treadle.recipe("tiny").override(EXPERTS | {"steps": 200, "history": history})


def main(changes: dict[str, str]) -> None:
    dense = recipe().override({"history": None, "model.experts": 0}).override(changes)
    with treadle.Trainer(dense, "runs/upcycling/trunk") as trunk:
        trunk.train(dense.steps // 2 - trunk.step)
    for name, growth in {"dense": {}, "experts": EXPERTS}.items():
        with treadle.branch("runs/upcycling/trunk", growth, out=f"runs/upcycling/{name}") as trainer:
            first = trainer.evaluate()["eval_loss"]
            last = trainer.train()["eval_loss"][dense.steps]
        print(f"{name}: the validation loss goes from {first:.4f} to {last:.4f}")
    seen = trainer.look("import os", "layers.*.mlp.choices")
    for name, choices in seen.items():
        print(name, *zip(seen.tokens, choices[0, :, 0].tolist(), strict=True))


if __name__ == "__main__":
    main(dict(argument.split("=", 1) for argument in sys.argv[1:]))
