"""Installs Treadle into a Python that already has JAX for CUDA, as in NVIDIA's images. Arguments are extras.

A plain `pip install .` would add DALI for CUDA 12 over the image's own, and replace a JAX outside the
tested range. This asks pip for everything else, and holds the image's GPU packages at their versions.
"""

import re
import subprocess
import sys
import tempfile
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parent
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]
THE_IMAGES = re.compile(r"jax(lib|-cuda.*)?|flax|nvidia-.*")


def wanted_and_held(installed: dict[str, str], extras: list[str]) -> tuple[list[str], list[str]]:
    """The requirements to install, and the constraints that keep what the image has."""
    cuda = next((major for major in (13, 12) if f"jax-cuda{major}-plugin" in installed), None)
    if cuda is None:
        sys.exit(f'{sys.executable} has no JAX for CUDA. Run make install, or pip install ".[cuda13]".')
    optional = PROJECT["optional-dependencies"]
    if unknown := [extra for extra in extras if extra not in optional]:
        sys.exit(f"There is no extra {unknown[0]}. Choose from: {' '.join(optional)}.")
    wanted = []
    for requirement in [*PROJECT["dependencies"], *(each for extra in extras for each in optional[extra])]:
        name = re.split(r"[^\w.-]", requirement)[0]
        if name.startswith("nvidia-dali"):
            if not any(each.startswith("nvidia-dali") for each in installed):
                wanted.append(requirement.replace(name, f"nvidia-dali-cuda{cuda}0"))
        elif not THE_IMAGES.fullmatch(name) or (name == "flax" and name not in installed):
            wanted.append(requirement)
    return wanted, [f"{name}=={version}" for name, version in installed.items() if THE_IMAGES.fullmatch(name)]


def main() -> None:
    installed = {each.name.lower().replace("_", "-"): each.version for each in metadata.distributions()}
    wanted, held = wanted_and_held(installed, sys.argv[1:])
    pip = [sys.executable, "-m", "pip", "install"]
    with tempfile.NamedTemporaryFile("w", suffix=".txt") as constraints:
        print(*held, sep="\n", file=constraints, flush=True)
        if subprocess.run([*pip, "--constraint", constraints.name, *wanted]).returncode:
            sys.exit("pip could not install the dependencies beside the image's JAX. Its reason is above.")
    sys.exit(subprocess.run([*pip, "--no-deps", ROOT]).returncode)


if __name__ == "__main__":
    main()
