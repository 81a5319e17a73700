import base64
import json
import os
import sys
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from captioned import (
    LAYOUT,
    RUN,
    captions_tar,
    corpus_of,
    drawn,
    encoded,
    levels_from,
    write_lines,
    write_tar,
)

from treadle.data.chat.options import ChatConfig
from treadle.data.config import DataConfig, ImagesConfig
from treadle.data.corpus import open_corpus, open_evaluation
from treadle.data.images.marks import encode_prompt
from treadle.data.images.records import survey
from treadle.data.prepare import build
from treadle.data.prepare.curation import Curation
from treadle.data.read.sources import find_sources
from treadle.data.read.webdataset import has_images
from treadle.data.store.dataset import open_prepared, verify
from treadle.data.tokenizer import load_tokenizer
from treadle.errors import InputError
from treadle.storage import locate
from treadle.storage.outputs import picture

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="DALI has wheels for Linux only")
FILES = [encoded(drawn(n)) for n in range(3)]
TEXTS = [f"picture {n}" for n in range(3)]
TWO = replace(LAYOUT, per_row=2)


@pytest.fixture
def folder(tmp_path):
    for n, file in enumerate(FILES):
        (tmp_path / f"{n}.png").write_bytes(file)
    return tmp_path


def in_order(path, layout=LAYOUT, **options):
    tokenizer = load_tokenizer("byte")
    return open_evaluation(path, tokenizer, seq_len=64, batch_size=4, images=layout, **options).host_batch(0)


def row_of(batch, row):
    """Its tokens up to the last under the loss, and the text under the loss."""
    targets, weights = batch["targets"][row], batch["weights"][row]
    tokens = [batch["inputs"][row, 0], *targets[: np.flatnonzero(weights)[-1] + 1]]
    return tokens, load_tokenizer("byte").decode(targets[weights > 0]).replace("<|endoftext|>", "$")


def parquet(folder, **columns):
    pq.write_table(pa.table(columns), folder / "a.parquet", row_group_size=2)
    return folder / "a.parquet"


def lines(folder, **columns):
    rows = zip(*columns.values(), strict=True)
    return write_lines(folder / "a.jsonl", [dict(zip(columns, row, strict=True)) for row in rows])


def csv(folder):
    (folder / "a.csv").write_text("file_name,text\n" + "".join(f"{n}.png,picture {n}\n" for n in range(3)))
    return folder / "a.csv"


