"""A lean GPT and Llama in PyTorch, for Treadle to be timed against. This imports nothing of Treadle's, so
that it can run in an environment of its own.

They are Treadle's with each choice made in PyTorch's favour: one matmul for queries, keys and values,
fused attention and AdamW, no biases, whichever GELU is quicker on the device, and batches already in memory.

    twin.py serve SHAPE     answers each line "MODE STEPS" with the seconds that they took
    twin.py nanogpt FILE    trains by nanoGPT's CPU recipe, and prints the validation loss
"""

import json
import math
import resource
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional


class TwinBlock(nn.Module):
    def __init__(self, width: int, heads: int):
        super().__init__()
        self.heads = heads
        self.attention_norm, self.mlp_norm = (nn.LayerNorm(width, bias=False) for _ in range(2))
        self.qkv, self.out = nn.Linear(width, 3 * width, bias=False), nn.Linear(width, width, bias=False)
        self.up, self.down = nn.Linear(width, 4 * width, bias=False), nn.Linear(4 * width, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        parts = self.qkv(self.attention_norm(x)).chunk(3, dim=-1)
        q, k, v = (part.unflatten(-1, (self.heads, -1)).transpose(1, 2) for part in parts)
        x = x + self.out(
            functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        )
        form = "tanh" if x.is_cuda else "none"
        return x + self.down(functional.gelu(self.up(self.mlp_norm(x)), approximate=form))


class GPT(nn.Module):
    def __init__(self, vocab_size: int, layers: int, width: int, heads: int, seq_len: int):
        super().__init__()
        self.embed, self.positions = nn.Embedding(vocab_size, width), nn.Embedding(seq_len, width)
        self.layers = nn.Sequential(*(TwinBlock(width, heads) for _ in range(layers)))
        self.norm = nn.LayerNorm(width, bias=False)
        initialize(self, layers)

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.norm(self.layers(self.embed(inputs) + self.positions.weight))
        return functional.cross_entropy(
            functional.linear(x.flatten(0, 1), self.embed.weight), targets.flatten()
        )


class LlamaBlock(nn.Module):
    def __init__(self, width: int, heads: int, kv_heads: int, mlp_width: int):
        super().__init__()
        self.heads, self.size = (heads, kv_heads, kv_heads), width // heads
        self.attention_norm, self.mlp_norm = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.qkv = nn.Linear(width, sum(self.heads) * self.size, bias=False)
        self.out = nn.Linear(width, width, bias=False)
        self.up, self.down = (
            nn.Linear(width, 2 * mlp_width, bias=False),
            nn.Linear(mlp_width, width, bias=False),
        )

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        def rotate(heads: Tensor) -> Tensor:
            a, b = heads.chunk(2, -1)
            return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).type_as(heads)

        joined = self.qkv(self.attention_norm(x)).unflatten(-1, (-1, self.size))
        q, k, v = joined.transpose(1, 2).split(self.heads, 1)
        mixed = functional.scaled_dot_product_attention(
            rotate(q), rotate(k), v, is_causal=True, enable_gqa=True
        )
        x = x + self.out(mixed.transpose(1, 2).flatten(2))
        gate, up = self.up(self.mlp_norm(x)).chunk(2, -1)
        return x + self.down(functional.silu(gate) * up)


class Llama(nn.Module):
    """With tied embeddings. Each block is compiled by itself, as torchtitan does, and so is the loss."""

    def __init__(self, vocab_size: int, layers: int, width: int, heads: int, seq_len: int, **sizes: int):
        super().__init__()
        self.embed, self.norm = nn.Embedding(vocab_size, width), nn.RMSNorm(width, 1e-5)
        self.layers = nn.ModuleList(LlamaBlock(width, heads, **sizes) for _ in range(layers))
        half = width // heads // 2
        angles = torch.arange(seq_len)[:, None] * 500_000 ** -(torch.arange(half) / half)
        self.register_buffer("turns", torch.stack([angles.cos(), angles.sin()]))
        initialize(self, layers)
        for block in self.layers:
            block.compile()

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.embed(inputs)
        for block in self.layers:
            x = block(x, *self.turns)
        return self.loss(x, targets)

    @torch.compile
    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(self.norm(x).flatten(0, 1), self.embed.weight)
        return functional.cross_entropy(logits, targets.flatten())


