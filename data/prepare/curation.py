"""What `prepare` is asked to drop or rewrite. A document meets the filter, then exclusion, then dedup."""

import copy
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from treadle.code.digests import digest, digests
from treadle.data.chat.forms import beyond_content
from treadle.data.chat.pairs import PAIR, Pair
from treadle.data.read.fields import Chat, Completion, document
from treadle.data.read.sources import Sources
from treadle.errors import InputError, suggest
from treadle.imports import import_file

_MATCHING = 3  # Raise it when the same evaluation set would exclude other documents.
Document = str | Completion | Chat | Pair


@dataclass(frozen=True)
class Filter:
    """A function of the user's. Each worker imports it for itself."""

    file: Path
    function: str
    checksum: str
    """Of the function and all that it uses, so that shards made before an edit are not kept."""

    @classmethod
    def named(cls, name: str) -> "Filter":
        path, _, function = name.rpartition(":")
        file = Path(path).expanduser().absolute()
        if not (path and function.isidentifier() and file.is_file()):
            raise InputError(f"--filter {name} is not FILE.py:FUNCTION with a file that exists. Check it.")
        return cls(file, function, digest(digests(cls(file, function, "").load())))

    def load(self) -> Callable[[Any], Any]:
        try:
            names = vars(import_file(self.file))
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"The filter does not import: {self._explain(error)}. Fix it.") from None
        if not callable(names.get(self.function)):
            functions = [name for name, value in names.items() if callable(value)] or ["none"]
            raise InputError(
                f"{self.file} has no function {self.function}. {suggest(self.function, functions)}"
            )
        return names[self.function]

    def apply(self, function: Callable[[Any], Any], original: Document) -> Document | None:
        """What `function`, from `load`, makes of a document. Raises ValueError with a reason for a person."""
        given: Any = original
        if not isinstance(original, str):
            given = (
                copy.deepcopy(original.messages)
                if isinstance(original, Chat)
                else copy.deepcopy(original._asdict())
            )
        try:
            result = function(given)
        except (Exception, SystemExit) as error:
            raise ValueError(f"the filter raised {self._explain(error)}") from None
        if isinstance(result, bool | np.bool_):
            result = given if result else None
        if result is None:
            return None
        if not isinstance(result, type(given)):
            kinds = f"{type(result).__name__}, not True, False, None or a {type(given).__name__}"
            raise ValueError(f"the filter returned {kinds}")
        if isinstance(original, Chat):
            rewritten: Any = document({"messages": result}, ("messages",))
            return original._replace(messages=rewritten.messages)
        if isinstance(original, Pair):
            return document(result, PAIR)
        return document(result, Completion._fields if isinstance(original, Completion) else ())

    def _explain(self, error: BaseException) -> str:
        frames = [at for at in traceback.extract_tb(error.__traceback__) if at.filename == str(self.file)]
        place = f" ({self.file.name}, line {frames[-1].lineno})" if frames else ""
        return f"{type(error).__name__}: {error}{place}"


@dataclass(frozen=True)
class Curation:
    filter: Filter | None = None
    exclude: Sources | None = None
    """Evaluation sets. A document that shares `exclude_words` words in a row with a record is dropped."""
    exclude_words: int = 13
    dedup: bool = False

    def __post_init__(self) -> None:
        if self.exclude is None and self.exclude_words != Curation.exclude_words:
            raise InputError("--exclude-words does nothing alone. Give an evaluation set to --exclude.")

    @property
    def drafts(self) -> bool:
        """Whether a document's fate is known only after its tokens are written, so shards are made twice."""
        return self.dedup or self.exclude is not None

    def key(self) -> list[Any]:
        """All that decides the output, for a fingerprint. It is empty where nothing is asked."""
        key: list[Any] = ["dedup"] if self.dedup else []
        if self.filter:
            key.append(["filter", self.filter.checksum, self.filter.function])
        if self.exclude:
            key.append(
                ["exclude", _MATCHING, self.exclude_words, [file.state() for file in self.exclude.files]]
            )
        return key


def text_of(record: Completion | Chat | Pair) -> str:
    """What --exclude searches. The contents come together, so that a question runs on into its answer."""
    if isinstance(record, Pair):
        sides = (record.prompt + reply for reply in (record.chosen, record.rejected))
        return "\n".join(side if isinstance(side, str) else text_of(Chat(side)) for side in sides)
    if isinstance(record, Completion):
        return "\n".join(record)
    return "\n".join([one["content"] for one in record.messages] + beyond_content(record.messages))
