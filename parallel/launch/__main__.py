"""Supervises the job of `Job.command`: in a Slurm batch script, or as one of a sweep's workers."""

import json
import sys
from pathlib import Path

from treadle.parallel.launch.job import Job
from treadle.parallel.launch.supervisor import supervise

if __name__ == "__main__":
    described, logs, *hosts = sys.argv[1:]
    fields = json.loads(described)
    Path(logs).mkdir(parents=True, exist_ok=True)
    sys.exit(supervise(Job(**fields | {"hosts": fields["hosts"] + hosts}), Path(logs)))
