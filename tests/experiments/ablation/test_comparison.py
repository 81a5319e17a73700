import base64
import cProfile
import csv
import json
import re
import shutil
from html.parser import HTMLParser
from xml.etree import ElementTree

import numpy as np
import pytest
from ablations import written_run
from scipy import stats

import treadle

BASE = [2.0, 2.2, 2.4]


def runs(folder, **variants):
    """Loose runs called NAME-seedN, each variant with a learning rate of its own."""
    return [
        written_run(folder / f"{name}-seed{seed}", value, seed, {"optim.lr": index + 1})
        for index, (name, values) in enumerate(variants.items())
        for seed, value in enumerate(values)
    ]


def verdicts(result):
    return {each.name: each.verdict for each in result.variants}


def test_runs_are_grouped_paired_and_judged(tmp_path):
    good, bad, unsure = [1.9, 2.099, 2.301], [2.5, 2.71, 2.89], [2.1, 2.15, 2.5]
    paths = runs(tmp_path, base=BASE, good=good, bad=bad, unsure=unsure, broken=[1.0, None, 1.0])
    result = treadle.compare(paths[0], reversed(paths[1:]), paths[0])
    assert verdicts(result) == {
        "base": "baseline",
        "good": "better",
        "bad": "worse",
        "unsure": "inconclusive",
        "broken": "failed",
    }
    assert result["bad"].mean == pytest.approx(2.7)
    expected = stats.ttest_rel(bad, BASE).confidence_interval(1 - 0.05 / 4)
    assert result["bad"].interval == pytest.approx(tuple(expected))
    assert result["bad"].changes == {"optim.lr": 3}
    assert f"{result['unsure'].more_seeds} more seeds" in repr(result)
    assert result.warnings == []
    assert verdicts(treadle.compare(tmp_path, baseline="bad"))["base"] == "better"
    assert verdicts(treadle.compare(paths, metric="mfu"))["bad"] == "better"


def test_one_seed_or_a_copy_is_inconclusive(tmp_path):
    alone = treadle.compare(runs(tmp_path / "one", a=[2.0], b=[9.0]))
    assert list(verdicts(alone).values()) == ["baseline", "inconclusive"]
    runs(tmp_path / "first", a=BASE)
    shutil.copytree(tmp_path / "first", tmp_path / "copy")
    copies = treadle.compare(tmp_path / "first", tmp_path / "copy")
    assert verdicts(copies) == {"first/a": "baseline", "copy/a": "inconclusive"}


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"data": {"validation": {"": "other"}}}, "validation data"),
        ({"data": {"tokenizer": "other", "validation": {"": "other"}}}, "tokenizer"),
        ({"changes": {"batch_size": 32}}, "token budget, from 10.2K to 20.5K"),
        ({"stop": 7}, "1 run(s) have no final eval_loss"),
    ],
)
def test_an_unfair_comparison_is_warned_of(tmp_path, options, warning):
    result = treadle.compare(written_run(tmp_path / "a", 2.0), written_run(tmp_path / "b", 1.0, **options))
    assert len(result.warnings) == 1
    assert warning in result.warnings[0]


def test_losses_that_an_objectives_key_rescales_are_warned_of(tmp_path):
    paths = [
        written_run(tmp_path / str(beta), 2.0, changes={"objective": {"name": "dpo", "beta": beta}})
        for beta in (0.1, 0.5)
    ]
    (warning,) = treadle.compare(paths).warnings
    assert "differ in objective.beta" in warning and "eval_accuracy" in warning


def test_a_loose_run_that_diverged_has_failed(tmp_path):
    paths = [written_run(tmp_path / "a", 2.0), written_run(tmp_path / "b", 2.0, changes={"steps": 99})]
    with (paths[1] / "metrics.jsonl").open("a") as file:
        file.writelines(json.dumps({"step": n, "loss": None, "skipped": True}) + "\n" for n in range(11, 16))
    assert verdicts(treadle.compare(paths))["b"] == "failed"


def test_curves_are_means_in_bands_against_each_axis(tmp_path):
    result = treadle.compare(runs(tmp_path, a=BASE))
    steps = np.arange(1, 11)
    for against, each_step in {"steps": 1, "tokens": 1024, "flops": 1024 * 6000, "seconds": 0.5}.items():
        training, validation = result.plot(against).axes
        np.testing.assert_allclose(training.lines[0].get_xydata().T, [steps * each_step, 5.1 - steps / 4])
        np.testing.assert_allclose(validation.lines[0].get_xydata(), [[10 * each_step, 2.2]])
        band = training.collections[0].get_paths()[0].vertices[:, 1]
        assert (band.min(), band.max()) == pytest.approx((2.5, 4.95))


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.links, self.text = set(), [], ""
        self.feed(text)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("suffix", ["html", "md", "csv"])
