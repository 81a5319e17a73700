"""Which devices take part in a collective together, from any of XLA's spellings of replica groups."""

import re

import numpy as np

from treadle.parallel.compiled.hlo import Instruction, numbers

_LISTED = re.compile(r"\{((?:\{[\d, ]+\},? ?)*)\}")
_IOTA = re.compile(r"\[([\d,]+)\]<=\[([\d,]+)\](?:T\(([\d,]+)\))?")
_MESH = re.compile(
    r"mesh\[([^\]]*)\](?:, device_ids=\((?:\[([\d,]+)\](?:T\(([\d,]+)\))?|([\d,]+))\))? \{([^}]*)\}"
)
_AXIS = re.compile(r"""['"]?([^'",=: ]+)['"]?(?:=(\d+)|:\((\d+)\)(\d+))?""")


def device_groups(instruction: Instruction, devices: int) -> np.ndarray:
    """[group, member] positions in the flattened mesh. A permute's groups are its (source, target) pairs."""
    match = re.search(r"\b(?:replica_groups|source_target_pairs)=", instruction.attributes)
    text = instruction.attributes[match.end() :] if match else ""
    try:
        groups = _parse(text, devices)
    except (ValueError, KeyError):
        raise instruction.refuse(f"its groups are spelled {text[:60]!r}") from None
    if groups.max() >= devices:
        raise instruction.refuse(f"it names device {groups.max()}, and the mesh has {devices}")
    return groups


def _parse(text: str, devices: int) -> np.ndarray:
    if match := _LISTED.match(text):  # {{0,1},{2,3}}, or {} for all devices.
        listed = [numbers(group) for group in re.findall(r"\{[^}]*\}", match[1])]
        return np.array(listed) if listed else np.arange(devices)[None]
    if match := _IOTA.match(text):  # [2,2]<=[2,2]T(1,0)
        return _iota(match[2], match[3]).reshape(numbers(match[1]))
    if match := _MESH.match(text):  # mesh['a'=2,'b'=4], device_ids=(...) {'b':(1)2}
        sizes = {name: int(size) for name, size, _, _ in _AXIS.findall(match[1])}
        if match[4]:
            ids = np.array(numbers(match[4]))
        else:
            ids = _iota(match[2] or ",".join(map(str, sizes.values())), match[3])
        return _along(ids, sizes, match[5])
    raise ValueError(text)


def _iota(shape: str, order: str | None) -> np.ndarray:
    ids = np.arange(np.prod(numbers(shape))).reshape(numbers(shape))
    return ids.transpose(numbers(order)).ravel() if order else ids.ravel()


def _along(ids: np.ndarray, sizes: dict[str, int], axes: str) -> np.ndarray:
    """Groups that run along `axes`. The sub-axis 'b':(2)4 is the middle of b split as [2, 4, the rest]."""
    coordinates = dict(zip(sizes, np.unravel_index(np.arange(ids.size), tuple(sizes.values())), strict=True))
    members = 1
    for name, _, before, size in _AXIS.findall(axes):
        length = int(size or sizes[name])
        stride = sizes[name] // (int(before or 1) * length)
        # With its place along the sub-axis taken away, a device has the coordinates of its group's first.
        coordinates[name] = coordinates[name] - coordinates[name] // stride % length * stride
        members *= length
    firsts = np.ravel_multi_index(tuple(coordinates.values()), tuple(sizes.values()))
    return ids[np.argsort(firsts, kind="stable")].reshape(-1, members)
