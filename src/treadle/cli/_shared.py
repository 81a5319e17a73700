"""Options and output that several verbs share."""

import atexit
import gc
import json
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from treadle.errors import InputError
from treadle.research.config import user_code

if TYPE_CHECKING:
    from treadle.research.config.run import Config
    from treadle.research.inference.language_model import LanguageModel


Json = Annotated[bool, typer.Option("--json", help="Print one JSON object on standard output.")]
Devices = Annotated[int | None, typer.Option(min=1, help="Simulate this many CPU devices in each process.")]
Code = Annotated[
    list[Path] | None, typer.Option(help="A Python file to import, for a run that uses your classes.")
]


def import_code(files: list[Path] | None) -> None:
    from treadle.research.config.user_code import import_file

    for file in files or []:
        import_file(file)


def config_from(
    arguments: list[str] | None,
    flags: dict[str, Any] | None = None,
    code: list[Path] | None = None,
    *,
    stored: Callable[[], Iterable[dict[str, Any]]] = tuple,
    swept: dict[str, Any] | None = None,
) -> tuple[str, "Config"]:
    """The recipe's name and its config, from `[RECIPE] [key=value ...]` and the `flags` that were given.

    `stored` gives the configs of the work that the command may be going on with. `swept` has a value for
    each key that a sweep varies.
    """
    from treadle.experiments.recipes import default_recipe, recipe

    import_code(code)
    arguments, swept = list(arguments or []), swept or {}
    named = arguments and ("=" not in arguments[0] or Path(arguments[0]).is_file())
    name = arguments.pop(0) if named else None
    changes = changes_from(arguments, flags or {})
    if name is None:
        name = default_recipe(changes | swept)
        if name != "tiny" and any(_began_as_tiny(tree, name, changes, swept) for tree in stored()):
            name = "tiny"
    return name, recipe(name).override(changes)


def _began_as_tiny(stored: dict[str, Any], name: str, changes: dict[str, Any], swept: dict[str, Any]) -> bool:
    """Whether a stored config has `tiny`'s value for each key in which the recipe `name` would differ."""
    from treadle.experiments.recipes import recipe
    from treadle.research.loop.changes import differences, under

    tiny, other = (recipe(candidate).override(changes).to_dict() for candidate in ("tiny", name))
    # The trained model brings its own architecture.
    telling = {key for key in differences(tiny, other) if not under(key, "model", *swept)}
    unlike = differences(stored, tiny).keys() - swept.keys()
    return bool(telling) and unlike.isdisjoint({*telling, "init_from"})


def changes_from(arguments: list[str], flags: dict[str, Any]) -> dict[str, Any]:
    """The overrides in `[key=value ...]` and in the `flags` that were given."""
    from treadle.research.config.run import parse_overrides

    # As paths, the flags' values stay text even where they look like numbers.
    given = {key: _Text(value) for key, value in flags.items() if value is not None}
    changes = parse_overrides(arguments)
    for key, flag in given.items():
        if changes.get(key, flag.text) != flag.text:
            raise InputError(f"{key} is both {changes[key]} and, by a flag, {flag.text}. Drop one.")
    return changes | given


class _Text:
    def __init__(self, text: str):
        self.text = text

    def __fspath__(self) -> str:
        return self.text


def print_json(value: dict[str, Any]) -> None:
    """Prints strict JSON, in which a number that is not finite is null."""

    def strict(item: Any) -> Any:
        if isinstance(item, dict):
            return {key: strict(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [strict(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    print(json.dumps(strict(value)))


Model = Annotated[
    str,
    typer.Argument(
        metavar="MODEL",
        help="A run's folder, its checkpoints/STEP, a Hugging Face or peft folder, or hf:NAME.",
    ),
]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Such as mesh.tensor=2 or precision=fp32."),
]


def load_model(
    model: str | list[str], overrides: list[str] | None, code: list[Path] | None, devices: int | None
) -> "LanguageModel":
    from treadle.errors import InputError
    from treadle.research.inference.loading import load

    for argument in overrides or []:
        if "=" not in argument:
            raise InputError(
                f"{argument!r} is not of the form key=value. Put quotes around text with spaces."
            )
    changes = dict(argument.split("=", 1) for argument in overrides or [])
    return load(model, changes, code=code or (), devices=devices)


@contextmanager
def lasting() -> Iterator[None]:
    """For imports: what exists when this ends is taken to live as long as the process."""
    atexit.register(_before_the_last_collection)
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _before_the_last_collection() -> None:
    if user_code.was_imported():
        gc.unfreeze()  # That collection is what flushes a file which the user's code left open.
    else:
        gc.freeze()
