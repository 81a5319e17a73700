"""What one function or file says, in a form that is the same on every version of Python."""

import ast
import contextlib
import dis
import functools
import linecache
import warnings
from collections.abc import Iterator
from pathlib import Path
from types import CodeType
from typing import Any, NamedTuple

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_VARIABLES = ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_DEREF")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD")
# They depend on lines, or on whether the function was compiled with its file or alone, as in a notebook.
_INCIDENTAL = ("NOP", "PUSH_NULL", "EXTENDED_ARG")
_CHANGING = {
    *("append", "appendleft", "extend", "insert", "pop", "popleft", "popitem", "remove", "discard"),
    *("add", "update", "setdefault", "clear"),
}

# What they give belongs to one process, and not to the experiment.
_PASSING = {"time", "monotonic", "perf_counter", "now", "getpid", "gethostname", "uuid4", "mkdtemp"}


class Uses(NamedTuple):
    names: set[tuple[str, ...]]
    """Each outer variable that a function reads, with the attributes that follow it."""
    assigned: set[str]
    """The outer variables and the attributes that it gives other values."""
    filled: set[str]
    """Those whose content it changes, if they are containers."""
    imported: set[str]
    """The modules that it imports itself. Dots lead a relative name."""


@functools.cache
def uses_of(code: CodeType) -> Uses:
    uses = Uses(set(), set(), set(), set())
    for part in _nested(code):
        chain: tuple[str, ...] = ()
        last_at: dict[Any, str] = {}  # By where an expression starts, the last name in it so far.
        steps = [step for step in dis.get_instructions(part) if step.opname not in _INCIDENTAL]
        for at, step in enumerate(steps):
            kind, name = step.opname, step.argval
            start = step.positions and (step.positions.lineno, step.positions.col_offset)
            if kind in _ATTRIBUTES and chain:
                chain += (name,)
            else:
                uses.names.update([chain] if chain else [])
                is_outer = kind in _VARIABLES and (kind != "LOAD_DEREF" or name in code.co_freevars)
                chain = (name,) if is_outer else ()
            if kind in ("STORE_SUBSCR", "DELETE_SUBSCR") or (kind in _ATTRIBUTES and name in _CHANGING):
                uses.filled.update([last_at[start]] if start in last_at else [])
            elif kind in ("STORE_GLOBAL", "STORE_ATTR") or (
                kind == "STORE_DEREF" and name in code.co_freevars
            ):
                uses.assigned.add(name)
            elif kind in _ATTRIBUTES or chain:
                last_at[start] = name
            elif kind == "IMPORT_NAME":
                uses.imported.update(_modules(steps[at - 2].argval, name, steps[at - 1].argval))
    return uses


@functools.cache
def text_of(code: CodeType) -> Any:
    """Its syntax tree. Where the source is lost, or was edited after it ran, its instructions."""
    linecache.checkcache(code.co_filename)
    tree, compiled = _parsed("".join(linecache.getlines(code.co_filename)))
    running = _instructions(code)
    for twin in compiled:
        if twin.co_qualname == code.co_qualname and _instructions(twin) == running:
            nodes = [node for node in ast.walk(tree) if isinstance(node, _DEFINITIONS)]
            return [_plain(node) for node in nodes if _first_line(node) == twin.co_firstlineno]
    return running


def origin_of(name: str, code: CodeType) -> tuple[list[Any], bool]:
    """The statements in the file of `code` that set a global, and whether they give a new value each time."""
    tree = _parsed("".join(linecache.getlines(code.co_filename)))[0]
    values = []
    for statement in tree.body:
        if isinstance(statement, ast.Assign | ast.AnnAssign) and statement.value:
            names = (
                x for x in ast.walk(statement) if isinstance(x, ast.Name) and isinstance(x.ctx, ast.Store)
            )
            values += [statement.value] if any(target.id == name for target in names) else []
    calls = [node.func for value in values for node in ast.walk(value) if isinstance(node, ast.Call)]
    return _plain(values), any(ast.unparse(call).rpartition(".")[2] in _PASSING for call in calls)


def read_file(path: Path) -> tuple[Any, set[str]]:
    """A whole file's syntax tree, and the modules that it imports. It does not run."""
    linecache.checkcache(str(path))
    tree, imported = _parsed("".join(linecache.getlines(str(path))))[0], set[str]()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            imported.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            imported.update(_modules(node.level, node.module or "", [alias.name for alias in node.names]))
    return _plain(tree), imported


def _modules(level: int, module: str, names: Any) -> list[str]:
    """What an import statement may load. Any of `names` may be a module too."""
    inner = [f"{module}.{name}".lstrip(".") for name in names or ()]
    return ["." * level + name for name in (module, *inner)]


@functools.lru_cache(maxsize=64)
def _parsed(source: str) -> tuple[ast.Module, list[CodeType]]:
    with contextlib.suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        tree = ast.parse(source)
        code = compile(tree, "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return tree, list(_nested(code))
    return ast.Module([], []), []


def _nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _nested(constant)


def _instructions(code: CodeType) -> list[Any]:
    steps = [step for step in dis.get_instructions(code) if step.opname not in _INCIDENTAL]
    offsets = [step.offset for step in steps]

    def argument(step: dis.Instruction) -> Any:
        if step.opcode in dis.hasjrel:
            return sum(offset < step.argval for offset in offsets)
        if isinstance(step.argval, CodeType):
            return _instructions(step.argval)
        return sorted(map(repr, step.argval)) if isinstance(step.argval, frozenset) else repr(step.argval)

    listed = [(step.opname.replace("LOAD_METHOD", "LOAD_ATTR"), argument(step)) for step in steps]
    return [code.co_varnames[: code.co_argcount + code.co_kwonlyargcount], *listed]


def _first_line(node: Any) -> int:
    return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))


def _plain(node: Any) -> Any:
    """Without docstrings and annotations, and without the empty fields that newer Pythons add."""
    if isinstance(node, list):
        return [_plain(item) for item in node if not _is_docstring(item)]
    if isinstance(node, ast.Constant):
        return repr(node.value)
    if isinstance(node, ast.JoinedStr):  # Some versions put empty text between the parts of an f-string.
        return ["JoinedStr", *(part for part in _plain(node.values) if part != "''")]
    if not isinstance(node, ast.AST):
        return node
    fields = [(name, _plain(x)) for name, x in ast.iter_fields(node) if name not in ("annotation", "returns")]
    return [type(node).__name__, *(field for field in fields if field[1] not in (None, []))]


def _is_docstring(node: Any) -> bool:
    return isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
