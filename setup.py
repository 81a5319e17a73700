"""Refuses to build from a checkout whose package links are not links, which would give an empty package."""

from pathlib import Path

from setuptools import setup

root = Path(__file__).parent
for name in ("parallel", "data", "research", "experiments"):
    link = root / "src" / "treadle" / name
    # A source distribution (it has a PKG-INFO) holds the packages as real folders.
    if not (link.is_dir() and (link.is_symlink() or (root / "PKG-INFO").exists())):
        raise SystemExit(
            f"src/treadle/{name} must be a symbolic link to ../../{name}. "
            "Clone again with `git clone -c core.symlinks=true`."
        )

setup()
