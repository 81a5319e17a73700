"""Options and output that several verbs share."""

import json
import math
from typing import Annotated, Any

import typer

Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Devices = Annotated[int | None, typer.Option(min=1, help="Simulate this many CPU devices in each process.")]


def print_json(value: dict[str, Any]) -> None:
    """Prints strict JSON, in which a number that is not finite is null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(strict(value)))