def test_a_report_replaces_an_earlier_one_and_nothing_else(tmp_path, suffix):
    result = treadle.compare(runs(tmp_path, a=BASE, b=[2.5, 2.71]))
    for _ in range(2):
        result.save(report := tmp_path / f"out.{suffix}")
    mine = report.read_text("utf-8") + "\nMy conclusions\n" if suffix == "md" else "Mine"
    report.write_text(mine, "utf-8")
    with pytest.raises(treadle.InputError, match="would be lost"):
        result.save(report)
    assert report.read_text("utf-8") == mine


def test_names_stay_text_in_a_report_that_needs_no_other_file(tmp_path):
    names = ["<script>alert(1)<", '=HYPERLINK("x")', "_a|b*$\\frac{$", "世界,\x1b[31m"]
    result = treadle.compare(written_run(tmp_path / name, 2.0 + n) for n, name in enumerate(names))
    for suffix in ("html", "csv", "md"):
        result.save(tmp_path / f"out.{suffix}")
    shown = [name.replace("\x1b", "\\x1b") for name in names]

    page = Page((tmp_path / "out.html").read_text("utf-8"))
    assert not page.tags & {"script", "link", "iframe"}
    assert all(name in page.text for name in shown)
    assert len(page.links) == 5
    for link in page.links:
        figure = ElementTree.fromstring(base64.b64decode(link.removeprefix("data:image/svg+xml;base64,")))
        assert all(name in "".join(figure.itertext()) for name in shown[1:])

    with (tmp_path / "out.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert [row["name"] for row in rows] == [shown[0], f"'{shown[1]}", *shown[2:]]
    assert [float(row["difference"]) for row in rows] == [0, 1, 2, 3]
    table = (tmp_path / "out.md").read_text("utf-8").partition("\n\n")[0]
    assert len({len(re.findall(r"(?<!\\)\|", line)) for line in table.splitlines()}) == 1
    assert "<" not in table
    assert "\x1b" not in repr(result)


def test_bad_input_names_the_fix(tmp_path):
    paths = runs(tmp_path / "runs", alpha=BASE)
    (tmp_path / "empty").mkdir()
    (tmp_path / "newer").mkdir()
    (tmp_path / "newer/sweep.json").write_text('{"format": 2}')
    for call, message in [
        (lambda: treadle.compare(), "nothing to compare"),
        (lambda: treadle.compare(tmp_path / "absent"), "is not a folder"),
        (lambda: treadle.compare(tmp_path / "empty"), "no run and no sweep"),
        (lambda: treadle.compare(tmp_path / "newer"), "Upgrade Treadle"),
        (lambda: treadle.compare(paths, metric="evalloss"), "Did you mean eval_loss"),
        (lambda: treadle.compare(paths, baseline="alpah"), "Did you mean alpha"),
        (lambda: treadle.compare(paths).save(tmp_path / "table.xlsx"), ".html, .md, .csv"),
        (lambda: treadle.compare(paths).fit(), "four values"),
    ]:
        with pytest.raises(treadle.InputError, match=message):
            call()


def test_the_command_prints_one_json_object(tmp_path, cli):
    runs(tmp_path, a=BASE, b=[2.5, 2.71, 2.89], c=[None])
    variants = json.loads(cli("compare", tmp_path, "--json").stdout)["variants"]
    assert [(each["name"], each["verdict"]) for each in variants] == [
        ("a", "baseline"),
        ("b", "worse"),
        ("c-seed0", "failed"),
    ]
    assert variants[1]["interval"][0] < variants[1]["difference"] == pytest.approx(0.5)
    assert variants[2]["mean"] is None


def test_work_grows_in_step_with_the_number_of_loose_runs(tmp_path):
    def calls(count):
        for index in range(count):
            written_run(tmp_path / f"{count}/lr{index}", 2.0, changes={"optim.lr": index + 1.0})
        with cProfile.Profile() as profile:
            assert len(treadle.compare(tmp_path / str(count)).variants) == count
        return sum(entry.callcount for entry in profile.getstats())

    calls(2)  # Imports and caches.
    assert calls(40) < 4.4 * calls(10)
