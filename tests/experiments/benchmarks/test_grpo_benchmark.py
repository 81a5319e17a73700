import os

import models
import pytest
import rollouts

from treadle.cli.bench import grpo as command


@pytest.mark.soak
@pytest.mark.skipif(
    "TREADLE_REFERENCE_PYTHON" not in os.environ, reason="needs TRL, which `make soak` provides"
)
def test_both_sides_take_whole_steps_with_completions_of_the_same_limit(tmp_path, capsys):
    folder = models.write_model(tmp_path, rollouts.MODEL | {"max_position_embeddings": 512})
    (folder / "chat_template.jinja").write_text(rollouts.TEMPLATE)
    with models.devices(1):
        command(["objective.max_tokens=4", "batch_size=8"], str(folder), turns=1)
    for line in capsys.readouterr().out.splitlines()[2:4]:
        whole, writing, _, length = map(float, line.strip("| ").split(" | ")[1:])
        assert 0 <= writing <= whole > 0 and 3 < length <= 4
