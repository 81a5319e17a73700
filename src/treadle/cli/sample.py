"""`treadle sample`."""

import sys
from typing import Annotated, Any

import typer

from treadle.cli._model import Model, Overrides, load_model
from treadle.cli._shared import Code, Devices, Json, print_json
from treadle.parallel.cluster import group
from treadle.terminal import printable


def command(
    model: Model,
    overrides: Overrides = None,
    prompt: Annotated[
        list[str] | None,
        typer.Option(help="Text to continue. Repeat it for a batch. Default: a new document."),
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
    devices: Devices = None,
    code: Code = None,
    json: Json = False,
) -> None:
    """Continue a prompt with a trained model."""
    texts = prompt or [""]
    prompts: list[Any] = [[{"role": "user", "content": text}] if chat else text for text in texts]
    completions = load_model(model, overrides, code, devices).generate(
        prompts, max_tokens=max_tokens, temperature=temperature, top_k=top_k, top_p=top_p, seed=seed
    )
    if group.rank() > 0:
        return
    pairs = list(zip(texts, completions, strict=True))
    if json:
        print_json({"samples": [{"prompt": text, "completion": new} for text, new in pairs]})
    else:
        shown = printable("\n---\n".join(new if chat else text + new for text, new in pairs))
        encoding = sys.stdout.encoding or "utf-8"
        print(shown.encode(encoding, "backslashreplace").decode(encoding))
