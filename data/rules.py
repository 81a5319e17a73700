"""How strictly records are read, and what a reader raises where it cannot tell what was meant."""

from dataclasses import dataclass

RECORD_LIMIT = 48 * 2**20
"""Bytes in one record: parsing takes up to eight times as many. Plain text has no records, and no limit."""


@dataclass(frozen=True)
class Rules:
    """The config's `data.strict` and `data.ignore_fields`."""

    strict: bool = True
    """False takes each record as it stands: none is refused on a doubt, mended or left out."""
    ignore_fields: tuple[str, ...] = ()

    def ignores(self, name: str) -> bool:
        return any(name.lower() == ignored.lower() for ignored in self.ignore_fields)


STRICT = Rules()


OR_LENIENT = "To take the data as it stands, add --no-strict (data.strict=false in a config)."


class Doubt(ValueError):
    """A record can be read, but perhaps not as it was meant. `fix` is the sentences that settle it."""

    def __init__(self, reason: str, fix: str, *, skippable: bool = False) -> None:
        """`skippable` says that --skip-bad may leave the record out, since the fault is its own."""
        super().__init__(reason)
        self.fix, self.skippable = fix, skippable
