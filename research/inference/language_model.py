"""A trained model on the devices at hand."""

import math
import os
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from numbers import Integral
from typing import TYPE_CHECKING, Any, Literal, Self

import jax
import jax.numpy as jnp
import numpy as np

from treadle.data.chat.options import configure
from treadle.data.corpus import open_evaluation
from treadle.data.sampling.batches import Evaluation
from treadle.data.tokenizer import Tokenizer
from treadle.errors import InputError
from treadle.parallel.cluster.group import gather
from treadle.parallel.cluster.start import start
from treadle.research.config.declared import DeclaredModel
from treadle.research.config.run import Config
from treadle.research.huggingface.export import write
from treadle.research.inference.generation import STRETCH, Generator
from treadle.research.inference.looking import Activations, Names, look
from treadle.research.inference.passes import Passes, bucket, round_up
from treadle.research.inference.prompts import (
    Ids,
    Prompt,
    checked_rows,
    encode_prompt,
    encode_requests,
    is_one_prompt,
)
from treadle.research.inference.samples import Encoded, TextContinuation, limits_for, stops_for
from treadle.research.inference.sampling import Sampling, keys_for
from treadle.research.inference.scoring import Scorer
from treadle.research.model.config import image_layout, vision_of
from treadle.research.model.context import ARRAYS, STEP, context_for
from treadle.research.model.options import masks_of, rope_reach, stretched_context
from treadle.research.model.tokenless import RowContext
from treadle.research.model.weights import Weights
from treadle.research.objectives.next_token import next_token
from treadle.research.objectives.objective import Objective
from treadle.research.source import ModelSource
from treadle.research.training.evaluation import score
from treadle.research.training.placement import DTYPES, Placement
from treadle.storage import locate
from treadle.terminal import count, say, warn

if TYPE_CHECKING:
    from treadle.research.inference.sight import Sight

EVALUATION_TOKENS = 8192  # On a device at once, unless `batch_size` is given.
STOP_STRETCH = 8  # Tokens written between two looks for stop strings.


