"""Reads the scheduled HLO that `compiled.as_text()` gives: its instructions, and how often each one runs."""

import contextlib
import math
import operator
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from treadle.errors import TreadleError
from treadle.parallel.compiled import parts

MOST_TRIPS = 1 << 16
UNEVEN = "treadle_uneven_load"
"""The named scope of a loop that takes no trip on usual data: even loads, and documents that are not tiny."""
GROUPED = "treadle_grouped_matmul"
"""The named scope of the grouped matmul, whose kernel has no name of its own."""
CONTROL = ("while", "conditional", "call")
"""Opcodes that run the kernels of another computation one by one."""
VIEWS = ("parameter", "constant", "tuple", "get-tuple-element", "bitcast", "opt-barrier", "add-dependency")
"""Opcodes that run no kernel."""

_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "copy": int,
    "opt-barrier": int,
    "add": operator.add,
    "LT": operator.lt,
}
_COMPUTATION = re.compile(r"(ENTRY )?%([\w.\-]+) .*\{$")
_INSTRUCTION = re.compile(r"\s+(ROOT )?%([\w.\-]+) = (.*?) ([a-z][a-z0-9\-]*)\((.*?)\)(?:, (.*))?$")
_ARRAY = re.compile(r"\b([a-z]\w*)\[([\d,<=]*)\]")
_NAME = re.compile(r"%([\w.\-]+)")
_CALLS = re.compile(r"\b(?:calls|body|to_apply|\w+_computations?)=(%[\w.\-]+|\{[^}]*\})")
_METADATA = re.compile(r'\bmetadata=\{(?:[^"}]|"(?:[^"\\]|\\.)*")*\}')
_SCOPES = re.compile(r'\bop_name="((?:[^"\\]|\\.)*)"')
_ATTENTION = re.compile(r"fmha|attention|flash", re.IGNORECASE)


class UnreadableProgram(TreadleError):
    """The compiled code holds something that would make a count wrong if it were passed over."""


class HloArray(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def bytes(self) -> int:
        bits = re.match(r"[a-z]+(\d+)", self.dtype)
        return math.ceil(math.prod(self.shape) * (int(bits[1]) if bits else 8) / 8)


@dataclass
class Instruction:
    name: str
    result: str
    opcode: str
    operands: list[str]
    attributes: str
    literal: str = ""
    """A constant's value, or a parameter's number."""
    scopes: str = ""
    """The transforms and named scopes that JAX traced it in, and then its primitive."""

    @property
    def uneven(self) -> bool:
        """Whether it is the loop that the scope `UNEVEN` names."""
        return bool(re.search(rf"{UNEVEN}\)*/while$", self.scopes))

    @property
    def leaves_running(self) -> bool:
        """Whether later instructions run beside what it has started."""
        return self.opcode.endswith(("-start", "-update")) and '"is_sync":true' not in self.attributes

    @property
    def bytes(self) -> int:
        return sum(array.bytes for array in self.arrays)

    @cached_property
    def arrays(self) -> list[HloArray]:
        """The result, with tuples flattened."""
        matches = _ARRAY.findall(self.result)
        return [HloArray(dtype, numbers(sizes)) for dtype, sizes in matches if dtype != "token"]

    @cached_property
    def calls(self) -> list[str]:
        """The computations that it runs. A reduction's function and a loop's condition are left out."""
        if "to_apply=" in self.attributes and not self.opcode.startswith("call"):
            return []
        return [name for names in _CALLS.findall(self.attributes) for name in _NAME.findall(names)]

    @cached_property
    def target(self) -> str:
        """The library function behind a custom call, or else nothing."""
        return self.find(r'custom_call_target="([^"]*)"') or ""

    @property
    def is_matmul(self) -> bool:
        is_library = re.search("gemm|matmul|blockScaledDot", self.target)
        return self.opcode in ("dot", "ragged-dot", "scaled-dot") or bool(is_library) or self.is_grouped

    @property
    def is_grouped(self) -> bool:
        """Whether it is Mosaic's grouped matmul."""
        return self.target.startswith("mosaic_gpu") and GROUPED in self.scopes

    @property
    def is_attention(self) -> bool:
        return bool(_ATTENTION.search(self.target))

    def find(self, pattern: str) -> str | None:
        match = re.search(pattern, self.attributes)
        return match[1] if match else None

    def refuse(self, why: str) -> UnreadableProgram:
        return UnreadableProgram(
            f"Cannot account for {self.opcode} %{self.name} in the compiled step: {why}. "
            "Report this, with your JAX version."
        )


def numbers(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)))


