"""A vision transformer (Dosovitskiy and others, 2020) on handwritten digits, which DALI decodes and turns."""

from dataclasses import dataclass
from typing import Any

from flax import nnx
from nvidia.dali import fn
from simplejpeg import encode_jpeg
from sklearn.datasets import load_digits  # E. Alpaydin and C. Kaynak's, from the UCI repository.

import treadle


@dataclass(frozen=True)
class Digits:
    def build(self) -> list[dict[str, Any]]:
        pixels, labels = load_digits(return_X_y=True)
        files = [encode_jpeg(x, 95, "GRAY") for x in (15 * pixels).astype("uint8").reshape(-1, 8, 8, 1)]
        return [{"jpeg": file, "label": label} for file, label in zip(files, labels, strict=True)]

    def graph(self, row: dict[str, Any], context: Any) -> dict[str, Any]:
        image: Any = fn.resize(fn.decoders.image(row["jpeg"], device=context.decoder), size=[16, 16])
        return {"x": fn.rotate(image, angle=context.uniform(-12, 12), keep_size=True), "label": row["label"]}


@dataclass(frozen=True)
class ViT(treadle.StackConfig):
    def build(self, rngs: nnx.Rngs) -> nnx.Module:
        patches, head = nnx.Conv(3, self.width, (4, 4), 4, rngs=rngs), nnx.Linear(self.width, 10, rngs=rngs)
        return nnx.Dict(patches=patches, stack=treadle.Stack(self, rngs), head=head)


@dataclass(frozen=True)
class Classify:
    def build(self) -> Any:
        def objective(model: Any, batch: dict[str, Any]) -> Any:
            vit, labels = model.module, batch["label"]
            patches = vit.patches(batch["x"] / 255).reshape(len(labels), 16, -1)  # RoPE gives their places.
            logits = vit.head(vit.stack(patches, model.context).mean(1))
            loss = -(nnx.log_softmax(logits) * nnx.one_hot(labels, 10)).sum(-1)
            return treadle.mean(loss), {"accuracy": treadle.mean(logits.argmax(-1) == labels)}

        return objective


def recipe() -> treadle.Config:
    parts = {"model": ViT(layers=2, width=64, mask="full"), "objective": Classify(), "data.train": Digits()}
    return treadle.recipe("tiny").override(parts | {"steps": 600, "batch_size": 64, "seq_len": 16})
