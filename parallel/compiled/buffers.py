"""What a compiled step holds in memory at its peak, by name.

XLA tells only the total. So this follows each array through the schedule, from the instruction that makes it
to its last use. The sum comes near the compiler's, which also counts the gaps between buffers.
"""

import re
from collections import Counter
from dataclasses import dataclass
from typing import Any

from treadle.parallel.compiled.hlo import CONTROL, HloArray, Instruction, Module
from treadle.parallel.compiled.traffic import UPDATES, results_of

SMALLEST = 1 << 20


@dataclass(frozen=True)
class Buffers:
    """Arrays that are alike."""

    name: str
    """A part of the model or, for the step's arguments, "weights", "optimizer state" and the like."""
    array: str
    """Such as bf16[32,8192,14336]."""
    count: int
    bytes: int
    """Of all of them."""


@dataclass(eq=False)
class _Buffer:
    name: str
    array: HloArray


def at_the_peak(module: Module) -> list[Buffers]:
    """Largest first, without those under a MiB."""
    entry = module.computations[module.entry].values()
    arguments = [
        _Buffer(_argument_name(instruction), array)
        for instruction in entry
        if instruction.opcode == "parameter"
        for array in instruction.arrays
    ]
    alike = Counter((buffer.name, buffer.array) for buffer in arguments + _peak(module, module.entry))
    groups = [
        Buffers(name, f"{array.dtype}[{','.join(map(str, array.shape))}]", count, count * array.bytes)
        for (name, array), count in alike.items()
    ]
    return sorted((group for group in groups if group.bytes >= SMALLEST), key=lambda group: -group.bytes)


def _peak(module: Module, name: str) -> list[_Buffer]:
    """The buffers that a computation has made and still needs, when those are largest.

    A step's results replace its state, and a loop's replace what it was given, so neither is counted.
    """
    computation = module.computations[name]
    values: dict[str, Any] = {}  # A buffer, None for one of the caller's, or a list of values.
    first: dict[_Buffer, int] = {}
    last: dict[_Buffer, int] = {}
    for at, instruction in enumerate(computation.values()):
        operands = [values[operand] for operand in instruction.operands]
        values[instruction.name] = _value(module, instruction, operands)
        if instruction.opcode != "get-tuple-element":
            last |= dict.fromkeys(_leaves([operands, values[instruction.name]]), at)
        for buffer in _leaves(values[instruction.name]):
            first.setdefault(buffer, at)
    for buffer in _leaves(values[module.roots[name]]):
        first.pop(buffer, None)
    changes = Counter[int]()
    for buffer, at in first.items():
        changes[at] += buffer.array.bytes
        changes[last[buffer] + 1] -= buffer.array.bytes
    held, most, when, inside_then = 0, -1, 0, list[_Buffer]()
    for at, instruction in enumerate(computation.values()):
        held += changes[at]
        callees = instruction.calls if instruction.opcode in CONTROL else []
        inside = max((_peak(module, callee) for callee in callees), key=_size, default=[])
        if held + _size(inside) > most:
            most, when, inside_then = held + _size(inside), at, inside
    return [buffer for buffer, at in first.items() if at <= when <= last[buffer]] + inside_then


def _value(module: Module, instruction: Instruction, operands: list[Any]) -> Any:
    opcode = instruction.opcode
    if opcode in ("parameter", "constant"):
        return None
    if opcode == "tuple":
        return operands
    if opcode in ("bitcast", "opt-barrier", "add-dependency", "while") or opcode.endswith("-update"):
        return operands[0]
    if opcode == "get-tuple-element":
        whole = operands[0]  # A kernel's nested results are kept as one flat list.
        return whole[int(instruction.find(r"index=(\d+)") or 0)] if isinstance(whole, list) else whole
    if opcode.endswith("-done"):
        return operands[0][1]
    arrays = instruction.arrays
    if opcode.endswith("-start"):  # Its type lists its operands first, which it keeps until it is done.
        arrays = arrays[len(operands) :] if opcode != "all-reduce-start" else arrays
        arrays = [array for array in arrays if array.shape] or arrays
    made: list[Any] = [_Buffer(module.part_of(instruction), array) for array in arrays]
    for at, operand in _updated_in_place(module, instruction).items():
        made[at] = operands[operand]
    value = made if len(made) != 1 or (instruction.result[0] == "(" and "-start" not in opcode) else made[0]
    return [operands, value] if opcode.endswith("-start") else value


def _updated_in_place(module: Module, instruction: Instruction) -> dict[int, int]:
    """For each result that is written over an operand, that operand's place."""
    if instruction.opcode in UPDATES:
        return {0: 0}
    if not instruction.opcode.startswith("fusion"):
        aliases = re.findall(r"\{(\d*)\}: \((\d+), \{\}\)", instruction.attributes)
        return {int(result or 0): int(operand) for result, operand in aliases}
    body, places = module.computations[instruction.calls[0]], {}
    for at, result in enumerate(results_of(body, module.roots[instruction.calls[0]])):
        if (
            result.opcode in UPDATES
            and (old := results_of(body, result.operands[0])[0]).opcode == "parameter"
        ):
            places[at] = int(old.literal)
    return places


def _leaves(value: Any) -> list[_Buffer]:
    if isinstance(value, list):
        return [buffer for item in value for buffer in _leaves(item)]
    return [] if value is None else [value]


def _size(buffers: list[_Buffer]) -> int:
    return sum(buffer.array.bytes for buffer in buffers)


def _argument_name(parameter: Instruction) -> str:
    """From the name that JAX gives it, such as state['weights']['embed']."""
    words = re.findall(r"\w+", parameter.scopes) or ["arguments"]
    name = words[1] if words[0] == "state" and len(words) > 1 else words[0]
    return {"optimizer": "optimizer state", "frozen": "frozen weights"}.get(name, name)
