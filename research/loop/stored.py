"""The config and the data of a run, for tools that only read it. It needs no JAX."""

import contextlib
from pathlib import Path

from treadle.data.chat import earlier
from treadle.data.corpus import Corpus
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError
from treadle.research.config import Config, load_config
from treadle.research.loop.corpus import open_data
from treadle.research.runs.folder import RunFolder
from treadle.storage import Location, read_json


def stored_config(folder: Location) -> Config:
    if not (folder / "config.json").is_file():
        raise InputError(f"{folder} has no config.json, so it is not a run. Name a run's folder.")
    return load_config(folder / "config.json")


def stored_corpus(folder: Location, config: Config) -> Corpus:
    tokenizer = load_tokenizer(folder / "tokenizer") if (folder / "tokenizer").is_dir() else None
    with in_first_directory(folder):
        corpus = open_data(config, tokenizer)
    facts = RunFolder(folder).stored_facts() or {}
    if facts.get("data", corpus.identity)["train"] != corpus.identity["train"]:
        masks = earlier.advice(facts["data"], corpus.identity)
        raise InputError(f"{masks}The training data of {folder} has changed since the run began. Restore it.")
    return corpus


def in_first_directory(folder: Location) -> contextlib.AbstractContextManager[None]:
    """The run's paths may be relative to where it was started."""
    starts = [read_json(path).get("directory", ".") for path in folder.glob("attempts/1/attempt.json")]
    return contextlib.chdir(next((start for start in starts if Path(start).is_dir()), "."))
