"""`treadle plan`."""

import os
from typing import Annotated

import typer

from treadle.cli._shared import Code, Json, config_from, print_json
from treadle.terminal import console, results


def command(
    arguments: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[RECIPE] [KEY=VALUE]...", help="A name, file.py:function, config.json or hf:NAME."
        ),
    ] = None,
    cluster: Annotated[
        str, typer.Option(help="dgx-a100, dgx-h100, dgx-h200, dgx-b200, gb200-nvl72 or a TOML description.")
    ] = "dgx-h100",
    nodes: Annotated[int, typer.Option(help="How many of the cluster's nodes.")] = 1,
    search: Annotated[
        bool, typer.Option("--search", help="Find the best mesh, microbatches and remat. Keys given stay.")
    ] = False,
    details: Annotated[
        bool, typer.Option("--details", help="Add the tables of memory, collectives and time.")
    ] = False,
    json: Json = False,
    code: Code = None,
) -> None:
    """Compile the training step for a cluster that is not here: memory, collectives and a time estimate."""
    os.environ["JAX_PLATFORMS"] = "cpu"  # A GPU that is here stays free.
    os.environ["TF_CPP_MIN_LOG_LEVEL"] = "3"  # XLA reads it as it loads, and then logs only a crash.
    _, config = config_from(arguments, code=code)
    given = [argument.partition("=")[0] for argument in arguments or [] if "=" in argument]

    from treadle.experiments.plan.planner import plan
    from treadle.experiments.plan.report import Report

    with console.status("Compiling"):
        planned = plan(config, cluster, nodes, search=search, keep=given)
    if json:
        print_json(planned.to_dict())
    else:
        Report(planned, details).show(results)
