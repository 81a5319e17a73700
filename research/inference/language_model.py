"""A trained model on the devices at hand."""

import math
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any, Literal, overload

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec

from treadle.data.chat.options import configure
from treadle.data.corpus import open_evaluation
from treadle.data.sampling.batches import Evaluation
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.parallel.cluster.start import gather, start
from treadle.research.config import Config
from treadle.research.huggingface.export import write
from treadle.research.huggingface.families import to_settings
from treadle.research.huggingface.tensors import tensors_of
from treadle.research.huggingface.transfer import take
from treadle.research.inference.generation import Generator, Sampling, bucket, round_up
from treadle.research.inference.prompts import Prompt, encode_prompt, is_one_prompt, text_after
from treadle.research.model.context import context_for
from treadle.research.model.weights import ROUNDED, Weights
from treadle.research.objectives.next_token import next_token
from treadle.research.objectives.objective import Objective
from treadle.research.source import Source
from treadle.research.training.evaluation import score
from treadle.research.training.placement import DTYPES, Placement
from treadle.terminal import count, say, warn

EVALUATION_TOKENS = 8192  # On a device at once, unless `batch_size` is given.
GENERATION_ROWS = 32  # Prompts continued at once, unless `batch_size` is given.


class LanguageModel:
    """Get one from `treadle.load`. In a job of several processes, each must make the same calls."""

    config: Config
    weights: Weights
    """fp32 arrays by name. Those of the blocks have a leading layer axis."""
    context: int
    """The most tokens that `generate` shows the model: its trained length, unless `seq_len` was given."""

    def __init__(self, source: Source, config: Config, given: Mapping[str, Any]):
        """`config` is the source's, with the overrides `given`."""
        self._source, self._batch_size = source, config.batch_size if "batch_size" in given else None
        self._tokenizer = source.choose_tokenizer(
            config.data.tokenizer if "data.tokenizer" in given else None
        )
        if self._tokenizer:
            self._tokenizer = configure(self._tokenizer, config.data.chat, config.data.special_tokens)
        self.context = config.seq_len if "seq_len" in given else source.context
        start(config.cluster, deterministic=config.deterministic)
        self._hosts = gather(socket.gethostname())
        mesh = config.mesh.fit(jax.device_count())
        self._shards = math.prod(mesh.sizes()[axis] for axis in ("data", "fsdp", "expert"))
        placement = self._place(replace(config, batch_size=self._batch_size or self._shards))
        self.config, self._network = replace(placement.config, seq_len=config.seq_len), placement.network
        self.weights = source.read(self._network)
        self._logits = jax.jit(self._forward, out_shardings=NamedSharding(placement.mesh, PartitionSpec()))

    def __repr__(self) -> str:
        return f"LanguageModel({self._source.name!r}, {count(self._network.parameters)} parameters)"

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            raise self._source.no_tokenizer()
        return self._tokenizer

    def logits(self, ids: Sequence[Sequence[int]] | np.ndarray | jax.Array) -> np.ndarray:
        """float32 [batch, position, vocabulary], for rows of token ids that have one length."""
        tokens = _checked_ids(ids, self.config.model.vocab_size or 0)
        length = tokens.shape[1]
        self._check_length(length)
        padded = max(length, min(bucket(length), round_up(length, 256), self._source.context))
        with self._network.tracing():
            logits = self._logits(self.weights, np.pad(tokens, ((0, 0), (0, padded - length))))
        return np.asarray(logits)[:, :length].copy()

    @overload
    def generate(self, prompts: Prompt, **options: Any) -> str: ...
    @overload
    def generate(self, prompts: Sequence[Prompt], **options: Any) -> list[str]: ...
    def generate(  # type: ignore[misc]
        self,
        prompts: Any,
        *,
        max_tokens: int = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
    ) -> str | list[str]:
        """The text that follows a prompt, up to the end-of-text token. A list of prompts gives a list.

        A prompt is text, or a chat's messages: `[{"role": "user", "content": "Hello"}]`. Temperature 0 is
        greedy. A sample depends on the seed and on its prompt's place in the list, not on the other prompts.
        """
        sampling = Sampling(temperature, top_k, top_p)
        if max_tokens < 1 or not 0 <= seed < 2**32:
            raise InputError(f"max_tokens={max_tokens} must be 1 or more, and seed={seed} from 0 to 2³² - 1.")
        one, size = is_one_prompt(prompts), self._batch_size or GENERATION_ROWS
        encoded = [encode_prompt(prompt, self.tokenizer) for prompt in ([prompts] if one else prompts)]
        rows, stops = [ids for ids, _ in encoded], {stop for _, own in encoded for stop in own}
        written: list[list[int]] = []
        for first in range(0, len(rows), size):
            written += self._generator(
                self._compute_weights,
                rows[first : first + size],
                max_tokens=max_tokens,
                sampling=sampling,
                stops=stops,
                seed=seed,
                first_row=first,
            )
        self._tell_of_overflow(rows, written)
        texts = [text_after(row, new, self.tokenizer) for row, new in zip(rows, written, strict=True)]
        return texts[0] if one else texts

    def evaluate(
        self,
        data: str | os.PathLike[str],
        *,
        seq_len: int | None = None,
        stride: int | None = None,
        on_batch: Callable[[int], None] = lambda batches: None,
    ) -> dict[str, float]:
        """`loss` (nats a token), `perplexity`, `bits_per_byte`, `tokens` and `bytes` over all of `data`.

        Windows of `seq_len` start `stride` tokens apart (by default they do not overlap), and each token
        counts once. `on_batch` is called after each batch, with how many there are in all.
        """
        config = self.config.override({"seq_len": self.config.seq_len if seq_len is None else seq_len})
        self._check_length(config.seq_len)
        whole = open_evaluation(
            os.fspath(data),
            self.tokenizer,
            seq_len=config.seq_len,
            batch_size=1,
            stride=stride,
            text_field=config.data.text_field,
            skip_bad=config.data.skip_bad,
        )
        assert isinstance(whole, Evaluation)
        most = self._shards * max(1, EVALUATION_TOKENS // config.seq_len)
        even = math.ceil(whole.rows.count / math.ceil(whole.rows.count / most))  # So that little is padding.
        size = self._batch_size or round_up(even, self._shards)
        batches = Evaluation(whole.rows, self.tokenizer, seq_len=config.seq_len, batch_size=size, mixed=False)
        placement = self._place(replace(config, batch_size=size))
        objective = Objective(next_token(), placement.network, config.data.pack)
        found = score(
            placement, objective, self.weights, batches, on_batch=lambda: on_batch(batches.count or 0)
        )
        loss = found.metrics["loss"]
        return {
            "loss": loss,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
            "bits_per_byte": found.bits_per_byte,
            "tokens": found.tokens,
            "bytes": found.bytes,
            "seq_len": config.seq_len,
            "stride": stride or config.seq_len,
        }

    def export(self, out: str | os.PathLike[str], *, dtype: Literal["fp32", "bf16"] = "fp32") -> str:
        """Writes a new folder that transformers loads, and returns the name of its architecture there."""
        if dtype not in DTYPES:
            raise InputError(f"dtype cannot be {dtype!r}. Use fp32 or bf16.")
        settings = to_settings(self.config.model, self.context)
        shapes = {name: each.shape for name, each in self._network.weights.items() if each.parameter}
        tensors, stored = list(tensors_of(shapes)), np.dtype(DTYPES[dtype])
        write(
            Path(out), settings, self._tokenizer, tensors, partial(take, self.weights, dtype=stored), stored
        )
        if self._tokenizer is None:
            warn(f"{self._source.name} has no tokenizer, so {out} has none.")
        return settings["architectures"][0]

    @cached_property
    def _generator(self) -> Generator:
        return Generator(self._network, context=self.context, vocab_size=self.tokenizer.vocab_size)

    @property
    def _compute_weights(self) -> Weights:
        """The matrices, rounded once instead of at every token."""
        described, dtype = self._network.weights, self._network.compute.dtype
        return {
            name: x.astype(dtype) if described[name].role in ROUNDED and described[name].parameter else x
            for name, x in self.weights.items()
        }

    def _place(self, config: Config) -> Placement:
        separator = self._tokenizer.eos_id if self._tokenizer else 0
        # Training refuses a length that the mesh cannot split evenly. Here it is just split fewer ways.
        config = replace(
            config, seq_len=round_up(config.seq_len, 2 * config.mesh.context * config.mesh.tensor)
        )
        return Placement(config, jax.devices(), hosts=self._hosts, separator=separator)

    def _forward(self, weights: Weights, tokens_BxT: jax.Array) -> jax.Array:
        return self._network(weights, tokens_BxT, context_for(tokens_BxT, self._network.compute)).logits

    def _check_length(self, length: int) -> None:
        name, trained = self._source.name, self._source.context
        if length > (rows := getattr(self.config.model, "learned_positions", None) or length):
            raise InputError(
                f"{name} has {rows:,} learned positions, too few for {length:,} tokens. Use fewer."
            )
        if length > trained:
            warn(f"{name} was trained on {trained:,} tokens at a time, and may do badly on {length:,}.")

    def _tell_of_overflow(self, prompts: list[list[int]], written: list[list[int]]) -> None:
        longest = max((len(row) + len(new) - 1 for row, new in zip(prompts, written, strict=True)), default=0)
        self._check_length(min(longest, self.context))
        if longest > self.context:
            kept = f"the last {self.context - self.context // 2 + 1:,} to {self.context:,}"
            if (prompt := max(map(len, prompts))) > self.context:
                warn(f"A prompt has {prompt:,} tokens, more than the model's context. It saw only {kept}.")
            else:
                say(f"The text outgrew the model's context, so it went on from {kept} tokens.")


def _checked_ids(ids: Any, vocab_size: int) -> np.ndarray:
    try:
        tokens = np.asarray(ids)
    except ValueError:
        raise InputError("The rows of ids differ in length. Pad the shorter ones at the end.") from None
    if tokens.ndim != 2 or tokens.dtype.kind not in "iu" or not tokens.size:
        raise InputError("logits takes rows of token ids, such as [lm.tokenizer.encode(text)].")
    if len(wrong := tokens[(tokens < 0) | (tokens >= vocab_size)]):
        raise InputError(f"The id {wrong[0]} is outside the vocabulary. Use ids from 0 to {vocab_size - 1}.")
    return tokens.astype(np.int32)
