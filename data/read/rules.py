"""How strictly records are read, and the doubt that stops a strict reading."""

from dataclasses import dataclass

OR_LENIENT = "To take the data as it stands, add --no-strict (data.strict=false in a config)."


@dataclass(frozen=True)
class Rules:
    """The config's `data.strict` and `data.ignore_fields`."""

    strict: bool = True
    """False takes each record as it stands: none is refused on a doubt, mended or left out."""
    ignore_fields: tuple[str, ...] = ()

    def ignores(self, name: str) -> bool:
        return any(name.lower() == ignored.lower() for ignored in self.ignore_fields)


STRICT = Rules()


class Doubt(ValueError):
    """A record can be read, but perhaps not as it was meant. `fix` is the sentences that settle it."""

    def __init__(self, reason: str, fix: str, *, skippable: bool = False) -> None:
        """`skippable` says that --skip-bad may leave the record out, since the fault is its own."""
        super().__init__(reason)
        self.fix, self.skippable = fix, skippable
