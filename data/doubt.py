"""What reading or encoding a record raises where it cannot tell what was meant."""

OR_LENIENT = "To take the data as it stands, add --no-strict (data.strict=false in a config)."


class Doubt(ValueError):
    """A record can be read, but perhaps not as it was meant. `fix` is the sentences that settle it."""

    def __init__(self, reason: str, fix: str, *, skippable: bool = False) -> None:
        """`skippable` says that --skip-bad may leave the record out, since the fault is its own."""
        super().__init__(reason)
        self.fix, self.skippable = fix, skippable
