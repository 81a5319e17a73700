"""A comparison as HTML. Figures are inline images and there is no script, so one file is the whole report."""

import base64

from treadle.experiments.ablation import plots
from treadle.experiments.ablation.findings import Findings
from treadle.experiments.ablation.scaling import PowerLaw
from treadle.research.display.figures import Figure
from treadle.research.display.table import DisplayTable, escape_html
from treadle.research.sections import spell

_HEAD = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Treadle comparison</title>
<style>
body { font: 15px/1.5 system-ui, sans-serif; max-width: 64rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.15rem; margin-top: 2rem }
table { border-collapse: collapse; display: block; overflow-x: auto; font-variant-numeric: tabular-nums }
th, td { padding: .3rem 1.2rem .3rem 0; border-bottom: 1px solid #d0d7de; vertical-align: top }
.verdicts td:nth-child(5) { white-space: nowrap }
label { margin-right: 1rem; cursor: pointer }
.tabs > img { display: none }
%s
</style>
"""


def summary_html(comparison: Findings) -> str:
    return _verdicts(comparison) + _image(plots.draw_curves(comparison, "steps"), "Curves against steps")


def report_html(comparison: Findings, fit: PowerLaw | None = None) -> str:
    tabs = "\n".join(
        f"#{axis}:checked ~ img:nth-of-type({n}) {{ display: block }}" for n, axis in enumerate(plots.AXES, 1)
    )
    parts = [_HEAD % tabs, f"<h1>{escape_html(f'{comparison.metric} against {comparison.baseline}')}</h1>"]
    parts.append(_verdicts(comparison))
    if figure := plots.draw_differences(comparison):
        parts.append(_image(figure, "Differences from the baseline, with a dot for each seed"))

    parts.append(
        '<h2>Curves</h2><p>The mean, in a band from the lowest seed to the highest.</p><div class="tabs">'
    )
    for axis, label in plots.AXES.items():
        checked = " checked" * (axis == "steps")
        parts.append(
            f'<input type="radio" name="axis" id="{axis}"{checked}> <label for="{axis}">{label}</label>'
        )
    parts += [
        _image(plots.draw_curves(comparison, axis), f"Curves against {label}")
        for axis, label in plots.AXES.items()
    ]
    parts.append("</div>")

    if fit:
        parts.append(
            f"<h2>Scaling</h2><p>{escape_html(repr(fit))}</p>{_image(fit.plot(), 'The fitted curve')}"
        )
    rows = [
        (
            each.name,
            " ".join(f"{key}={spell(value)}" for key, value in each.changes.items()),
            ", ".join(f"{seed}: {value:.5g}" for seed, value in each.values.items()),
        )
        for each in comparison.variants
    ]
    columns = ("variant", "keys that differ from the baseline's", f"{comparison.metric} by seed")
    parts.append(f"<h2>Runs</h2>{DisplayTable(columns, rows)._repr_html_()}</html>\n")
    return "\n".join(parts)


def _verdicts(comparison: Findings) -> str:
    warnings = "".join(f"<p><b>Warning:</b> {escape_html(each)}</p>" for each in comparison.warnings)
    table = f'<div class="verdicts">{comparison.table()._repr_html_()}</div>'
    return f"{table}<p>{escape_html(comparison.caption)}</p>{warnings}"


def _image(figure: Figure, description: str) -> str:
    content = base64.b64encode(figure.image("svg")).decode()
    return f'<img alt="{description}" style="max-width:100%" src="data:image/svg+xml;base64,{content}">'
