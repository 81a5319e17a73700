"""For a test that repeats one check on many cases."""

import pytest


def in_ci(cases, *kept):
    """`cases` for `parametrize`. CI runs those at the places `kept`, and `make soak` the others."""
    return [
        case
        if place in kept
        else pytest.param(*(case if isinstance(case, tuple) else [case]), marks=pytest.mark.soak)
        for place, case in enumerate(cases)
    ]