NAMES = [f"{n}.png" for n in range(3)]
FORMS = {
    "tar": lambda at: captions_tar(at / "a.tar", 3),
    "compressed tar": lambda at: captions_tar(at / "a.tar.gz", 3),
    "tar with JSON": lambda at: write_tar(
        at / "a.tar",
        {
            f"x/{n}.{end}": content
            for n in range(3)
            for end, content in (("json", json.dumps({"caption": TEXTS[n], "url": "u"})), ("JPG", FILES[n]))
        },
    ),
    "Parquet of datasets": lambda at: parquet(
        at, photo=[{"bytes": file, "path": "gone.png"} for file in FILES], file_name=NAMES, text=TEXTS
    ),
    "Parquet of bytes": lambda at: parquet(at, jpg=FILES, caption=TEXTS, url=["a b c"] * 3),
    "Parquet of paths": lambda at: parquet(at, image=[{"bytes": None, "path": n} for n in NAMES], text=TEXTS),
    "JSON Lines": lambda at: lines(at, image=NAMES, caption=TEXTS),
    "absolute paths": lambda at: lines(at, images=[[str(at / name)] for name in NAMES], text=TEXTS),
    "data URLs": lambda at: lines(
        at, image=[f"data:image/png;base64,{base64.b64encode(file).decode()}" for file in FILES], text=TEXTS
    ),
    "a folder": lambda at: lines(at, file_name=NAMES, text=TEXTS).parent,
    "CSV": csv,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_rows_with_only_the_caption_under_the_loss(folder, form):
    batch = in_order(FORMS[form](folder))
    for n in range(3):
        assert row_of(batch, n) == ([*RUN, *TEXTS[n].encode(), 256], f"{TEXTS[n]}$")
        assert levels_from(batch["images"][n, 0], drawn(n)) < 1
    assert not batch["images"][3].any() and not batch["weights"][3].any()


def asked(*content):
    return [
        {"role": "user", "content": list(content)},
        {"role": "assistant", "content": [{"type": "text", "text": "B"}]},
    ]


OR, PART = {"type": "text", "text": "or"}, {"type": "image"}
CHATS = {
    "LLaVA": lambda at: lines(
        at,
        image=[["2.png", "1.png"]],
        conversations=[[{"from": "human", "value": "<image>or<image>"}, {"from": "gpt", "value": "B"}]],
    ),
    "parts": lambda at: parquet(at, images=[[FILES[2], FILES[1]]], messages=[asked(PART, OR, PART)]),
    "parts as JSON": lambda at: parquet(
        at, images=[[FILES[2], FILES[1]]], messages=[json.dumps(asked(PART, OR, PART))]
    ),
    "parts that name files": lambda at: lines(
        at,
        messages=[asked(PART | {"image": "2.png"}, OR, {"type": "image_url", "image_url": {"url": "1.png"}})],
    ),
    "tar": lambda at: write_tar(
        at / "a.tar",
        {
            "a.10.png": FILES[1],
            "a.9.png": FILES[2],
            "a.json": json.dumps({"messages": asked(PART, OR, PART)}),
        },
    ),
}


@pytest.mark.parametrize("form", CHATS)
def test_a_chats_images_stand_where_it_says_and_fill_the_slots_in_order(folder, form):
    batch = in_order(CHATS[form](folder), TWO)
    prompt = [*b"user:\n", *RUN, *b"or", *RUN, *b"\nassistant:\n"]
    assert row_of(batch, 0) == ([*prompt, ord("B"), 256], "B$")
    assert encode_prompt(asked(PART, OR, PART)[:1], 2, TWO, load_tokenizer("byte")) == prompt
    assert max(levels_from(batch["images"][0, slot], drawn(n)) for slot, n in enumerate([2, 1])) < 1


def test_images_lead_the_first_prompt_even_after_many_chats_with_none(folder):
    records = [{"messages": asked(OR)}] * 150 + [{"messages": asked(OR), "image": "1.png"}]
    batch = corpus_of(write_lines(folder / "a.jsonl", records), batch_size=151).train.host_batch(0)
    [row] = np.flatnonzero(batch["images"].any(axis=(1, 2, 3, 4)))
    assert row_of(batch, row)[0][:13] == [*b"user:\n", *RUN, *b"or"]


def test_a_template_that_knows_image_parts_is_given_them(folder):
    (folder / "t.jinja").write_text(
        "{% for m in messages %}{{ m.role }}{{ '!' if m.content[0].type == 'image' else ':' }}"
        "{% for p in m.content %}{{ p.text if p.type == 'text' else '(photo)' }}{% endfor %}{{ eos_token }}"
        "{% endfor %}{{ 'assistant:' if add_generation_prompt }}"
    )
    path = lines(folder, image=["0.png"], messages=[asked(PART, OR)])
    batch = corpus_of(path, chat=ChatConfig(str(folder / "t.jinja"))).train.host_batch(0)
    assert row_of(batch, 0) == ([*b"user!", *RUN, *b"or", 256, *b"assistant:B", 256], "B$")


@pytest.mark.slow
def test_a_real_tokenizer_and_template_give_the_ids_that_jinja_and_tokenizers_do(folder):
    import jinja2

    tokenizer = load_tokenizer("HuggingFaceTB/SmolVLM-256M-Instruct")
    layout = replace(TWO, placeholder=tokenizer.special["<image>"], before="", after="")
    messages = asked(PART, {"type": "text", "text": " What is it? Or "}, PART)
    messages[1]["content"] = [{"type": "text", "text": "A cat."}]
    path = lines(folder, images=[NAMES[:2]], messages=[messages])
    batch = open_evaluation(path, tokenizer, seq_len=64, batch_size=1, images=layout).host_batch(0)
    text = jinja2.Template(tokenizer.chat_template).render(messages=messages).strip()
    expected = tokenizer.encode(text.replace("<image>", "<image>" * 3), special=True)
    assert batch["inputs"][0, : len(expected)].tolist() == expected
    assert tokenizer.decode(batch["targets"][batch["weights"] > 0]) == " A cat.<end_of_utterance>"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"image": "gone.png"}, r"the image gone\.png is missing"),
        ({"image": "a.jsonl"}, r"the image a\.jsonl is not a JPEG"),
        ({"image": "https://example.invalid/a.png"}, "is a URL, and none is fetched"),
        ({"image": None}, "the record has no image"),
        ({"image": 7}, "is int, not bytes or a file's name"),
        ({"image": ["0.png", "gone.png"]}, "is missing"),
        ({"text": "<image> and <image>"}, "2 places for 1 image"),
        ({"text": "\ufdd0"}, "not a character"),
    ],
)
def test_a_bad_record_is_named_or_else_skipped_and_counted(folder, change, message):
    records = [{"image": name, "text": text} for name, text in zip(NAMES, TEXTS, strict=True)]
    records[1] |= change
    path = write_lines(folder / "a.jsonl", records)
    with pytest.raises(InputError, match=rf"a\.jsonl, line 2: .*{message}.*--skip-bad"):
        in_order(path)
    batch, manifest = in_order(path, skip_bad=True), corpus_of(path, skip_bad=True).datasets[""].manifest
    assert (manifest["skipped"], manifest["images"]) == (1, 2)
    assert row_of(batch, 1)[1] == "picture 2$" and levels_from(batch["images"][1, 0], drawn(2)) < 1


