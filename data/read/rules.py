"""How strictly records are read."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Rules:
    """The config's `data.strict` and `data.ignore_fields`."""

    strict: bool = True
    """False takes each record as it stands: none is refused on a doubt, mended or left out."""
    ignore_fields: tuple[str, ...] = ()

    def ignores(self, name: str) -> bool:
        return any(name.lower() == ignored.lower() for ignored in self.ignore_fields)


STRICT = Rules()
