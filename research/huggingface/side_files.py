"""The files beside a model's weights that training leaves true. A run keeps them, and an export gets them."""

from collections.abc import Mapping
from fnmatch import fnmatch
from pathlib import Path

from treadle.research.source import SIDE_FOLDER, ModelSource
from treadle.storage import Location, copy_file, remove_tree

CONFIG = "config.json"
BASE = "base.json"
"""In a run: the config.json of the Hugging Face model that it started from, if it did so directly."""
_TERMS = ["LICEN[CS]E*", "[Ll]icen[cs]e*", "NOTICE*", "Notice*", "COPYING*", "USAGE_POLICY*", "USE_POLICY*"]
_OF_TOKENIZER = [
    "tokenizer.model*",
    "spiece.model",
    "tiktoken.model",
    "tekken.json",
    "vocab.json",
    "vocab.txt",
    "merges.txt",
    "added_tokens.json",
    "special_tokens_map.json",
]
_OF_PROCESSOR = ["preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json"]
PATTERNS = [*_TERMS, *_OF_TOKENIZER, *_OF_PROCESSOR]


def in_folder(folder: Location) -> dict[str, Location]:
    """Those of a Hugging Face folder. Without a tokenizer.json, nothing says that they fit the tokenizer."""
    own_tokenizer = (folder / "tokenizer.json").is_file()
    patterns = [CONFIG, *(pattern for pattern in PATTERNS if own_tokenizer or pattern not in _OF_TOKENIZER)]
    return {
        file.name: file
        for file in folder.iterdir()
        if any(fnmatch(file.name, pattern) for pattern in patterns) and file.is_file()
    }


def without_tokenizer(files: Mapping[str, Location]) -> dict[str, Location]:
    return {name: file for name, file in files.items() if not any(fnmatch(name, x) for x in _OF_TOKENIZER)}


def keep(source: ModelSource, run: Location) -> None:
    """Gives a new run its source's, so that it can be exported when the source is gone."""
    remove_tree(run / SIDE_FOLDER)
    for name, file in source.side_files().items():
        if name != BASE:
            copy_file(file, run / SIDE_FOLDER / (BASE if name == CONFIG else name))


def copy(files: Mapping[str, Location], folder: Path, *, processor: bool) -> None:
    """Into an export. Those of the `processor` are left out where the export describes its own."""
    for name, file in files.items():
        if name not in (CONFIG, BASE) and (processor or name not in _OF_PROCESSOR):
            copy_file(file, folder / name)
