"""What one listing showed, which then answers questions about names and sizes with no further request."""

from collections import defaultdict
from collections.abc import Iterator

from treadle.buckets.stores import Stat


class Listing:
    """It answers as a `Store` does, for `root` and what lies below it."""

    def __init__(self, root: str, stats: dict[str, Stat]) -> None:
        self._root, self.stats = root, stats
        self._children: dict[str, set[str]] = defaultdict(set)
        for path in stats:
            while path != root and path not in (beside := self._children[folder := path.rpartition("/")[0]]):
                beside.add(path)
                path = folder

    def covers(self, path: str) -> bool:
        return f"{path}/".startswith(f"{self._root}/")

    def stat(self, path: str) -> Stat:
        if path not in self.stats:
            raise FileNotFoundError(path)
        return self.stats[path]

    def files(self, folder: str) -> Iterator[tuple[str, Stat]]:
        return ((path, stat) for path, stat in self.stats.items() if path.startswith(f"{folder}/"))

    def children(self, folder: str) -> Iterator[str]:
        return iter(self._children.get(folder, ()))

    def is_folder(self, path: str) -> bool:
        return path in self._children
