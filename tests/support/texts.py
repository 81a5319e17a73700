"""Small corpora and tokenizers that need no download."""

import json
import random

import numpy as np

from treadle.data.describe import documents_as_json
from treadle.data.prepare.build import prepare
from treadle.data.read.sources import find_sources
from treadle.data.store.dataset import open_prepared
from treadle.data.tokenizer import load_tokenizer

WORDS = [
    "the",
    "then",
    "there",
    "in",
    "inn",
    "an",
    "and",
    "café",
    "naïve",
    "世界",
    "🙂",
    "x=1,",
    '"quoted"',
    "it's\n",
    "a;b",
    "\n\n\t",
    "{x}",
    "[y]",
]


def prose(words, seed=0):
    return "A " + " ".join(random.Random(seed).choices(WORDS, k=words)) + " end."


def write_jsonl(path, records):
    records = [{"text": record} if isinstance(record, str) else record for record in records]
    path.write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def prepared(source, out=None, tokenizer="byte", **options):
    """Prepares `source`, by default into a new folder beside it, and opens the dataset."""
    out = out or source.parent / f"prepared-{len(list(source.parent.iterdir()))}"
    prepare(find_sources([source]), out, load_tokenizer(tokenizer), **options)
    return open_prepared(out)


def documents(dataset):
    return [json.loads(line) for line in "".join(documents_as_json(dataset)).splitlines()]


def tokens(dataset):
    return dataset.tokens.read(0, len(dataset.tokens))


def byte_tokens(texts):
    return np.array([token for text in texts for token in (*text.encode(), 256)])


def _save(folder, definition, specials, settings):
    flags = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    added = [{"id": index, "content": text, "special": True, **flags} for text, index in specials.items()]
    folder.mkdir()
    (folder / "tokenizer.json").write_text(json.dumps(definition | {"version": "1.0", "added_tokens": added}))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def byte_level_tokenizer(folder, *, without="", size=0, specials=("<|endoftext|>",), **settings):
    """Like GPT-2's, with a few merges. `size` pads the vocabulary, and `without` takes characters out."""
    load_tokenizer("byte").save(folder.with_name(f"{folder.name}-bytes"))
    definition = json.loads((folder.with_name(f"{folder.name}-bytes") / "tokenizer.json").read_bytes())
    merges = [
        ["Ġ", "t"],
        ["h", "e"],
        ["Ġt", "he"],
        ["i", "n"],
        ["Ġ", "in"],
        ["Ċ", "Ċ"],
        ["Ġ", "Ġ"],
        ["a", "n"],
    ]
    pieces = [f"unused{i}" for i in range(size)] + [
        p for p in definition["model"]["vocab"] if p not in without
    ]
    pieces += ["".join(pair) for pair in merges]
    definition["model"] |= {"vocab": {piece: i for i, piece in enumerate(pieces)}, "merges": merges}
    definition["pre_tokenizer"]["use_regex"] = True
    definition["truncation"] = {
        "max_length": 8,
        "stride": 0,
        "strategy": "LongestFirst",
        "direction": "Right",
    }
    return _save(folder, definition, {text: len(pieces) + i for i, text in enumerate(specials)}, settings)


def sentencepiece_tokenizer(folder, **settings):
    """Like Llama 2's: a BOS, a space put before the text, and bytes for what the vocabulary lacks."""
    merges = [["▁", "t"], ["h", "e"], ["▁t", "he"], ["i", "n"], ["▁", "in"], ["▁", "▁"]]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁thein"]
    pieces += ["".join(pair) for pair in merges]
    frame = [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    space = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    back = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    back += [{"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    definition = {
        "normalizer": {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, space]},
        "post_processor": {
            "type": "TemplateProcessing",
            "single": frame,
            "pair": [*frame, {"Sequence": {"id": "B", "type_id": 1}}],
            "special_tokens": {"<s>": {"id": "<s>", "ids": [1], "tokens": ["<s>"]}},
        },
        "decoder": {"type": "Sequence", "decoders": back},
        "model": {
            "type": "BPE",
            "unk_token": "<unk>",
            "byte_fallback": True,
            "vocab": {piece: i for i, piece in enumerate(pieces)},
            "merges": merges,
        },
    }
    return _save(folder, definition, {"<unk>": 0, "<s>": 1, "</s>": 2}, {"bos_token": "<s>"} | settings)


def train_tokens(corpus):
    return sum(source.tokens for source in corpus.train.sources.values())
