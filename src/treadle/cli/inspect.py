"""`treadle inspect`."""

import io
import signal
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from treadle.cli._shared import Code, Devices, Json, import_code, print_json
from treadle.errors import InputError
from treadle.storage import Location, locate
from treadle.storage.outputs import picture
from treadle.terminal import plural, printable, say, warn

_SHEET = picture("treadle inspect", "--images")


def command(
    path: Annotated[
        str,
        typer.Argument(metavar="DATASET", help="A dataset or token files; with --step or --spike, a run."),
    ],
    overrides: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="With --spike: keys such as mesh.fsdp=1."),
    ] = None,
    documents: Annotated[
        bool, typer.Option("--documents", help="Print each document, as a JSON string a line.")
    ] = False,
    loss: Annotated[
        bool,
        typer.Option("--loss", help="Print each record's stretches under the loss, as a JSON list a line."),
    ] = False,
    verify: Annotated[
        bool, typer.Option("--verify", help="Read every shard and check its checksum.")
    ] = False,
    step: Annotated[
        int | None, typer.Option(min=1, max=10**9, help="Show the batch of this step of a run.")
    ] = None,
    images: Annotated[
        Path | None, typer.Option(metavar="FILE.png", help="With --step: draw its images as a contact sheet.")
    ] = None,
    spike: Annotated[
        bool, typer.Option("--spike", help="Replay a run's largest spike, or --step, by row and layer.")
    ] = False,
    samples: Annotated[int, typer.Option(min=0, max=1000, help="Documents to show the start of.")] = 3,
    tokenizer: Annotated[
        str | None, typer.Option(help="The tokenizer that made other tools' token files.")
    ] = None,
    devices: Devices = None,
    code: Code = None,
    json: Json = False,
) -> None:
    """Show what is in a dataset, a step's exact batch, or the cause of a spike."""
    if spike and (documents or loss or verify or tokenizer):
        raise InputError("--spike is for a run. Drop --documents, --loss, --verify and --tokenizer.")
    if not spike and (overrides or devices):
        given = overrides[0] if overrides else "--devices"
        raise InputError(
            f"{given} goes only with --spike. Name one dataset or run, in quotes if it is a glob."
        )
    if images and (spike or not step):
        raise InputError("--images draws the batch of one step. Give a run and --step, without --spike.")
    import_code(code)
    if spike:
        return _replay(path, step, overrides or [], devices, json)
    if documents and (json or step):
        raise InputError("--documents goes with neither --json nor --step. Choose one.")
    if loss and (documents or json or step):
        raise InputError("--loss goes with none of --documents, --json and --step. Choose one.")
    from treadle.data import describe
    from treadle.data.store import dataset as store

    if step:
        corpus = _open_run(locate(path).absolute(), step)
        report = describe.describe_step(corpus, step)
        print_json(report) if json else _show_step(report)
        return _draw(corpus, step, images)
    dataset = _open_dataset(path, tokenizer)
    if verify:
        store.verify(dataset)
    if documents or loss:
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # So that `| head` ends it quietly.
        sys.stdout.writelines((describe.loss_as_json if loss else describe.documents_as_json)(dataset))
        return None
    report = describe.describe(dataset, samples) | {"verified": verify}
    return print_json(report) if json else _show_dataset(report, dataset)


def _open_dataset(path: str, tokenizer: str | None) -> Any:
    from treadle.data.paths import Opener, find, token_files
    from treadle.data.store.dataset import Dataset
    from treadle.data.tokenizer import load_tokenizer

    if (locate(path) / "config.json").is_file() and (locate(path) / "attempts").is_dir():
        raise InputError(f"{path} is a run. Choose a batch to show with --step, or use --spike.")
    origin = find(path)
    if isinstance(origin, Dataset) and tokenizer is None:
        return origin
    if not isinstance(origin, Dataset) and not token_files(origin):
        raise InputError(f"{path} is not a dataset or token files. Make one with `treadle prepare`.")
    return Opener(load_tokenizer(tokenizer or "byte")).open(origin)