class LanguageModel:
    """From `treadle.load` or `trainer.lm`. In a job of several processes, each must make the same calls."""

    config: Config
    context: int
    """The most tokens that the model is shown at once: its trained length or YaRN's, or a given `seq_len`."""

    def __init__(
        self,
        name: str,
        placement: Placement,
        tokenizer: Tokenizer | None,
        weights: Weights | Callable[[], Weights],
        source: Callable[[], ModelSource],
        *,
        hosts: list[str] | None = None,
        busy: Callable[[], AbstractContextManager[Any]] = nullcontext,
        step: Callable[[], int] = lambda: 0,
    ):
        """`weights` may be a function that gives those of the moment, of which no copy is then kept.

        `source` gives the stored model that they belong to. `busy()` is entered to score or generate.
        `step()` gives the updates behind them.
        """
        self._name, self._tokenizer, self._weights, self._source = name, tokenizer, weights, source
        self._hosts, self._busy, self._placement, self._step = hosts, busy, placement, step
        self.config, self._network = placement.config, placement.network
        self.context = self._trained = placement.config.seq_len
        self._batch_size: int | None = None
        self._chosen_context: int | None = None
        self._prepared: tuple[Weights, dict[str, Any]] | None = None

    @classmethod
    def of(cls, source: ModelSource, config: Config, given: Mapping[str, Any]) -> Self:
        """Reads a stored model. `config` is the source's, with the overrides `given`."""
        tokenizer = source.choose_tokenizer(config.data.tokenizer if "data.tokenizer" in given else None)
        if tokenizer:
            tokenizer = configure(tokenizer, config.data.chat, config.data.special_tokens)
        start(config.cluster, deterministic=config.deterministic)
        hosts, mesh = gather(socket.gethostname()), config.mesh.fit(jax.device_count())
        shards = math.prod(mesh.sizes()[axis] for axis in ("data", "fsdp", "expert"))
        batch_size = config.largest_batch if "batch_size" in given else None
        placement = _place(replace(config, batch_size=batch_size or shards), tokenizer, hosts)
        lm = cls(
            source.name,
            placement,
            tokenizer,
            source.read(placement.network),
            lambda: source,
            hosts=hosts,
            step=lambda: source.step or 0,
        )
        lm.config, lm._batch_size = replace(placement.config, seq_len=config.seq_len), batch_size
        lm._trained = stretched_context(config.model, source.context)
        lm.context = lm._chosen_context = config.seq_len if "seq_len" in given else lm._trained
        return lm

    @property
    def weights(self) -> Weights:
        """fp32 arrays by name. Those of the blocks have a leading layer axis.

        In a trainer, the next step reuses their memory.
        """
        return self._weights() if callable(self._weights) else self._weights

    @weights.setter
    def weights(self, weights: Weights) -> None:
        if callable(self._weights):
            raise AttributeError("These are a trainer's weights. Change them in its `state`.")
        self._weights = weights

    @property
    def module(self) -> Any:
        """The NNX module around `weights`."""
        return self._network.module(self.weights)

    def context_for(self, rows: int) -> RowContext:
        """For a `module` that takes no tokens: a context as in evaluation, for so many rows."""
        return RowContext(
            jnp.zeros((rows, 1), int), compute=self._network.compute, step=jnp.int32(self._step())
        )

    def take_weights(self, source: ModelSource) -> bool:
        """Reads a checkpoint, unless it has another model, length or tokenizer. Returns whether it did."""
        mine = self._source()
        words = [tokenizer and tokenizer.identity for tokenizer in (mine.tokenizer, source.tokenizer)]
        if source._changes(mine.config.model) or source.context != mine.context or words[0] != words[1]:
            return False
        self.weights, self._step = source.read(self._network), lambda: source.step or 0
        return True

    def __repr__(self) -> str:
        return f"LanguageModel({self._name!r}, {count(self._network.parameters)} parameters)"

    @property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer is None:
            _ = self._ids  # No tokenizer would serve a model that takes no tokens.
            raise self._source().no_tokenizer()
        return self._tokenizer

    def logits(
        self, ids: Sequence[Sequence[int]] | np.ndarray | jax.Array, *, images: Any = None
    ) -> np.ndarray:
        """float32 [batch, position, vocabulary], for rows of token ids that have one length.

        `images` are normalized pixels, [batch, image, height, width, 3], in the order of the placeholders.
        """
        tokens = checked_rows(ids, self._ids + (images is not None))
        arrays = {} if images is None else self._sight.arrays(tokens, images)
        length = tokens.shape[1]
        self._check_length(length)
        most = min(self._trained, rope_reach(self.config.model, length))
        padded = max(length, min(bucket(length), round_up(length, 256), most))
        logits = self._logits(
            self._at_step(self.weights), np.pad(tokens, ((0, 0), (0, padded - length))), arrays
        )
        return np.asarray(logits)[:, :length].copy()

    def look(self, prompt: Prompt | Ids, names: Names = "*", *, images: Any = None) -> Activations:
        """The activations and attention maps for one prompt, read as `generate` reads it, or for token ids.

        `names` are patterns, such as `"layers.0.mlp"` or `"layers.*.attention.map"`.
        """
        if isinstance(prompt, str) or (len(prompt) and isinstance(prompt[0], Mapping)) or images is not None:
            (encoded,), arrays = self._encode([prompt], None if images is None else [images])
            ids = encoded.read
        else:
            ids, arrays = checked_rows([prompt], self.config.model.vocab_size or 0)[0].tolist(), {}
        self._check_length(len(ids))

        def forward(network: Any, weights: Weights, tokens_BxT: jax.Array, arrays: Any) -> None:
            context = replace(context_for(tokens_BxT, network.compute), arrays=arrays)
            if "prefix" in masks_of(network.model):  # As in generation, all of a prompt is its prefix.
                context.prefix = jnp.full_like(tokens_BxT, len(ids) - 1)
            network.predict(network.bind(weights), tokens_BxT, context)

        with self._working():
            seen = look(
                self._placement,
                forward,
                (self._at_step(self.weights), np.array([ids], np.int32), arrays),
                names,
            )
        if words := self._tokenizer:
            seen.tokens = [words.decode([at]) if at < words.vocab_size else "" for at in ids]
        return seen

    def score(
        self,
        requests: Iterable[tuple[str | Ids, str | Ids]],
        *,
        truncate: bool = False,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> list[tuple[float, bool]]:
        """For each (context, continuation): its log-probability in nats, and whether it is the greedy one.

        Each side is text or token ids. Text is split as lm-evaluation-harness splits it. A context that is
        too long is refused, or with `truncate` loses its start. `on_progress` is told the tokens scored and
        their total.
        """
        self._refuse_masks("score a continuation", "full", "prefix")
        pairs = encode_requests(requests, lambda: self.tokenizer, self._ids, self.context, truncate)
        self._check_length(max((len(before) + len(after) - 1 for before, after in pairs), default=0))
        with self._working():
            return self._scorer(self._at_step(self.weights), pairs, self._generator.check, on_progress)

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt | Ids],
        *,
        max_tokens: int | Sequence[int] = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
        reasoning_end: str | None = None,
        samples: int | None = None,
        images: Any = None,
        truncate: bool = False,
        on_text: Callable[[int, str], None] | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Any:
        """The text that follows a prompt, or a list for a list. It is `sample`, giving only each `text`."""
        written = self.sample(
            prompts,
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
            reasoning_end=reasoning_end,
            samples=samples,
            images=images,
            truncate=truncate,
            on_text=on_text,
            on_progress=on_progress,
        )
        return jax.tree.map(lambda sample: sample.text, written)

    def sample(
        self,
        prompts: Prompt | Sequence[Prompt | Ids],
        *,
        max_tokens: int | Sequence[int] = 200,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int = 0,
        stop: str | Sequence[str] | Sequence[Sequence[str]] | None = None,
        reasoning_end: str | None = None,
        samples: int | None = None,
        images: Any = None,
        truncate: bool = False,
        on_text: Callable[[int, str], None] | None = None,
        on_progress: Callable[[int, int], None] = lambda done, total: None,
    ) -> Any:
        """A `Sample` that follows a prompt, or a list for a list. With `samples`, each prompt gets a list.

        A prompt is text, a chat's messages or, in a list of prompts, token ids. Temperature 0 is greedy. A
        sample depends on the seed and its prompt, and a prompt that is repeated gets another each time.
        `max_tokens` may be a list, and `stop` a list of lists, with an entry for each prompt.
        With `reasoning_end`, such as `</think>`, stop strings count only in what follows that.
        A prompt that is longer than the context is refused, or with `truncate` loses its start.

        `images` is an image or a list of them, or for a list of prompts, has such an entry for each. An image
        is a path, a file's bytes, a PIL image or a uint8 array. It goes first, or where `<image>` stands.

        `on_text` gets a sample's number and each new piece of its text. `on_progress` is told how many
        samples are finished, of how many.
        """
        sampling, one = Sampling(temperature, top_k, top_p), is_one_prompt(prompts)
        if samples is not None and not (isinstance(samples, Integral) and samples >= 1):
            raise InputError(f"samples={samples!r} must be a whole number, 1 or more.")
        listed: Any = [prompts] if one else prompts
        encoded, arrays = self._encode(listed, [images] if one and images is not None else images)
        if (
            not truncate
            and (longest := max((len(prompt.read) for prompt in encoded), default=0)) > self.context
        ):
            raise InputError(
                f"A prompt has {longest:,} tokens, and the model's context is {self.context:,}. Shorten it, "
                f"or set seq_len={longest}. In Python, truncate=True leaves its start out."
            )
        asked = zip(encoded, limits_for(max_tokens, len(encoded)), stops_for(stop, len(encoded)), strict=True)
        rows = [row for row in asked for _ in range(samples or 1)]
        keys = keys_for((prompt.identity for prompt, *_ in rows), seed)
        drafts = [
            TextContinuation(
                prompt.read,
                keys[at],
                limit,
                prompt.ends,
                ids=prompt.ids,
                tokenizer=self.tokenizer,
                stops=stops,
                reasoning_end=reasoning_end,
                on_text=on_text and partial(on_text, at),
            )
            for at, (prompt, limit, stops) in enumerate(rows)
        ]
        with self._working():
            self._generator.write(
                self._generation_weights() | {ARRAYS: arrays},
                drafts,
                sampling,
                batch_size=self._batch_size,
                stretch=1 if on_text else STOP_STRETCH if stop else STRETCH,
                on_stretch=lambda: on_progress(sum(bool(draft.finish) for draft in drafts), len(drafts)),
            )
        self._tell_of_overflow([draft.prompt for draft in drafts], [draft.written for draft in drafts])
        written: list[Any] = [draft.sample() for draft in drafts]
        if samples:
            written = [written[at : at + samples] for at in range(0, len(written), samples)]
        return written[0] if one else written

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
        config = replace(self.config, history=None)  # A run's past has its own lengths and batch sizes.
        config = config.override({"seq_len": config.seq_len if seq_len is None else seq_len})
        asked = config.seq_len
        self._refuse_masks("predict the next token", "full")
        self._check_length(asked)
        open_rows = partial(
            open_evaluation,
            os.fspath(data),
            self.tokenizer,
            batch_size=1,
            text_field=config.data.text_field,
            skip_bad=config.data.skip_bad,
            rules=config.data.rules,
            max_lost=config.data.max_lost,
            images=image_layout(config.model, self.tokenizer),
            image_field=config.data.images.field if config.data.images else None,
        )
        whole = open_rows(seq_len=asked, stride=stride)
        if shorter := _shorter_window(whole):
            config, whole = config.override({"seq_len": shorter}), open_rows(seq_len=shorter)
        most = self._passes.shards * max(1, EVALUATION_TOKENS // config.seq_len)
        even = math.ceil(
            whole.source.count / math.ceil(whole.source.count / most)
        )  # So that little is padding.
        size = self._batch_size or round_up(even, self._passes.shards)
        batches = Evaluation(whole.source, batch_size=size, mixed=False)
        if callable(self._weights):  # A run's microbatches go with its own batch sizes.
            config = replace(config, microbatches=None)
        placement = _place(replace(config, batch_size=size), self._tokenizer, self._hosts)
        objective = Objective(next_token(), placement.network, config.data.pack)
        scored = score(
            placement,
            objective,
            self.weights,
            batches,
            self.tokenizer,
            done=self._step(),
            on_batch=lambda: on_batch(batches.count or 0),
        )
        loss = scored.metrics["loss"]
        return {
            "loss": loss,
            "perplexity": math.inf if loss > 700 else math.exp(loss),
            "bits_per_byte": scored.bits_per_byte,
            "tokens": scored.tokens,
            "bytes": scored.bytes,
            "seq_len": asked,
            "stride": stride or asked,
        }

    def export(
        self, out: str | os.PathLike[str], *, dtype: Literal["fp32", "bf16"] = "fp32", adapter: bool = False
    ) -> str:
        """Writes a new folder that transformers loads, and returns the name of its architecture there.

        LoRA's adapters are merged in. With `adapter`, they are written alone, for peft.
        """
        if dtype not in DTYPES:
            raise InputError(f"dtype cannot be {dtype!r}. Use fp32 or bf16.")
        source = self._source()
        context = self._chosen_context or stretched_context(source.config.model, source.context)
        if adapter:
            from treadle.research.inference.adapters import export_adapter

            live = self.weights if self._network.fixed else None
            return export_adapter(source, locate(out), dtype, live)
        architecture = write(
            locate(out),
            self._network.base,
            self._network.merged(self.weights),
            np.dtype(DTYPES[dtype]),
            source=source,
            tokenizer=self._tokenizer,
            context=context,
        )
        if self._tokenizer is None:
            warn(f"{self._name} has no tokenizer, so {out} has none.")
        if DeclaredModel(self.config.model).multi_token:
            say(f"The blocks of model.multi_token only serve training, so {out} leaves them out.")
        return architecture

    def _encode(self, prompts: Sequence[Any], images: Any) -> tuple[list[Encoded], dict[str, jax.Array]]:
        if images is None and not vision_of(self.config.model):
            return [Encoded.of(*encode_prompt(prompt, self.tokenizer)) for prompt in prompts], {}
        with self._working():
            return self._sight.encode(self.weights, list(prompts), images, self.tokenizer)

    @cached_property
    def _sight(self) -> "Sight":
        if not vision_of(self.config.model):
            raise InputError(f"{self._name} has no model.vision, so it reads no images. Leave them out.")
        from treadle.research.inference.sight import Sight

        return Sight(self._passes)

    @contextmanager
    def _working(self) -> Iterator[None]:
        try:
            with self._busy():
                yield
        finally:
            if callable(self._weights):
                self._prepared = None

    @cached_property
    def _passes(self) -> Passes:
        return Passes(self._network, self.context, self._placement.options)

    @cached_property
    def _logits(self) -> Callable[..., jax.Array]:
        return self._passes.compile(self._forward, out_shardings=self._placement.replicated)

    @cached_property
    def _scorer(self) -> Scorer:
        return Scorer(self._passes, self._written_ids, self._batch_size)

    @cached_property
    def _generator(self) -> Generator:
        return Generator(
            self._network, context=self.context, vocab_size=self._written_ids, options=self._passes.options
        )

    @property
    def _written_ids(self) -> int:
        """A padded vocabulary has more, which are never drawn."""
        return self._tokenizer.vocab_size if self._tokenizer else self._ids

    @property
    def _ids(self) -> int:
        if not DeclaredModel(self.config.model).takes_tokens:
            raise InputError(f"{self._name} takes no tokens. Call its `module`, as its objective does.")
        return self.config.model.vocab_size or 0

    def _generation_weights(self) -> dict[str, Any]:
        """They are kept for the next call, unless the user replaces a weight."""
        self._refuse_masks("write from left to right", "full")
        weights = dict(self.weights)
        if not self._prepared or any(x is not self._prepared[0].get(name) for name, x in weights.items()):
            self._prepared = None  # Frees the devices' memory first.
            self._prepared = weights, self._generator.prepare(weights)
        return self._at_step(self._prepared[1])

    def _at_step(self, weights: dict[str, Any]) -> dict[str, Any]:
        return weights | {STEP: np.int32(self._step())}

    def _refuse_masks(self, task: str, *masks: str) -> None:
        for mask in masks_of(self.config.model) & {*masks}:
            raise InputError(
                f"{self._name} has model.mask={mask}, so it cannot {task}. Call lm.logits yourself."
            )

    def _forward(self, weights: Weights, tokens_BxT: jax.Array, arrays: dict[str, jax.Array]) -> jax.Array:
        context = replace(context_for(tokens_BxT, self._network.compute), arrays=arrays)
        return self._network(weights, tokens_BxT, context).logits

    def _check_length(self, length: int) -> None:
        name, trained = self._name, self._trained
        if length > (rows := DeclaredModel(self.config.model).learned_positions or length):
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
            say(f"The text outgrew the model's context, so it went on from {kept} tokens.")


def _place(config: Config, tokenizer: Tokenizer | None, hosts: list[str] | None) -> Placement:
    # Training refuses a length that the mesh cannot split evenly. Here it is just split fewer ways.
    config = replace(config, seq_len=round_up(config.seq_len, 2 * config.mesh.context * config.mesh.tensor))
    return Placement(config, jax.devices(), hosts=hosts, separator=tokenizer.eos_id if tokenizer else 0)


def _shorter_window(batches: Evaluation) -> int | None:
    """The longest row's tokens, if every row is over half padding. Attention pays for padding as for text."""
    rows: Any = batches.source
    longest = 0
    for place in rows.locate(np.arange(rows.count), np.zeros(1, np.uint64)):
        length = sum(stop - start for start, stop in rows.spans(place))
        longest = max(longest, length + sum(rows.added(place)))
        if longest > rows.seq_len // 2:
            return None
    return longest