@pytest.mark.parametrize(
    ("members", "message"),
    [
        ({"b.png": FILES[1][:99], "b.txt": "b"}, r"sample 2: the image b\.png is truncated"),
        ({"b.png": FILES[1], "c.png": FILES[2], "b.txt": "b"}, "the sample b has no txt .*--sort=name"),
        ({"b.png": FILES[1], "b.mask.png": FILES[2], "b.txt": "b"}, "'png' and 'mask.png'.*--image-field"),
    ],
)
def test_a_tars_faults_name_the_member(tmp_path, members, message):
    with pytest.raises(InputError, match=message):
        in_order(write_tar(tmp_path / "a.tar", {"a.png": FILES[0], "a.txt": "a"} | members))


def test_images_in_two_places_are_refused_and_a_source_without_any_is_named(folder, capsys):
    asked = {"role": "user", "content": [{"type": "image", "image": "1.png"}]}
    record = {"images": ["0.png"], "messages": [asked, {"role": "assistant", "content": "a"}]}
    with pytest.raises(InputError, match="both 'images' and the messages give images"):
        corpus_of(write_lines(folder / "a.jsonl", [record]))
    with pytest.raises(InputError, match="'image' and 'image2'"):
        corpus_of(write_lines(folder / "b.jsonl", [{"image": "0.png", "image2": "1.png", "text": "a"}]))
    corpus_of(write_lines(folder / "c.jsonl", [{"photo": "0.png", "text": "a picture " * 20}]))
    assert "starts with no images" in " ".join(capsys.readouterr().err.split())
    write_lines(folder / "d.jsonl", [{"image": "0.png", "text": "a"}])
    assert survey(find_sources([folder / "[cd].jsonl"]), None, None)
    assert "No image was found at the start of 1 file" in " ".join(capsys.readouterr().err.split())


def test_preference_pairs_with_images_are_refused(folder):
    path = lines(folder, image=["0.png"], prompt=["a"], chosen=["b"], rejected=["c"])
    with pytest.raises(InputError, match="preference pairs, which take no images"):
        corpus_of(path, text_field="prompt,chosen,rejected")


def test_a_field_of_another_name_can_be_named(folder):
    path = lines(folder, meta=[{"shot": name} for name in NAMES], text=TEXTS)
    batch = corpus_of(path, images=ImagesConfig("meta.shot")).train.host_batch(0)
    assert levels_from(batch["images"][0, 0], drawn(int(row_of(batch, 0)[1][-2]))) < 1


