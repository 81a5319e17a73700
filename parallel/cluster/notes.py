"""What a rank tells `treadle launch`, as marked lines on its standard error. They need no shared folder.

suspects    the ranks that a failure points to: none, if every rank met it
unfit       the ranks whose hosts cannot run the job at all, as when a GPU has gone
fits        the numbers of hosts on which the run has a layout
held        another process has the run's lease
"""

import contextlib
import json
import os
from typing import Any

LISTENING = "TREADLE_NOTES"
"""Set for a rank whose launcher reads its output."""
HOSTS = "TREADLE_JOB_SIZES"
"""FEWEST,NOW,MOST: the hosts of a job that may shrink."""

_MARK = b"treadle-note: "


def tell(**facts: Any) -> None:
    if os.environ.get(LISTENING):
        with contextlib.suppress(OSError):
            os.write(2, _MARK + json.dumps(facts).encode() + b"\n")


def read(line: bytes) -> dict[str, Any] | None:
    """The facts in a line of a rank's output, if it is a note."""
    if line.startswith(_MARK + b"{"):
        with contextlib.suppress(ValueError):
            return json.loads(line.removeprefix(_MARK))
    return None
