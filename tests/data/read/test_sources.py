import os

import pytest
from texts import documents, prepared

from treadle.data.read.sources import find_sources
from treadle.errors import InputError


@pytest.fixture
def folder(tmp_path):
    for name in ("b.txt", "a.md", "deep/c.txt", ".hidden", ".git/config", "odd [1].txt"):
        (path := tmp_path / "raw" / name).parent.mkdir(exist_ok=True)
        path.write_text(name)
    (tmp_path / "raw" / "picture.png").write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR")
    (tmp_path / "raw" / "loop").symlink_to(tmp_path / "raw")
    return tmp_path / "raw"


def test_a_folder_is_read_in_order_and_what_is_left_out_is_listed(folder):
    dataset = prepared(folder)
    assert documents(dataset) == ["a.md", "b.txt", "deep/c.txt", "odd [1].txt"]
    assert dataset.manifest["left_out"] == {
        "dot files": [str(folder / ".git"), str(folder / ".hidden")],
        "binary files": [str(folder / "picture.png")],
    }


def test_globs_match_each_file_once_and_brackets_in_a_real_name_are_no_glob(folder):
    (folder / "loop").unlink()
    found = find_sources([folder / "odd [1].txt", folder / "**" / "*.txt"])
    assert [file.path.name for file in found.files] == ["odd [1].txt", "b.txt", "c.txt"]


def test_a_dataset_inside_its_source_folder_is_not_read_as_text(folder):
    first = documents(prepared(folder, folder / "dataset"))
    assert documents(prepared(folder)) == first


def test_paths_with_nothing_to_read_are_refused(folder):
    (folder / "empty").mkdir()
    (folder / "blank.txt").write_text(" \n")
    os.mkfifo(folder / "pipe")
    problems = {
        "missing": "no file or folder",
        "*.jsonl": "no file or folder",
        "empty": "holds no files",
        "blank.txt": "holds no text",
        "pipe": "not a regular file",
        "picture.png": "binary file",
    }
    for name, problem in problems.items():
        with pytest.raises(InputError, match=problem):
            prepared(folder / name)
