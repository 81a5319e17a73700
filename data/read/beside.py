"""Files that lie beside the data and are not data. One that the user names is always read."""

import re
from collections import defaultdict

from treadle.data.read.raw import Piece
from treadle.data.read.readers import RECORD_SUFFIXES, open_reader, suffix_of
from treadle.errors import InputError
from treadle.storage import Location, read_json

_PROSE = re.compile(r"(?i)(readme|licen[sc]e|copying|notice|citation|changelog)([._-].*)?")
_METADATA = {"dataset_info.json", "dataset_infos.json", "dataset_dict.json"}  # The `datasets` library's.
_OF_TARS = re.compile(r"sizes\.json|shardindex\.json|.*_(stats|info)\.json|.*\.tar\.idx")
_NOTES = "notes on the data"
_STATE = "state.json"


def not_data(paths: list[Location]) -> dict[Location, str]:
    """Those of `paths` that are not read, each with the reason."""
    reasons = _saved_datasets(paths)
    prose = {path for path in paths if _PROSE.fullmatch(path.name) and suffix_of(path) not in RECORD_SUFFIXES}
    tars = {path for path in paths if suffix_of(path) in (".tar", ".tgz")}
    shelves = {path.parent for path in tars}
    reasons |= {path: _NOTES for path in paths if path.parent in shelves and _OF_TARS.fullmatch(path.name)}
    data = [path for path in paths if path not in reasons and path not in prose]
    unpacked = _folders_over([path for path in data if path not in tars]) if tars else set()
    archives = {path for path in tars if path.parent in unpacked}
    # Among plain text, a README is one more text.
    records = [path for path in data if path not in archives and _has_records(path)] if prose else []
    over_records = _folders_over(records)
    reasons |= dict.fromkeys(archives, "archives beside other files (name one to read it)")
    return reasons | {path: _NOTES for path in prose if path.parent in over_records}


def _has_records(path: Location) -> bool:
    if suffix_of(path) == ".jl":  # Or it is Julia.
        reader = open_reader(Piece(path, 0))
        return reader is not None and reader.format != "text"
    return suffix_of(path) in RECORD_SUFFIXES


def _folders_over(paths: list[Location]) -> set[Location]:
    return {above for folder in {path.parent for path in paths} for above in (folder, *folder.parents)}


def _saved_datasets(paths: list[Location]) -> dict[Location, str]:
    """What `save_to_disk` and `map` leave beside a dataset's Arrow files."""
    reasons = {path: _NOTES for path in paths if path.name in _METADATA}
    arrows = defaultdict(list)
    for path in paths:
        if path.suffix == ".arrow":
            arrows[path.parent].append(path)
    for folder, files in arrows.items():
        if not (folder / "dataset_info.json").is_file():
            continue
        others = [path for path in files if path.name.startswith("cache-")]
        if (folder / _STATE).is_file():
            reasons[folder / _STATE] = _NOTES
            try:
                own = {folder / file["filename"] for file in read_json(folder / _STATE)["_data_files"]}
            except (KeyError, TypeError):
                raise InputError(
                    f"{folder / _STATE} does not list the dataset's files. Restore it."
                ) from None
            if missing := sorted(path for path in own if not path.is_file()):
                raise InputError(f"{missing[0]} is missing, though {_STATE} lists it. Copy the folder again.")
            others = [path for path in files if path not in own]
        reasons |= dict.fromkeys(others, "caches of the `datasets` library")
    return reasons