class Module:
    """The computations of one program, each a dict of its instructions in the order in which they start."""

    def __init__(self, text: str) -> None:
        self.computations: dict[str, dict[str, Instruction]] = {}
        self.roots: dict[str, str] = {}
        self.name = "".join(re.findall(r"^HloModule ([\w.\-]+)", text[:200]))
        self.entry = current = ""
        last = None
        for line in text.splitlines():
            if match := _COMPUTATION.match(line):
                current, last = match[2], None
                self.computations[current] = {}
                self.entry = current if match[1] else self.entry
            elif current and (match := _INSTRUCTION.match(line)):
                root, name, result, opcode, operands, attributes = match.groups("")
                # Metadata holds the names of users' functions, which may look like anything.
                scopes = "".join(_SCOPES.findall(attributes)[:1])
                attributes = _METADATA.sub("", attributes)
                last = Instruction(
                    name, result, opcode, _NAME.findall(operands), attributes, operands[:24], scopes
                )
                self.computations[current][name] = last
                if root:
                    self.roots[current] = name
            elif last:
                last.attributes += line  # A kernel's settings can span lines.
        if not self.entry:
            raise UnreadableProgram("This text has no ENTRY computation. Pass a compiled step's as_text().")

    def holds(self, instruction: Instruction, wanted: Callable[[Instruction], bool]) -> bool:
        """Whether the instruction, or any that it calls, is `wanted`."""
        inside = (inner for name in instruction.calls for inner in self.computations[name].values())
        return wanted(instruction) or any(self.holds(inner, wanted) for inner in inside)

    def kind_of(self, kernel: Instruction) -> str:
        """Its kind of work: "attention", "matmuls", or else "memory"."""
        if self.holds(kernel, lambda inner: inner.is_attention):
            return "attention"
        return "matmuls" if self.holds(kernel, lambda inner: inner.is_matmul) else "memory"

    def part_of(self, instruction: Instruction) -> str:
        return self._parts.get(instruction.name) or parts.OTHER

    @cached_property
    def _parts(self) -> dict[str, str]:
        """What the compiler made itself has no scopes. It goes with its contents, or else its neighbours."""
        named: dict[str, str] = {}
        for computation in self.computations.values():  # Those that are called come first.
            for name, instruction in computation.items():
                inside = [inner for callee in instruction.calls for inner in self.computations[callee]]
                related = [] if "/" in instruction.scopes else inside + instruction.operands
                votes = Counter(named[other] for other in related if named.get(other))
                named[name] = parts.part_of(instruction.scopes) or max(
                    votes, key=votes.__getitem__, default=""
                )
            for name, instruction in reversed(computation.items()):
                for operand in instruction.operands:
                    if not (named[operand] or "/" in computation[operand].scopes):
                        named[operand] = named[name]
        return named

    def walk(self, wanted: Callable[[Instruction], bool]) -> Iterator["Site"]:
        """Every `wanted` instruction that a run reaches. Each branch of a conditional counts as taken."""
        entry = self.computations[self.entry]
        for instruction in entry.values():
            yield from self.within(Site(instruction, entry, 1, None), wanted)

    def within(self, site: "Site", wanted: Callable[[Instruction], bool]) -> Iterator["Site"]:
        """As `walk`, for one instruction and what it calls."""
        instruction = site.instruction
        if wanted(instruction):
            yield site
        elif not instruction.opcode.endswith(("-done", "-update")) and self.holds(instruction, wanted):
            runs = site.runs * self.trips(site)
            for callee in (self.computations[name] for name in instruction.calls):
                for inner in callee.values():
                    yield from self.within(Site(inner, callee, runs, site), wanted)

    def trips(self, site: "Site") -> int:
        """How often one run of the instruction runs what it calls."""
        loop = site.instruction
        if loop.opcode != "while":
            return 1
        if loop.uneven:
            return 0
        if known := loop.find(r'"known_trip_count":\{"n":"(\d+)"'):
            return int(known)
        # XLA drops its count when it peels a trip off a loop, and has none for the loop over microbatches.
        # So the loop's counters are run here.
        body, condition = loop.calls[0], loop.find(r"condition=%([\w.\-]+)") or ""

        def counters(where: dict[str, Instruction], state: str, parameters: list[Any]) -> dict[int, int]:
            counters = {}
            for at, name in enumerate(where[state].operands):
                if where[name].arrays == [HloArray("s32", ())]:
                    with contextlib.suppress(LookupError, ValueError):
                        counters[at] = self._scalar(where, name, parameters)
            return counters

        with contextlib.suppress(LookupError, ValueError):
            state = counters(site.computation, loop.operands[0], [])
            for trips in range(MOST_TRIPS):
                if not self._scalar(self.computations[condition], self.roots[condition], [state]):
                    return trips
                state = counters(self.computations[body], self.roots[body], [state])
        raise loop.refuse("the compiler does not know how often this loop runs")

    def _scalar(self, computation: dict[str, Instruction], name: str, parameters: list[Any]) -> Any:
        """The value of a counter's arithmetic. Anything else raises LookupError or ValueError."""
        instruction = computation[name]
        inputs = [self._scalar(computation, operand, parameters) for operand in instruction.operands]
        match instruction.opcode:
            case "constant":
                return int(instruction.literal)
            case "parameter":
                return parameters[int(instruction.literal)]
            case "get-tuple-element":
                return inputs[0][int(instruction.find(r"index=(\d+)") or "")]
            case "fusion":
                fused = instruction.calls[0]
                return self._scalar(self.computations[fused], self.roots[fused], inputs)
        return _ARITHMETIC[instruction.find(r"direction=(\w+)") or instruction.opcode](*inputs)


class Site(NamedTuple):
    """An instruction in its place: among its neighbours, run so many times, and called from where."""

    instruction: Instruction
    computation: dict[str, Instruction]
    runs: int
    caller: "Site | None"

    @property
    def alternatives(self) -> int:
        """How many ways a run can take through the conditionals around it."""
        if not self.caller:
            return 1
        around = self.caller.instruction
        return self.caller.alternatives * (len(around.calls) if around.opcode == "conditional" else 1)

    @property
    def inputs(self) -> list[HloArray]:
        return [array for name in self.instruction.operands for array in self.computation[name].arrays]
