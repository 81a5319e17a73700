"""Text that the model writes as it trains, for the terminal, RUN/samples and TensorBoard."""

import textwrap
from typing import Any

from treadle.parallel.cluster import group
from treadle.research.inference.language_model import LanguageModel
from treadle.research.runs.metrics import MetricsWriter
from treadle.storage import Location, write_json
from treadle.terminal import say, warn


def log_samples(lm: LanguageModel, step: int, run: Location, metrics: MetricsWriter) -> None:
    """As the run's `samples` section asks. Every rank must call this."""
    asked = lm.config.samples
    assert asked
    prompts: list[Any] = [
        [{"role": "user", "content": each}] if asked.chat else each for each in asked.prompts
    ]
    try:
        texts = lm.generate(
            prompts, max_tokens=asked.max_tokens, temperature=asked.temperature, seed=lm.config.seed
        )
        if group.rank() > 0:
            return
        pairs = list(zip(asked.prompts, texts, strict=True))
        (run / "samples").mkdir(exist_ok=True)
        samples = [{"prompt": prompt, "completion": text} for prompt, text in pairs]
        write_json(run / "samples" / f"{step}.json", {"step": step, "samples": samples})
    except Exception as error:  # Such as too little memory for the cache. The run is worth more.
        warn(f"There are no samples for step {step:,}, and training goes on. The cause: {error}")
        return
    for number, (prompt, text) in enumerate(pairs):
        whole = prompt + "\n" * asked.chat + text
        say(f"Sample {number} at step {step:,}:\n{textwrap.indent(whole, '  ')}")
        metrics.write_text(step, f"samples/{number}", whole)
