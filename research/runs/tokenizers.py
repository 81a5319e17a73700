"""A run's copies of its tokenizers.

RUN/tokenizer is the newest. A run that gains tokens also has each in RUN/tokenizer/from-STEP, by the steps
that are done when it takes over.
"""

from collections.abc import Mapping

from treadle.data.tokenizer import Tokenizer
from treadle.storage import Location, remove_tree


def save(run: Location, tokenizers: Mapping[int, Tokenizer]) -> None:
    """The oldest goes first, since the newest may replace its only copy."""
    several = tokenizers if len(tokenizers) > 1 else {}
    for step, tokenizer in sorted(several.items()):
        tokenizer.save(run / "tokenizer" / f"from-{step}")
    tokenizers[max(tokenizers)].save(run / "tokenizer")
    for step in _starts(run) - several.keys():  # A branch may leave before its trunk gains tokens.
        remove_tree(run / "tokenizer" / f"from-{step}")


def folder_at(run: Location, step: int) -> Location:
    """The tokenizer of the checkpoint of `step`."""
    earlier = [start for start in _starts(run) if start < max(step, 1)]
    return run / "tokenizer" / f"from-{max(earlier)}" if earlier else run / "tokenizer"


def _starts(run: Location) -> set[int]:
    files = (run / "tokenizer").glob("from-*/tokenizer.json")
    return {int(file.parent.name.removeprefix("from-")) for file in files}
