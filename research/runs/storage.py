"""Whether a run's folder can take a checkpoint, found out before the first step."""

import shutil
import socket
import uuid
from pathlib import Path

from treadle.errors import InputError, TreadleError
from treadle.parallel.cluster import group
from treadle.storage import Location


def check_can_save(run_path: Location) -> None:
    """Each rank writes a file. On a disk it does so as Orbax does: through TensorStore, which needs locks."""
    elsewhere = run_path / "checkpoints"  # It may be a link to another mount.
    folder = elsewhere if elsewhere.is_dir() else run_path
    for rank, (host, cause) in enumerate(group.gather([socket.gethostname(), _failure(folder)])):
        if cause:
            fix = (
                "Checkpoints need file locks. Mount Lustre with flock or localflock, or NFS with a lock "
                "service or nolock, or choose another --out."
                if "lock" in cause.lower()
                else "Fix that, or choose another --out."
            )
            raise InputError(f"Rank {rank} (on {host}) could not save in {folder}: {cause}. {fix}")


def _failure(folder: Location) -> str | None:
    trial = folder / f".trial-{uuid.uuid4().hex}"
    if not isinstance(trial, Path):
        try:
            trial.touch()
            trial.unlink()
        except TreadleError as error:
            return str(error).rpartition(f"{trial}: ")[2].partition(". ")[0]
        return None
    import tensorstore

    try:
        store = tensorstore.KvStore.open({"driver": "file", "path": f"{trial}/"}).result()
        store.write("byte", b"0").result()
    except Exception as error:  # TensorStore picks the class by the system's error number.
        # Its message names the file, and ends with notes in brackets.
        return str(error).replace(f"{trial}/byte.__lock", "byte").replace(f"{trial}/", "").partition(" [")[0]
    finally:
        shutil.rmtree(trial, ignore_errors=True)
    return None
