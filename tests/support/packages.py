"""What pyproject.toml requires. As a script, it says what this Python lacks for `make gpu`."""

import shlex
import sys
import tomllib
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
REQUIRED = {each.name: each for each in map(Requirement, PROJECT["dependencies"])}
FOR_TESTS = ("pytest", "pytest-timeout", "hypothesis")
# Training does without these.
WITHOUT = {
    "nvidia-dali-cuda120": "DALI's tests are skipped",
    "backports.zstd": ".zst files cannot be read",
    "simplejpeg": "JPEGs cannot be prepared",
    "cryptography": "launch cannot start several ranks",
    "tensorboardX": "runs write no TensorBoard files",
}


def version(name):
    for each in (name, name.replace("cuda120", "cuda130")):
        if found := next(iter(metadata.distributions(name=each)), None):
            return found.version
    return None


def main():
    print(f"{sys.executable}, with jax {version('jax')} and flax {version('flax')}")
    missing = []
    for wanted in [*REQUIRED.values(), *map(Requirement, FOR_TESTS)]:
        if wanted.marker and not wanted.marker.evaluate():
            continue
        if found := version(wanted.name):
            if not wanted.specifier.contains(found, prereleases=True):
                print(f"{wanted.name} {found} is outside the tested {wanted.specifier}.")
        elif wanted.name in WITHOUT:
            print(f"Without {wanted.name}, {WITHOUT[wanted.name]}.")
        else:
            missing.append(f"{wanted.name}{wanted.specifier}")
    if missing:
        sys.exit(
            f"Packages are missing. Run: {shlex.join([sys.executable, '-m', 'pip', 'install', *missing])}"
        )


if __name__ == "__main__":
    main()
