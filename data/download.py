"""Files from the Hugging Face Hub, for a name that the user gave."""

import re
from pathlib import Path

from treadle.errors import InputError
from treadle.storage import is_url
from treadle.terminal import console


def is_hub_name(name: str) -> bool:
    """Whether `name` is `hf:NAME`, or has the shape of a Hub name and is no path on this machine."""
    shaped = re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name) and not name.endswith(".json")
    return (name.startswith("hf:") and not is_url(name)) or bool(shaped and not Path(name).exists())


def download(name: str, patterns: list[str]) -> Path:
    """The cached folder with the files of `[hf:]NAME[@REVISION]` that match `patterns`.

    With no network, it is whatever was cached before, so check that the files you need are in it.
    """
    from huggingface_hub import errors, snapshot_download
    from huggingface_hub.utils import disable_progress_bars

    repository, _, revision = name.removeprefix("hf:").partition("@")
    if not (console.is_terminal or console.is_jupyter):
        disable_progress_bars()
    try:
        return Path(snapshot_download(repository, revision=revision or None, allow_patterns=patterns))
    except errors.GatedRepoError:
        problem = "it is gated. Accept its terms on huggingface.co, then run `hf auth login`"
    except (errors.RepositoryNotFoundError, errors.RevisionNotFoundError, errors.HFValidationError):
        problem = (
            "there is no such path, and no such model on Hugging Face. Check the name, or `hf auth login`"
        )
    except errors.LocalEntryNotFoundError:
        problem = "Hugging Face does not serve it here and no copy is cached. Check the name and the network"
    except Exception as error:  # The HTTP client and its errors differ between versions of the library.
        problem = f"{(str(error).strip() or repr(error)).splitlines()[0]}. Check the name and the network"
    raise InputError(f"Cannot get {repository}: {problem}, or give a local folder.")
