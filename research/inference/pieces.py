"""Requests to score, grouped so that what they have in common is read once."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

Pair = tuple[Sequence[int], Sequence[int]]
Target = tuple[int, int, int]  # A token's place, the token that should follow it, and whose request that is.


@dataclass
class Piece:
    """Tokens to read, and what is scored. Choices that differ only in their last token share one."""

    tokens: tuple[int, ...]
    targets: list[Target] = field(default_factory=list)
    branches: list[tuple[int, int]] = field(default_factory=list)
    """The place of each branch, and how many tokens before it belong to other branches."""

    def __len__(self) -> int:
        return len(self.tokens)


@dataclass
class Question:
    shared: tuple[int, ...]
    """Its context, less the last token, which starts each piece."""
    pieces: list[Piece]

    def __len__(self) -> int:
        return len(self.shared) + sum(map(len, self.pieces))

    def as_tree(self) -> Piece:
        """The context, and then each piece as a branch of it."""
        tree = Piece(self.shared)
        for piece in self.pieces:
            tree.branches.append((len(tree), len(tree) - len(self.shared)))
            tree.targets += [(len(tree) + at, token, request) for at, token, request in piece.targets]
            tree.tokens += piece.tokens
        return tree

    def apart(self) -> list[Piece]:
        """Each piece after a copy of the context."""
        return [Question(self.shared, [piece]).as_tree() for piece in self.pieces]


def questions_of(pairs: Iterable[Pair]) -> list[Question]:
    found: dict[tuple[int, ...], dict[tuple[int, ...], Piece]] = defaultdict(dict)
    for request, (context, continuation) in enumerate(pairs):
        tokens = (context[-1], *continuation[:-1])
        piece = found[tuple(context[:-1])].setdefault(tokens, Piece(tokens))
        piece.targets += [(at, token, request) for at, token in enumerate(continuation)]
    return [Question(shared, list(pieces.values())) for shared, pieces in found.items()]
