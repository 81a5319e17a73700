"""Prepares one corpus under a real mpirun and srun, on two nodes. Compares with one process.

sudo .venv/bin/python tests/clusters/preparing.py
"""

import json
import random
from pathlib import Path

import testbed
from launchers import mpirun, start_slurm
from testbed import NODES, TREADLE, run

# Each node signs in with its first document, and waits for the other. So neither can do all of the work.
FILTER = """
import functools, pathlib, socket, time

@functools.cache
def meet():
    pathlib.Path(f"{socket.gethostname()}.met").touch()
    while socket.gethostname() != "login" and len(list(pathlib.Path().glob("node*.met"))) < 2:
        time.sleep(0.05)

def keep(text):
    meet()
    return not text.startswith("7")
"""
QUESTION = " ".join(f"word{n}" for n in range(13))


def content(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def main():
    testbed.enter("mpirun", "munged", "slurmctld", "slurmd", "srun")
    texts = [f"{n} " + random.Random(n).randbytes(5000).hex() for n in range(2000)]
    lines = (json.dumps({"text": text}) + "\n" for text in [*texts, QUESTION, *texts[:600]])
    Path("corpus.jsonl").write_text("".join(lines))
    Path("filter.py").write_text(FILTER)
    Path("questions.txt").write_text(QUESTION)
    prepare = [*TREADLE, "prepare", "corpus.jsonl", "--json", "--dedup", "--filter", "filter.py:keep"]
    prepare += ["--exclude", "questions.txt", "--out"]
    alone = json.loads(run(*prepare, "alone"))
    assert alone["documents"] == sum(not text.startswith("7") for text in texts)
    assert (alone["excluded"], alone["shards"] > 1) == (1, True)

    start_slurm()
    for name, launcher in {"mpirun": mpirun(), "srun": ["srun", "--nodes=2", "--ntasks-per-node=1"]}.items():
        assert json.loads(run(*launcher, *prepare, name)) == alone | {"path": name}  # One rank reports.
        assert content(name) == content("alone")
        for node in NODES:
            Path(f"{node}.met").unlink()
        print(f"{name}: {' and '.join(NODES)} made the same dataset as one process.")


if __name__ == "__main__":
    main()
