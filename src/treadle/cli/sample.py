"""`treadle sample`."""

import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli._shared import Code, Devices, Json, Model, Overrides, load_model, print_json
from treadle.errors import InputError
from treadle.parallel.cluster import group
from treadle.terminal import printable


class TextPrinter:
    """The first sample appears as it grows, and the others when all are done. Each follows its `start`."""

    def __init__(self, starts: list[str]):
        self._waiting = list(starts)

    def on_text(self, number: int, text: str) -> None:
        self._waiting[number] += text
        if number == 0:
            _show(self._waiting[0])
            self._waiting[0] = ""

    def on_progress(self, done: int, total: int) -> None:
        if done == total:
            _show("\n---\n".join(self._waiting) + "\n")


def _show(text: str) -> None:
    if group.rank() == 0:
        encoding = sys.stdout.encoding or "utf-8"
        print(printable(text).encode(encoding, "backslashreplace").decode(encoding), end="", flush=True)


def command(
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="Text to continue. Repeat it for a batch. Default: a new document."),
    ] = None,
    image: Annotated[
        list[str] | None,
        typer.Option(metavar="FILE", help="An image to put first in each prompt, or at <image>. Repeatable."),
    ] = None,
    chat: Annotated[
        bool, typer.Option("--chat", help="Give each prompt as a user's message, and print the reply.")
    ] = False,
    max_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to write.")] = 200,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 1.0,
    top_k: Annotated[int | None, typer.Option(min=1, help="Choose among this many likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(min=0, max=1, help="Choose among the likeliest tokens that sum to this.")
    ] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, help="The same seed gives the same text.")] = 0,
    stop: Annotated[
        list[str] | None, typer.Option(help="End the text before this string. Repeat it for several.")
    ] = None,
    reasoning_end: Annotated[
        str | None, typer.Option(help="Look for --stop only after this, such as '</think>'.")
    ] = None,
    samples: Annotated[int, typer.Option(min=1, help="How many to write for each prompt.")] = 1,
    logprobs: Annotated[
        bool, typer.Option("--logprobs", help="With --json, add each token and its log-probability.")
    ] = False,
    devices: Devices = None,
    code: Code = None,
    json: Json = False,
) -> None:
    """Continue a prompt with a trained model."""
    if logprobs and not json:
        raise InputError("--logprobs adds fields to the JSON output. Add --json.")
    for file in image or ():  # Before a model is loaded for nothing.
        if not Path(file).expanduser().exists():
            raise InputError(f"There is no image {file}. Check the path.")
    texts = [text for text in prompt or [""] for _ in range(samples)]
    prompts: list[Any] = [[{"role": "user", "content": text}] if chat else text for text in texts]
    stream = TextPrinter(["" if chat else text for text in texts])
    shown: dict[str, Any] = {} if json else {"on_text": stream.on_text, "on_progress": stream.on_progress}
    written = load_model(model, overrides, code, devices).sample(
        prompts,
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop,
        reasoning_end=reasoning_end,
        images=[image] * len(prompts) if image else None,
        **shown,
    )
    if json and group.rank() == 0:
        fields = ("tokens", "log_probabilities", "finish") if logprobs else ()
        rows = [
            {"prompt": text, "completion": sample.text} | {name: getattr(sample, name) for name in fields}
            for text, sample in zip(texts, written, strict=True)
        ]
        print_json({"samples": rows})
