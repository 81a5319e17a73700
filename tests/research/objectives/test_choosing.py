from dataclasses import dataclass

import pytest

import treadle
from treadle.research.config.run import unstored
from treadle.research.loop.changes import continued, differences
from treadle.research.objectives.config import Distill

DISTILL = treadle.Config().override({"objective.temperature": "2", "objective.name": "distill"})


@dataclass(frozen=True)
class Own:
    weight: float = 0.5

    def build(self):
        return None


@dataclass(frozen=True)
class Named(Own):
    name: str = "mine"


def test_a_name_chooses_a_class_that_is_stored_without_a_module():
    assert DISTILL.objective == Distill(temperature=2.0)
    assert "type" not in DISTILL.to_dict()["objective"] and unstored(DISTILL.to_dict()) == DISTILL
    assert DISTILL.override({"objective.name": "distill"}) == DISTILL
    assert DISTILL.override({"objective": "none"}) == treadle.Config()


def test_a_name_and_a_class_of_ones_own_replace_each_other():
    own = DISTILL.override({"objective.type": Own})
    assert own.objective == DISTILL.override({"objective": Own()}).objective == Own()
    assert own.override({"objective.kl": "reverse", "objective.name": "distill"}).objective == Distill(
        kl="reverse"
    )


def test_a_class_of_ones_own_keeps_its_field_called_name():
    config = treadle.Config(objective=Named(0.1)).override({"objective.name": "distill"})
    assert config.objective == Named(0.1, "distill")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"objective.name": "distil"}, "Did you mean distill"),
        ({"objective.teacher": "runs/big"}, "objective.name is not set. Choose from: .*distill"),
        ({"objective": "distill"}, "objective.name"),
        ({"objective.name": "distill", "objective.temprature": 2}, "Did you mean objective.temperature"),
        ({"objective.name": "distill", "objective.temperature": 0}, "greater than 0"),
    ],
)
def test_a_bad_choice_is_refused(changes, message):
    with pytest.raises(treadle.InputError, match=message):
        treadle.Config().override(changes)


def test_a_branch_may_change_a_number_but_not_the_objective():
    branch = continued(DISTILL, 10, {"objective.temperature": 1})
    assert [branch.at(done).objective.temperature for done in (9, 10)] == [2, 1]
    assert not differences(DISTILL.to_dict(), DISTILL.override({"objective.teacher": "moved"}).to_dict())
    with pytest.raises(treadle.InputError, match=r"cannot change.*objective\.name"):
        continued(DISTILL, 10, {"objective": "none"})
