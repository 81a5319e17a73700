"""Runs code where transformers, TRL and tokenizers 0.2x are."""

import json
import os
import subprocess

import pytest


def reference(code, *arguments):
    """What `code` prints as JSON."""
    python = os.environ.get("TREADLE_REFERENCE_PYTHON") or pytest.skip("needs TREADLE_REFERENCE_PYTHON")
    done = subprocess.run(
        [python, "-c", f"import json, sys\n{code}", *arguments], capture_output=True, timeout=400
    )
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)
