"""Which hosts the next start of a job takes, given how each has fared and how many the run can use."""

from collections import Counter
from collections.abc import Collection, Iterable

STRIKES = 2
"""The failures after which a host is left out, even if the job must shrink for that."""


class Roster:
    def __init__(self, hosts: list[str], fewest: int, most: int) -> None:
        self._hosts = hosts
        self.counts = set(range(fewest, most + 1))
        """The numbers of hosts that the job may run on."""
        self.strikes: Counter[str] = Counter()

    def blame(self, hosts: Iterable[str], strikes: int = 1) -> None:
        for host in set(hosts):
            self.strikes[host] += strikes

    def choose(self, answering: Collection[str]) -> list[str]:
        """As many sound hosts as the run can use, in the order given. Empty if too few answer.

        A spare is taken before a host that has failed at all. One that keeps failing is taken only if the job
        could not run without it.
        """
        best_first = sorted((host for host in self._hosts if host in answering), key=self.strikes.__getitem__)
        sound = sum(self.strikes[host] < STRIKES for host in best_first)
        possible = [count for count in self.counts if count <= len(best_first)]
        count = max((count for count in possible if count <= sound), default=min(possible, default=0))
        return sorted(best_first[:count], key=self._hosts.index)
