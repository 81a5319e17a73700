import os

import models
import pytest

import treadle
from treadle.cli.bench import inference as command


@pytest.mark.slow
@pytest.mark.skipif(
    "TREADLE_REFERENCE_PYTHON" not in os.environ, reason="needs PyTorch, which `make test-all` provides"
)
def test_both_sides_are_timed_on_the_same_jobs_and_agree(tmp_path, capsys):
    folder = models.write_model(tmp_path, models.LLAMA | {"max_position_embeddings": 1024})
    with models.devices(1):
        command(str(folder), "choices,sixteen", turns=1, items=2, tokens=4)
    choices, sixteen = (line.strip("| ").split(" | ") for line in capsys.readouterr().out.splitlines()[2:])
    assert float(choices[-1].removeprefix("within ")) < 1e-3 and sixteen[-1] == "16 of 16 the same"


def test_an_unknown_job_is_refused_before_anything_is_loaded():
    with pytest.raises(treadle.InputError, match="no job two"):
        command("absent", "one,two")
