import json
import os

import pytest

pytestmark = pytest.mark.slow


def test_prepare_gives_the_tokens_of_tiktoken_and_of_the_bare_library(cli):
    report = json.loads(cli("bench", "prepare", "--megabytes", 14, "--memory-times", 2, "--json").stdout)
    assert report["tokens_equal_bare"]
    # The libraries' Unicode tables differ on a few rare code points.
    assert report["documents_unlike_tiktoken"] <= report["documents"] // 100
    assert [max(size["peak_mb"], size["dedup"]["peak_mb"]) < 500 for size in report["sizes"]] == [True, True]


@pytest.mark.soak
def test_a_trillion_tokens_open_in_little_memory_with_few_files(cli):
    report = json.loads(cli("bench", "feed", "--batches", 8, "--steps", 10, "--json").stdout)
    assert report["huge_dataset"]["extra_mb"] < 300
    assert set(report["cpu_ns_per_token"]) == {"memmap", "dali", "numpy"}


@pytest.mark.soak
def test_ten_times_the_rows_take_no_more_memory(cli):
    if "TREADLE_REFERENCE_PYTHON" not in os.environ:
        pytest.skip("needs TREADLE_REFERENCE_PYTHON")
    report = json.loads(cli("bench", "feed", "--rows", "--batches", 8, "--json").stdout)
    few, many = report["peak_mb"].values()
    assert many < few + 30
    assert [len(size["rows_per_cpu_second"]) for size in report["sizes"].values()] == [6, 6]
