"""Local and global attention in turn, as in Gemma 2. It needs no code, only `model.pattern`."""

import treadle


def recipe() -> treadle.Config:
    return treadle.recipe("tiny").override({"model.pattern": [{"window": 8}, {}]})
