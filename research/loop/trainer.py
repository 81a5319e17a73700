"""The trainer: it opens a run, and holds the training loop."""

import math
import os
import signal
import socket
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any, Self

import jax

from treadle.data.corpus import open_corpus
from treadle.data.feed import open_feed
from treadle.data.tokenizer import Tokenizer
from treadle.errors import Diverged, InputError, Interrupted, Preempted
from treadle.parallel.cluster.signals import StopRequest
from treadle.parallel.cluster.start import agree, gather, start
from treadle.parallel.cluster.watchdog import Watchdog
from treadle.research.config import Config, stored_form
from treadle.research.loop import evaluation, report, resume
from treadle.research.loop.callback import Callback
from treadle.research.loop.meter import Meter
from treadle.research.loop.metrics import Metrics
from treadle.research.runs.checkpoints import Checkpoints
from treadle.research.runs.folder import RunFolder
from treadle.research.runs.metrics import MetricsWriter
from treadle.research.training.layout import resolve
from treadle.research.training.program import Program
from treadle.terminal import say


class Trainer:
    """Trains `config` in the folder `out`, going on from its newest checkpoint if it has one.

    With `extend`, `config.steps` may exceed the run's: the schedule is stretched from here on.
    """

    def __init__(
        self,
        config: Config,
        out: str | os.PathLike[str],
        *,
        callbacks: Iterable[Callback] = (),
        extend: bool = False,
    ):
        self.callbacks = [*callbacks, report.Progress()]
        self._folder = RunFolder(out)
        self.path = self._folder.path
        self.metrics = Metrics(self.path)
        self._open = False
        with ExitStack() as self._resources:
            self._open_run(config.override({}), extend)
            self._resources, self._open = self._resources.pop_all(), True

    def train(self, steps: int | None = None) -> Metrics:
        """Takes `steps` more steps, or all that are left, and saves. A signal saves and raises Preempted."""
        if not self._open:
            raise InputError(f"This Trainer is closed. Make a new one on {self.path} to go on.")
        config, meter = self.config, self._meter
        end = config.steps if steps is None else min(self.step + steps, config.steps)
        if self.step >= end:
            return self.metrics
        with ExitStack() as running:
            stop = running.enter_context(StopRequest())
            self._watchdog = running.enter_context(Watchdog(config.cluster))
            feed = open_feed(config.data.feed, self.corpus.train, self.program.batch_sharding, self.step)
            running.enter_context(feed)
            for callback in self.callbacks:
                callback.on_start(self)
                running.callback(callback.on_end, self)
            batch = next(feed)
            with self._watchdog.patient("compiling"):
                self.program.compile(batch)
            meter.restart()
            while True:
                self.state, results = self.program.step(self.state, batch, self.step)
                self.step += 1
                meter.add(self.step, results)
                self._watchdog.beat()
                for callback in self.callbacks:
                    callback.on_step(self)
                stopped = stop.reached(self.step) and self.step < config.steps
                self._after_step(last=stopped or self.step == end)
                if stopped or self.step == end:
                    break
                with meter.waiting_for_data():
                    batch = next(feed)
            self._checkpoints.wait()
        if stopped:
            kind = Interrupted if stop.signal == signal.SIGINT else Preempted
            raise kind(f"Stopped by a signal, and saved step {self.step:,}. Train again to go on.")
        return self.metrics

    def evaluate(self, batches: int | None = None) -> dict[str, float]:
        """Loss and bits per byte on each validation set: all of it, or its first `batches`."""
        row = {}
        for name, data in self.corpus.validation.items():
            score = evaluation.score(
                self.program,
                self.state["weights"],
                data,
                self.tokenizer,
                limit=batches,
                on_batch=self._watchdog.beat,
            )
            suffix = f"/{name}" * bool(name)
            row |= {f"eval_loss{suffix}": score.loss, f"eval_bits_per_byte{suffix}": score.bits_per_byte}
        losses = [value for key, value in row.items() if key.startswith("eval_loss")]
        return {"eval_loss": sum(losses) / len(losses)} | row if losses else {}

    def close(self) -> None:
        """Waits for a save in flight and gives up the folder. The weights can still be read."""
        self._open = False
        self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _after_step(self, *, last: bool) -> None:
        """Logs, evaluates and saves, where each is due."""
        config, meter, final = self.config, self._meter, self.step == self.config.steps
        saves = self._checkpoints.due(self.step) or last
        evaluates = final or (config.eval.every and self.step % config.eval.every == 0)
        if not (saves or evaluates or meter.logs(self.step)):
            return
        for row in meter.read():
            self._log(row)
        if meter.skips_in_a_row >= (min(2, config.max_skips) if final else config.max_skips):
            raise self._diverged(f"{meter.skips_in_a_row} steps in a row were not finite")
        if evaluates and self.corpus.validation:
            scores = self.evaluate(None if final else config.eval.batches)
            self._log({"step": self.step} | scores)
            if final and not math.isfinite(scores["eval_loss"]):
                raise self._diverged("the validation loss is not finite")
        if last or (
            saves and not meter.skips_in_a_row
        ):  # Weights that give no finite step displace no others.
            self._checkpoints.save(self.step, self.state)
        meter.restart()

    def _log(self, row: dict[str, Any]) -> None:
        for callback in self.callbacks:
            callback.on_log(self, row)
        self._writer.write(row)

    def _diverged(self, how: str) -> Diverged:
        kept = self._checkpoints.newest
        saved = f"The checkpoint of step {kept:,} is intact." if kept else "Nothing was saved."
        return Diverged(f"Diverged by step {self.step:,}: {how}. {saved} Try a lower optim.lr.")

    def _open_run(self, asked: Config, extend: bool) -> None:
        """Everything that can refuse the config comes before the first write and the first compilation."""
        folder = self._folder
        start(asked.cluster, deterministic=asked.deterministic)
        resolve(
            asked, jax.device_count(), jax.default_backend()
        )  # A bad mesh is refused before any data is read.
        folder.claim()
        folder.on_takeover = self.close
        self._resources.callback(folder.release)
        self.corpus = open_corpus(
            asked.data, seq_len=asked.seq_len, batch_size=asked.batch_size, seed=asked.seed
        )
        self.tokenizer = self.corpus.tokenizer
        hosts = gather(socket.gethostname())
        config = resume.with_stored_precision(fit_vocabulary(asked, self.tokenizer), folder)
        self.program = Program(config, jax.devices(), hosts=hosts, separator=self.tokenizer.eos_id)
        self.config = self.program.config
        agree({"config": self.config.to_dict(), "data": self.corpus.identity})
        resume.check_same_experiment(folder, self.config, self.corpus.identity, extend=extend)
        report.announce(self.program, self.corpus, hosts)

        self._watchdog = Watchdog(config.cluster)
        self._checkpoints = Checkpoints(self.path, config.checkpoint)
        self._resources.callback(self._checkpoints.close)
        self.step, self.state = self._checkpoints.restore(self.program.abstract_state) or (
            0,
            self._first_state(),
        )
        if self.step:
            say(
                f"Resuming from step {self.step:,}."
                if self.step < config.steps
                else "This run is already done."
            )
        facts = {
            "data": self.corpus.identity,
            "parameters": self.program.network.parameters,
            "flops_per_token": self.program.flops_per_token,
        }
        folder.begin(stored_form(asked, self.config), facts)
        if jax.process_index() == 0:
            self.tokenizer.save(self.path / "tokenizer")
        self._writer = MetricsWriter(self.path, self.step)
        self._resources.callback(self._writer.close)
        self._meter = Meter(self.program, max(self.metrics["seconds"].values(), default=0.0))

    def _first_state(self) -> Any:
        return self.program.initialize()


def fit_vocabulary(config: Config, tokenizer: Tokenizer) -> Config:
    """`config` with a model whose vocabulary holds the tokenizer's."""
    size = config.model.vocab_size or tokenizer.vocab_size
    if size < tokenizer.vocab_size:
        raise InputError(
            f"The tokenizer has {tokenizer.vocab_size:,} tokens, but model.vocab_size is {size:,}. "
            f"Set model.vocab_size={tokenizer.vocab_size}, or choose another data.tokenizer."
        )
    return replace(config, model=replace(config.model, vocab_size=size))
