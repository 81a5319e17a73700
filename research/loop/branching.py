"""`treadle.branch`."""

import os
from collections.abc import Iterable, Mapping
from typing import Any

from treadle.parallel.cluster.start import start
from treadle.research.loop.callback import Callback
from treadle.research.loop.trainer import Trainer
from treadle.research.loop.trunk import check_same_trunk, forked, open_trunk


def branch(
    checkpoint: str | os.PathLike[str],
    changes: Mapping[str, Any] | None = None,
    *,
    out: str | os.PathLike[str],
    callbacks: Iterable[Callback] = (),
    extend: bool = False,
    accept_changes: bool = False,
) -> Trainer:
    """A Trainer in the folder `out` that goes on from RUN/checkpoints/STEP. Call its `train`.

    It has the checkpoint's weights, optimizer state and place in the data, and the dotted keys in `changes`
    apply from that step on, and may grow the model.
    RUN alone means its newest checkpoint. Repeating the call resumes the branch,
    even if RUN is gone. The other arguments are those of `Trainer`.
    """
    trunk = open_trunk(checkpoint, out)
    check_same_trunk(trunk, out)
    config = trunk.continued(changes or {})
    start(config.cluster, deterministic=config.deterministic)
    with forked(trunk, config, out):
        return Trainer(config, out, callbacks=callbacks, extend=extend, accept_changes=accept_changes)