def _open_run(folder: Location, step: int) -> Any:
    from treadle.research.loop.experiment import stored_config
    from treadle.research.loop.growing import stored_course

    config = stored_config(folder)
    if step > config.steps:
        warn(f"The run has {config.steps:,} steps. Step {step:,} would get this batch with --extend.")
    return stored_course(folder, config).corpus(step - 1)


def _replay(path: str, step: int | None, overrides: list[str], devices: int | None, json: bool) -> None:
    from treadle.parallel.cluster import group
    from treadle.parallel.cluster.start import simulate_devices
    from treadle.research.config.run import parse_overrides

    changes = parse_overrides(overrides)
    if devices:
        simulate_devices(devices)
    from treadle.research.analysis.replay import replay

    spike = replay(path, step, changes)
    if group.rank() == 0:
        print_json(spike.to_dict()) if json else _print(repr(spike))


def _show_dataset(report: dict[str, Any], dataset: Any) -> None:
    from treadle.data.prepare.account import account, warn_of_losses

    if dataset.manifest:
        warn_of_losses(dataset.manifest, dataset.tokenizer)
    lines = [account(dataset.manifest) if dataset.manifest else f"{plural(report['tokens'], 'token')}."]
    checked = ", and every checksum is right" if report["verified"] else ""
    shards = plural(report["shards"], "shard")
    lines += [f"Tokenizer {report['tokenizer']}, with {report['vocab_size']:,} ids. {shards}{checked}."]
    lines += [
        "",
        f"{'Length in tokens':>25}  {'Documents':>11}" + ("" if report["documents"] else "  (at the start)"),
    ]
    most = max((row["documents"] for row in report["histogram"]), default=1)
    for row in report["histogram"]:
        span, bar = f"{row['from']:,} to {row['to']:,}", "#" * -(-row["documents"] * 40 // most)
        lines.append(f"{span:>25}  {row['documents']:>11,}  {bar}")
    for sample in report["samples"]:
        lines += ["", f"--- at token {sample['position']:,}, {sample['tokens']:,} long", sample["text"]]
    _print("\n".join(lines))


def _show_step(report: dict[str, Any]) -> None:
    from treadle.data.describe import origin_of

    for number, row in enumerate(report["rows"]):
        source = f"{row['source']}, " if row["source"] else ""
        loss = f", {sum(row['weights']):,} targets under the loss" if "weights" in row else ""
        origin = f"{source}epoch {row['epoch']}, position {row['position']:,}"
        _print(f"--- step {report['step']}, row {number}: {origin}{loss}")
        for one in row["documents"]:
            _print(f"    {plural(one['tokens'], 'token')} from {origin_of(one)}")
        _print(row["text"])
        for name in (name for name in row if name.endswith("_text")):
            _print(f"    {name.removesuffix('_text')}:\n{row[name]}")
    if any(one["file"] is None for row in report["rows"] for one in row["documents"]):
        warn("The dataset does not record its documents' files and lines. Prepare it again to see them.")


def _draw(corpus: Any, step: int, path: Path | None) -> None:
    from treadle.data.describe import step_sheet

    if not path:
        return say("--images FILE.png draws this step's images.") if corpus.images else None
    if not corpus.images:
        raise InputError("The run trains on no images. Drop --images.")
    if path.suffix.lower() not in (".png", ".jpg", ".jpeg"):
        raise InputError(f"Cannot write {path}. Name a .png or .jpg file in a folder.")
    sheet, rows = step_sheet(corpus, step)
    _SHEET.write(path.expanduser(), _encoded(sheet, path.suffix.lower()))
    return say(f"The images of rows 0 to {rows - 1} are in {path}.")


def _encoded(sheet: Any, suffix: str) -> bytes:
    """The picture's file, with the mark by which a later call knows that it may replace it."""
    from PIL.PngImagePlugin import PngInfo

    file = io.BytesIO()
    if suffix == ".png":
        notes = PngInfo()
        notes.add_text("Software", _SHEET.writer)
        sheet.save(file, "PNG", pnginfo=notes)
    else:
        sheet.save(file, "JPEG", comment=_SHEET.writer)
    return file.getvalue()


def _print(text: str) -> None:
    encoding = sys.stdout.encoding or "utf-8"
    print(printable(text).encode(encoding, errors="backslashreplace").decode(encoding))