def test_names_from_windows_and_macos_are_found_and_an_empty_row_is_only_empty(folder):
    (folder / "in").mkdir()
    (folder / "in/\u00e9.png").write_bytes(FILES[0])
    path = lines(folder, image=["in\\\u00e9.png", "", "in/e\u0301.png"], text=["a", "", "b"])
    manifest = corpus_of(path).datasets[""].manifest
    assert (manifest["images"], manifest["empty"]) == (2, 1)


def test_the_cache_notices_when_a_named_file_changes(folder):
    path = lines(folder, image=NAMES, text=TEXTS)
    in_order(path)
    os.replace(folder / "2.png", folder / "0.png")  # noqa: PTH105
    (folder / "2.png").write_bytes(FILES[2])
    assert levels_from(in_order(path)["images"][0, 0], drawn(2)) < 1


def named_after(folder, held):
    """A table in which so many records hold their images, and then one names 0.png."""
    images = [{"bytes": FILES[2], "path": None}] * held + [{"bytes": None, "path": "0.png"}]
    pq.write_table(pa.table({"image": images, "text": ["a"] * len(images)}), folder / "a.parquet")
    return folder / "a.parquet"


@pytest.mark.parametrize("held", [0, 100])
def test_the_cache_notices_swapped_files_of_one_size_and_time(folder, held):
    for n in range(2):
        (folder / f"{n}.png").write_bytes(encoded(drawn(n), compress_level=0))
        os.utime(folder / f"{n}.png", (0, 0))
    path = named_after(folder, held)

    def last_image():
        rows = corpus_of(path).train.sources[""]
        return list(rows.read([rows.count - 1])["encoded"][0])

    assert last_image() == [encoded(drawn(0), compress_level=0)]
    (folder / "1.png").replace(folder / "0.png")
    assert last_image() == [encoded(drawn(1), compress_level=0)]


def test_a_file_that_is_named_late_in_a_large_source_is_not_cached_unwatched(folder, monkeypatch):
    monkeypatch.setattr("treadle.data.images.records._SEARCHED", 0)
    with pytest.raises(InputError, match=r"row 101: the image 0\.png is a file"):
        corpus_of(named_after(folder, 100))


def test_a_named_field_is_read_though_the_first_records_lack_it(folder):
    plain = {"prompt": "a", "completion": "b"}
    path = write_lines(folder / "a.jsonl", [plain] * 100 + [plain | {"shot": "0.png"}])
    assert corpus_of(path, images=ImagesConfig("shot")).datasets[""].manifest["images"] == 1


