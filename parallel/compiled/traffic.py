"""The bytes that one kernel of a compiled step reads and writes in the device's memory.

An array that is sliced, gathered from or updated in place counts by the part that is touched. Whatever a
kernel reads twice counts once, as if it stayed in the cache.
"""

import math
from collections import defaultdict

from treadle.parallel.compiled.hlo import VIEWS, Instruction, Module

_PICKS = ("slice", "dynamic-slice", "gather")  # They read as much of their first operand as they give.
UPDATES = {"dynamic-update-slice": 1, "scatter": 2}  # Which operand holds what is written.


def touched_bytes(module: Module, kernel: Instruction, neighbours: dict[str, Instruction]) -> float:
    """`neighbours` is the computation that holds `kernel`."""
    if kernel.opcode in VIEWS or kernel.opcode.endswith("-done") or kernel.target == "AllocateBuffer":
        return 0
    if kernel.calls:
        return _through(module.computations[kernel.calls[0]], module.roots[kernel.calls[0]])
    inputs = {
        name: Instruction(name, neighbours[name].result, "parameter", [], "") for name in kernel.operands
    }
    return _through(inputs | {kernel.name: kernel}, kernel.name)


def _through(body: dict[str, Instruction], root: str) -> float:
    """Works back from the results to the share of each instruction's value that they need."""
    whole: dict[str, float] = defaultdict(float)  # Users that go element by element need the same ones.
    picked: dict[str, float] = defaultdict(float)  # Those that pick are taken to need different ones.
    total, in_place = 0.0, set()
    for result in results_of(body, root):
        whole[result.name] = 1
        if result.opcode in UPDATES:
            in_place.add(result.name)
            written = _elements(body[result.operands[UPDATES[result.opcode]]]) / _elements(result)
            total += result.bytes * min(1, written) * (2 if result.opcode == "scatter" else 1)
        else:
            total += result.bytes
    for instruction in reversed(body.values()):
        share = min(1, max(whole[instruction.name], picked[instruction.name]))
        if instruction.opcode == "parameter":
            total += share * instruction.bytes
        if instruction.opcode == "tuple" or not share:
            continue
        for at, name in enumerate(instruction.operands):
            if at == 0 and instruction.name in in_place:
                continue
            of_operand = share * _elements(instruction) / _elements(body[name])
            if at == 0 and instruction.opcode in _PICKS:
                picked[name] += of_operand
            else:
                whole[name] = max(whole[name], of_operand if instruction.opcode == "broadcast" else share)
    return total


def results_of(body: dict[str, Instruction], root: str) -> list[Instruction]:
    """The instructions of a fusion that make its results."""
    instruction = body[root]
    if instruction.opcode not in ("tuple", "bitcast"):
        return [instruction]
    return [result for name in instruction.operands for result in results_of(body, name)]


def _elements(instruction: Instruction) -> int:
    return max([1, *(math.prod(array.shape) for array in instruction.arrays)])
