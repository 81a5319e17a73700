"""Times `treadle bench feed` against SeaweedFS, with 50 ms added to every request.

TREADLE_WEED=.venv-seaweedfs/bin/weed python tests/buckets/measure.py [feed] [opening]
"""

import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "support"))
from proxy import Proxy
from seaweed import BUCKET, endpoint, server, upload

from treadle.data.config import DataConfig
from treadle.data.corpus import open_corpus
from treadle.experiments.benchmarks.feed import sparse_dataset


def feed(folder, proxy):
    url = upload(
        sparse_dataset(folder / "feed", shards=64, tokens=2**23, checked=True), f"s3://{BUCKET}/feed"
    )
    # Without a cache, each row needs its checksums too, as in a dataset of terabytes.
    for rows, seq_len, batches, cache in [(32, 8192, 100, 256), (32, 8192, 100, 0)]:
        command = f"bench feed --data {url} --batches {batches} --batch-size {rows} --seq-len {seq_len}"
        print(f"TREADLE_STREAM_CACHE_MB={cache} treadle {command}", flush=True)
        proxy.requests.clear()
        with endpoint(proxy.url, TREADLE_STREAM_CACHE_MB=str(cache)):
            subprocess.run([sys.executable, "-m", "treadle", *command.split()], check=True)
        used = 2 * rows * seq_len * batches
        print(f"The proxy saw {len(proxy.requests):,} requests and {proxy.bytes / used:.2f}x the bytes used.")


def opening(folder, proxy):
    url = upload(
        sparse_dataset(folder / "many", shards=10_000, tokens=100, checked=True), f"s3://{BUCKET}/many"
    )
    proxy.requests.clear()
    with endpoint(proxy.url):
        began, cpu = time.perf_counter(), time.process_time()
        open_corpus(DataConfig(str(url), holdout=0), seq_len=1024, batch_size=8, seed=0)
    seconds, cpu = time.perf_counter() - began, time.process_time() - cpu
    print(
        f"10,000 shards opened with {len(proxy.requests)} requests in {seconds:.1f} s ({cpu:.1f} s of CPU)."
    )


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the server is stopped.
    with (
        tempfile.TemporaryDirectory() as scratch,
        server(Path(scratch)) as url,
        endpoint(url),
        Proxy(url) as proxy,
    ):
        proxy.delay = 0.05
        for name in sys.argv[1:] or ["feed", "opening"]:
            {"feed": feed, "opening": opening}[name](Path(scratch), proxy)
