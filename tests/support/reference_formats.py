"""Writes texts.json in other libraries' formats, with those libraries. The reference Python runs it."""

import json
from pathlib import Path

import datasets
import webdataset
from datatrove.data import Document
from datatrove.pipeline.tokens import DocumentTokenizer

texts = json.loads(Path("texts.json").read_text())

table = datasets.Dataset.from_dict({"id": [str(n) for n in range(len(texts))], "text": texts})
table.save_to_disk("saved", num_shards=3)
datasets.load_from_disk("saved").map(lambda row: {"text": "cached"})  # It leaves its result in the folder.
datasets.DatasetDict(train=table, test=table.select([0])).save_to_disk("splits")
inner = [{"lang": "en", "doc": {"text": text}} for text in texts]
datasets.Dataset.from_list(inner).to_parquet("nested.parquet")

Path("tars").mkdir()
with webdataset.ShardWriter("tars/%03d.tar", maxcount=7) as writer:
    for number, text in enumerate(texts):
        writer.write({"__key__": f"{number:04}", "txt": text, "json": {"body": text}, "cls": number})
with webdataset.TarWriter("packed.tar.gz") as writer:
    for number, text in enumerate(texts):
        writer.write({"__key__": f"{number:04}", "txt.gz": text})

for name in ("narrow", "wide"):
    step = DocumentTokenizer(
        f"{name}-tokens",
        f"{name}/tokenizer.json",
        eos_token="<|endoftext|>",
        save_loss_metadata=True,
        max_tokens_per_file=1000,
        seed=0,
    )
    step.run(Document(text, str(number)) for number, text in enumerate(texts))
