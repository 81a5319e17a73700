import gzip
import io
import tarfile

import pytest
from texts import documents, prepared

from treadle.errors import InputError

MEMBERS = {
    "a/0.txt": b"one",
    "a/0.json": b'{"n": "x"}',
    "a/._1.txt": b"\0",
    "a/1.txt.gz": gzip.compress(b"two"),
}


def tar(path, members, mode="w"):
    with tarfile.open(path, mode) as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return path


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:xz"])
def test_each_sample_is_a_document_also_in_tars_end_to_end(tmp_path, mode):
    path = tar(tmp_path / "a.tar", MEMBERS, mode)
    path.write_bytes(path.read_bytes() * 2)
    assert documents(prepared(path)) == ["one", "two"] * 2
    with pytest.raises(InputError, match=r"a\.tar, sample 2: the record has no field 'json\.n'"):
        prepared(path, text_field="json.n")


@pytest.mark.parametrize(
    "damage",
    [lambda b: b[:2048], lambda b: b[:2100], lambda b: b[:3590], lambda b: b[:2048] + b"x" + b[2049:]],
)
def test_a_cut_or_damaged_tar_is_an_error_and_its_start_can_be_kept(tmp_path, damage):
    path = tar(tmp_path / "a.tar", MEMBERS)
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match="truncated or damaged"):
        prepared(path)
    dataset = prepared(path, skip_bad=True)
    assert (documents(dataset), dataset.manifest["damaged_files"]) == (["one"], 1)


def test_captions_are_read_without_their_images_only_when_asked(tmp_path):
    path = tar(tmp_path / "a.tar", {"0.png": b"\x89PNG", "0.txt": b"a cat"})
    with pytest.raises(InputError, match="members end in png, txt"):
        prepared(path)
    assert documents(prepared(path, text_field="txt")) == ["a cat"]


def test_an_archive_beside_what_it_unpacks_to_is_left_out(tmp_path):
    (raw := tmp_path / "raw").mkdir()
    tar(raw / "all.tar.gz", {"0.txt": b"one"}, "w:gz")
    (raw / "README").write_text("About")
    (raw / "sizes.json").write_text('{"all.tar.gz": 1}')
    assert documents(prepared(raw)) == ["one"]
    (raw / "0.txt").write_text("one")
    assert documents(prepared(raw)) == ["one", "About"]


def test_a_second_text_in_a_sample_is_not_passed_over(tmp_path):
    path = tar(tmp_path / "a.tar", {"a.txt": b"one", "a.v2.txt": b"two"})
    with pytest.raises(InputError, match=r"txt, v2\.txt"):
        prepared(path)
