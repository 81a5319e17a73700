"""`treadle cache`."""

import time
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli._shared import Json, print_json
from treadle.errors import InputError, suggest
from treadle.terminal import plural, printable, say

_FORCE = "If no run needs them, add --force."

command = typer.Typer(help="List or prune the cache of prepared text.", rich_markup_mode=None)


@command.callback(invoke_without_command=True)
def _list_by_default(context: typer.Context, json: Json = False) -> None:
    if context.invoked_subcommand is None:
        list_entries(json)


@command.command("list")
def list_entries(json: Json = False) -> None:
    """Show each entry's size, last use and sources. This is the default."""
    from treadle.data import cache

    entries = cache.entries()
    if json:
        return print_json({"folder": str(cache.folder()), "entries": entries})
    _show(entries)
    return say(f"{cache.folder()} holds {_total(entries)}.")


@command.command()
def prune(
    names: Annotated[
        list[str] | None, typer.Argument(metavar="[ENTRY...]", help="The entries. Default: all.")
    ] = None,
    older_than: Annotated[
        float | None, typer.Option(min=0, metavar="DAYS", help="Only those last used longer ago.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only show what would go.")] = False,
    force: Annotated[
        bool, typer.Option("--force", help="Also remove those that could not be prepared again.")
    ] = False,
    json: Json = False,
) -> None:
    """Remove entries that no process is using, and that training can prepare again when it needs them."""
    from treadle.data import cache
    from treadle.data.cache import last_copies

    entries = {entry["name"]: entry for entry in cache.entries()}
    for name in names or []:
        if name not in entries:
            raise InputError(f"The cache has no entry {name}. {suggest(name, entries or ['none'])}")
    reasons = {} if force else last_copies([Path(entry["path"]) for entry in entries.values()])
    for name in names or []:
        if name in reasons:
            raise InputError(f"{name} may be the last copy of a run's tokens: {reasons[name]}. {_FORCE}")
    removed: list[dict[str, Any]] = []
    in_use: list[dict[str, Any]] = []
    last: list[dict[str, Any]] = []
    for name in dict.fromkeys(names or entries):
        entry = entries[name]
        if older_than is not None and time.time() - entry["last_used"] <= older_than * 86400:
            continue
        if name in reasons:
            last.append(entry | {"reason": reasons[name]})
        else:
            gone = not entry["used_on"] if dry_run else cache.remove(name)
            (removed if gone else in_use).append(entry)
    if json:
        return print_json({"removed": removed, "in_use": in_use, "last_copies": last, "dry_run": dry_run})
    _show(removed)
    kept = f" In use, and so kept: {_total(in_use)}." if in_use else ""
    if last:
        kept += f"\nKept as the last copy of their tokens: {_total(last)}. {_FORCE}"
        kept += "".join(f"\n  {entry['name']}: {entry['reason']}" for entry in last)
    return say(f"{'Would remove' if dry_run else 'Removed'} {_total(removed)}.{kept}")


def _total(entries: list[dict[str, Any]]) -> str:
    return f"{plural(len(entries), 'dataset')} ({sum(entry['bytes'] for entry in entries) / 1e6:,.1f} MB)"


def _show(entries: list[dict[str, Any]]) -> None:
    from treadle.data.prepare.account import some

    for entry in entries:
        when = time.strftime("%Y-%m-%d %H:%M", time.localtime(entry["last_used"]))
        used = f"in use on {some(entry['used_on'])}" if entry["used_on"] else f"last used {when}"
        content = f"{entry['tokenizer']}: {some(entry['sources'])}" if entry["sources"] else "unfinished"
        print(printable(f"{entry['name']}  {entry['bytes'] / 1e6:>9,.1f} MB  {used:<26}  {content}"))
