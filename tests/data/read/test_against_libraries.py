"""Files that datasets, webdataset and datatrove wrote themselves."""

import json
import os
import subprocess
from pathlib import Path

import pytest
from texts import byte_level_tokenizer, documents, prepared, prose

from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.errors import InputError

REFERENCE = os.environ.get("TREADLE_REFERENCE_PYTHON")
pytestmark = [pytest.mark.slow, pytest.mark.skipif(not REFERENCE, reason="needs TREADLE_REFERENCE_PYTHON")]
TEXTS = [prose(30, seed) for seed in range(20)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("libraries")
    (folder / "texts.json").write_text(json.dumps(TEXTS))
    for name, size in (("narrow", 0), ("wide", 2**16)):
        file = byte_level_tokenizer(folder / name, size=size) / "tokenizer.json"
        file.write_text(json.dumps(json.loads(file.read_text()) | {"truncation": None}))
    script = Path(__file__).parents[2] / "support" / "reference_formats.py"
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(folder / "hub")}
    subprocess.run([REFERENCE, "-P", script], cwd=folder, env=environment, check=True, timeout=300)
    return folder


def opened(path, **settings):
    return open_corpus(DataConfig(str(path), holdout=0, **settings), seq_len=16, batch_size=2, seed=0)


@pytest.mark.parametrize(
    ("name", "field"),
    [
        ("saved", None),
        ("splits/train", None),
        ("nested.parquet", "doc.text"),
        ("tars", None),
        ("tars", "json.body"),
        ("packed.tar.gz", None),
    ],
)
def test_their_files_give_the_texts_that_they_were_given(folder, name, field):
    assert documents(prepared(folder / name, text_field=field)) == TEXTS


def test_a_saved_dataset_is_read_without_its_caches_and_not_without_a_file(folder):
    assert list((folder / "saved").glob("cache-*.arrow"))
    with pytest.raises(InputError, match="training data includes"):
        opened(folder / "splits")
    (part := folder / "saved" / "data-00001-of-00003.arrow").rename(folder / "away")
    with pytest.raises(InputError, match=r"00001-of-00003\.arrow is missing"):
        prepared(folder / "saved")
    (folder / "away").rename(part)


@pytest.mark.parametrize("name", ["narrow", "wide"])
def test_datatroves_tokens_are_read_in_place(folder, name, capsys):
    tokens, settings = folder / f"{name}-tokens", {"tokenizer": str(folder / name), "pack": True}
    files = sorted(tokens.glob("*.ds"))
    assert len(files) > 1
    assert sorted(documents(opened(tokens, **settings).datasets[""])) == sorted(TEXTS)
    assert "Warning" not in capsys.readouterr().err
    os.truncate(files[0], files[0].stat().st_size // 2)
    with pytest.raises(InputError, match="truncated"):
        opened(tokens, **settings)
    Path(f"{files[0]}.loss").write_bytes(b"\1\0")
    with pytest.raises(InputError, match="takes some out of the loss"):
        opened(tokens, **settings)