def test_a_jpeg_that_lost_most_of_its_data_but_kept_its_end_is_refused_by_name(folder):
    whole = encoded(drawn(0, (640, 480)), "JPEG")
    (folder / "cut.jpg").write_bytes(whole[: len(whole) // 10] + whole[-2:])
    path = lines(folder, image=["cut.jpg", "0.png"], caption=["Mostly grey.", "Whole."])
    with pytest.raises(InputError, match=r"line 1: the image cut\.jpg is damaged .*strict.*--skip-bad"):
        prepared(path, folder / "out")
    assert corpus_of(path, skip_bad=True).datasets[""].manifest["images"] == 1
    assert corpus_of(path, strict=False).datasets[""].manifest["images"] == 2


def test_a_text_model_reads_the_text_as_before_and_refuses_a_dataset_of_images(folder, capsys):
    path = lines(folder, image=NAMES, text=TEXTS)
    text = open_corpus(DataConfig(str(path), holdout=0), seq_len=8, batch_size=2, seed=0)
    assert list(text.train.arrays) == ["inputs", "targets"] and text.datasets[""].manifest["format"] == 1
    assert "prepare --images" in capsys.readouterr().err
    with pytest.raises(InputError, match="has images, and the model has no vision encoder"):
        corpus_of(corpus_of(path).datasets[""].folder, layout=None)
    with pytest.raises(InputError, match=r"data\.images is set"):
        corpus_of(path, layout=None, images=ImagesConfig())


def prepared(path, out, **options):
    sources = find_sources([path])
    return build.prepare(sources, out, load_tokenizer("byte"), images=survey(sources, None, None), **options)


@pytest.mark.parametrize("workers", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_many_shards_keep_each_image_with_its_caption_and_need_no_source(folder, monkeypatch, workers):
    monkeypatch.setattr(build, "SMALLEST_SHARD", 2**14)
    records = [{"image": f"{n % 3}.png", "text": TEXTS[n % 3], "note": " " * 2000} for n in range(30)]
    manifest = prepared(write_lines(folder / "a.jsonl", records), folder / "out", workers=workers)
    assert len(manifest["shards"]) > 2 and manifest["image_bytes"] == 10 * sum(map(len, FILES))
    for name in NAMES:
        (folder / name).unlink()
    batch = corpus_of(folder / "out", batch_size=30).train.host_batch(0)
    for row in range(30):
        assert levels_from(batch["images"][row, 0], drawn(int(row_of(batch, row)[1][-2]))) < 1


def test_images_are_stored_as_the_format_says_and_damage_to_them_is_found(folder):
    out = folder / "out"
    manifest = prepared(captions_tar(folder / "a.tar", 3), out)
    stored, places = (
        out / "shards/00000.images",
        np.fromfile(out / "shards/00000.places", "<u8").reshape(-1, 3),
    )
    assert manifest["format"] == 2 and stored.read_bytes() == b"".join(FILES)
    assert places.tolist() == [[n, 0, len(b"".join(FILES[: n + 1]))] for n in range(3)]
    stored.write_bytes(stored.read_bytes()[::-1])
    with pytest.raises(InputError, match=r"00000\.images is damaged"):
        in_order(out)
    with pytest.raises(InputError, match=r"Wrong checksum: .*00000\.images"):
        verify(open_prepared(out))
    with pytest.raises(InputError, match="--dedup and --exclude compare text"):
        prepared(folder / "a.tar", folder / "other", curation=Curation(dedup=True))


def test_only_a_tar_that_cannot_be_read_as_text_is_taken_for_images_unasked(tmp_path):
    assert has_images(captions_tar(tmp_path / "a.tar.gz", 1))
    for members in (
        {"a.txt": "a"},
        {"a.txt": "a", "a.thumbnail.png": FILES[0]},
        {"a.txt": "a", "a.wav": "a"},
    ):
        assert not has_images(write_tar(tmp_path / "a.tar", members))


@pytest.mark.slow
def test_prepare_and_inspect_show_a_steps_images_and_text_needs_none_of_their_code(folder, cli):
    from PIL import Image

    import treadle

    told = cli("prepare", captions_tar(folder / "a.tar", 3), "--out", folder / "data").stderr
    assert "and 3 images" in told
    changes = {"data.train": str(folder / "data"), "data.holdout": 0, "batch_size": 2}
    config = treadle.recipe("vision-tiny").override(changes)
    (run := folder / "run").mkdir()
    (run / "config.json").write_text(json.dumps(config.to_dict() | {"format": 1}))
    rows = json.loads(cli("inspect", run, "--step", 2, "--json", "--images", folder / "a.png").stdout)["rows"]
    for column, row in enumerate(rows):
        number = row["documents"][0]["line"] - 1
        assert row["text"].startswith(f"<image>picture {number}<")
        cell = Image.open(folder / "a.png").crop((8 + 168 * column, 8, 168 + 168 * column, 168))
        assert np.abs(np.asarray(cell, int) - np.asarray(drawn(number).resize((160, 160)))).mean() < 10
    picture("treadle inspect").check(folder / "a.png")  # A later call may replace it.
    timed = os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}
    told = cli("prepare", folder / "a.tar", "--text-field", "txt", "--out", folder / "text", env=timed).stderr
    assert "3 documents" in told
    assert "treadle.data.prepare.build" in told and "data.images" not in told and "PIL" not in told


@pytest.mark.slow
def test_named_files_and_the_dataset_may_lie_in_a_bucket(folder, bucket):
    for path in [lines(folder, image=NAMES, text=TEXTS), *map(folder.joinpath, NAMES)]:
        (locate(bucket) / path.name).write_bytes(path.read_bytes())
    prepared(f"{bucket}/a.jsonl", locate(bucket) / "out")
    np.testing.assert_equal(in_order(f"{bucket}/out"), in_order(folder / "a.jsonl"))