def initialize(model: nn.Module, layers: int) -> None:
    for name, weight in model.named_parameters():
        if weight.ndim == 2:
            output = name.endswith(("out.weight", "down.weight"))
            nn.init.normal_(weight, std=0.02 / math.sqrt(2 * layers if output else 1))


def stepper(
    model: nn.Module, beta2: float = 0.95, microbatches: int = 1
) -> Callable[[Any, Tensor, float], Tensor]:
    """step(forward, windows, lr) -> loss, with clipping and AdamW."""
    weights = list(model.parameters())
    groups = [{"params": [w for w in weights if w.ndim == n], "weight_decay": 0.1 * (n - 1)} for n in (1, 2)]
    optimizer = torch.optim.AdamW(groups, betas=(0.9, beta2), fused=True)

    def step(forward: Any, windows: Tensor, lr: float) -> Tensor:
        for group in optimizer.param_groups:
            group["lr"] = lr
        for part in windows.chunk(microbatches):
            with torch.autocast("cuda", torch.bfloat16, enabled=windows.is_cuda):
                loss = forward(part[:, :-1], part[:, 1:])
            (loss / microbatches).backward()
        nn.utils.clip_grad_norm_(weights, 1.0, foreach=True)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def serve(shape: dict[str, Any]) -> None:
    device, rows, microbatches = (shape.pop(name) for name in ("device", "batch_size", "microbatches"))
    if device == "cuda":
        shape["vocab_size"] += -shape["vocab_size"] % 64  # Tensor cores want it, and nanoGPT does it.
    with torch.device(device):
        model = (Llama if "kv_heads" in shape else GPT)(**shape)
    modes = {"compiled": model} if "kv_heads" in shape else {"eager": model, "compiled": torch.compile(model)}
    step = stepper(model, microbatches=microbatches)
    batches = torch.randint(shape["vocab_size"], (16, rows, shape["seq_len"] + 1), device=device)
    for line in sys.stdin:
        mode, steps = line.split()
        began = time.perf_counter()
        for index in range(int(steps)):
            loss = step(modes[mode], batches[index % len(batches)], 1e-3)
        loss.item()
        seconds = time.perf_counter() - began
        resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
            1 if sys.platform == "darwin" else 1024
        )
        peak = torch.cuda.max_memory_allocated() if device == "cuda" else resident
        print(json.dumps({"seconds": seconds, "peak_bytes": peak}), flush=True)


def nanogpt(file: str, steps: int) -> None:
    """12 × 64 characters a step, with a warm-up of 5% and a cosine from 1e-3 to 1e-4."""
    symbols, text = torch.frombuffer(bytearray(Path(file).read_bytes()), dtype=torch.uint8).unique(
        return_inverse=True
    )
    split, warmup = int(0.9 * len(text)), max(steps // 20, 1)
    train, validation = text[:split].unfold(0, 65, 1), text[split:].unfold(0, 65, 64)
    torch.manual_seed(0)
    model = GPT(len(symbols), layers=4, width=128, heads=4, seq_len=64)
    step = stepper(model, beta2=0.99)
    for done in range(steps):
        cosine = (1 + math.cos(math.pi * (done - warmup) / (steps - warmup))) / 2
        lr = 1e-3 * (done + 1) / (warmup + 1) if done < warmup else 1e-4 + 9e-4 * cosine
        step(model, train[torch.randint(len(train), (12,))], lr)
    with torch.no_grad():
        total = sum(model(rows[:, :-1], rows[:, 1:]).item() * len(rows) for rows in validation.split(32))
    print(json.dumps({"loss": total / len(validation)}))


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(json.loads(sys.argv[2]))
    else:
        nanogpt(sys.argv[2], int(sys.argv[3]))
