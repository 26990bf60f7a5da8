import html
import json
import os
import re
import shutil
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from zoo.config import RunConfig
from zoo.config_file import dump_config
from zoo.errors import ZooError
from zoo.report import main
from zoo.reporting import write_report
from zoo.reporting.history import MAX_POINTS, Curve, History, read_history

EVEN = [[100, 100, 100, 100], [100, 100, 100, 100]]
ODD_NAME = '<img src=x onerror="document.title=1">&amp; %{y}'


def line(step, **changes):
    record = {"step": step, "loss": 1 + 1 / step, "expert_load": EVEN, "tokens_per_s": 1000.0, "dropped": 0}
    return json.dumps(record | {"imbalance": [1.0, 2.0], "router_entropy": [1.25, 0.75]} | changes) + "\n"


def make_run(folder, lines=(), **changes):
    """A run whose MoE layers are 1 and 2, of four experts."""
    model = {"model.num_layers": 3, "model.dense_layers": (0,), "model.dense_dim": 8, "model.moe.num_experts": 4}
    folder.mkdir(parents=True)
    (folder / "config.yaml").write_text(dump_config(RunConfig().updated(model | changes)))
    if lines:
        (folder / "metrics.jsonl").write_text("".join(lines))
    return folder


def report(*folders):
    """The page's visible text, and each chart's traces by title."""
    out = folders[0].parent / "page.html"
    write_report(folders, out)
    page = out.read_text(encoding="utf-8").partition("<body>")[2].partition("<script>")[0]
    figures = re.findall(r'aria-label="(.*?)".*?json">(.*?)</script>', page, re.S)
    text = re.sub(r"<script.*?</script>|<.*?>", " ", page, flags=re.S)
    charts = {title: json.loads(figure, parse_constant=pytest.fail)["data"] for title, figure in figures}
    return " ".join(html.unescape(text).split()), charts


def test_the_charts_hold_the_logged_values(tmp_path):
    load = [[100, 100, 100, 100], [200, 100, 50, 50]]
    _, charts = report(make_run(tmp_path / "a", [line(1), line(2, val_loss=1.75, expert_load=load)]))
    assert [(trace["x"], trace["y"]) for trace in charts["Loss"]] == [([1, 2], [2, 1.5]), ([2], [1.75])]
    assert charts["Throughput"][0]["y"] == [1000, 1000]
    assert [trace["y"] for trace in charts["Imbalance"]] == [[2, 2], [1.5, 1.5]]
    assert [trace["y"] for trace in charts["Router entropy"]] == [[0.75, 0.75], [1, 1]]
    assert charts["Imbalance by layer"][0]["z"] == [[1, 1], [2, 2]]
    heat = charts["Expert load"][0]
    assert (heat["y"], heat["customdata"]) == (["1", "2"], [[1, 1, 1, 1], [2, 1, 0.5, 0.5]])


def test_an_expert_is_dead_under_a_hundredth_of_an_even_share_in_the_last_tenth(tmp_path):
    early, late = [[0, 400, 0, 0], EVEN[0]], [[11, 1989, 1000, 1000], [2000, 9, 1991, 0]]
    lines = [line(10 * i, expert_load=early if i <= 18 else late) for i in range(1, 21)]
    text, charts = report(make_run(tmp_path / "a", lines))
    assert "Dead experts 2 of 8 Dead experts Layer 2: experts 1, 3 An expert" in text
    assert "steps 181 to 200" in text
    assert (charts["Expert load"][1]["x"], charts["Expert load"][1]["y"]) == ([1, 3], ["2", "2"])


def test_dropped_assignments_are_called_out_only_when_there_are_some(tmp_path):
    assert "dropped" not in report(make_run(tmp_path / "a", [line(1)]))[0]
    assert "7 assignments were dropped" in report(make_run(tmp_path / "b", [line(1, dropped=3), line(2, dropped=4)]))[0]


def test_a_run_with_no_lines_yet_gets_a_page(tmp_path):
    text, charts = report(make_run(tmp_path / "a"))
    assert "No steps are logged yet" in text
    assert charts == {}


def test_a_dense_run_gets_no_router_charts(tmp_path):
    run = make_run(tmp_path / "a", ['{"step": 1, "loss": 2}\n'], **{"model.dense_layers": (0, 1, 2)})
    assert list(report(run)[1]) == ["Loss"]


def test_a_diverged_loss_and_a_damaged_line_are_called_out(tmp_path):
    text, charts = report(make_run(tmp_path / "a", [line(1), "\0\0\n", line(2, loss=float("nan"))]))
    assert "not finite at step 2" in text
    assert "left out: 1." in text
    assert charts["Loss"][0]["y"] == [2, None]


def test_a_line_torn_anywhere_is_read_once_it_is_whole(tmp_path):
    path = tmp_path / "metrics.jsonl"
    content = line(1) + line(2, dropped=5)
    for end in range(len(line(1)), len(content) + 1):
        path.write_text(content[:end])
        history = read_history(path, 2, 4)
        assert (history.unreadable, history.dropped) == (0, 5 if end >= len(content) - 1 else 0)


def test_a_later_report_parses_only_the_new_lines(tmp_path, monkeypatch):
    run = make_run(tmp_path / "a", [line(1), line(2)])
    report(run)
    parsed, add = [], History.add
    monkeypatch.setattr(History, "add", lambda self, text: (parsed.append(text.decode()), add(self, text)))
    (run / "metrics.jsonl").write_text(line(1) + line(2) + line(3))
    assert report(run)[1]["Loss"][0]["x"] == [1, 2, 3]
    assert parsed == [line(3)]


def test_lines_that_a_resume_replaced_leave_the_page(tmp_path):
    run = make_run(tmp_path / "a", [line(1), line(2)])
    report(run)
    (run / "metrics.jsonl").write_text(line(1) + line(2, loss=7.5) + line(4))
    assert report(run)[1]["Loss"][0]["y"] == [2, 7.5, 1.25]


@settings(max_examples=20, derandomize=True, deadline=None)
@given(st.integers(1, 5000))
def test_a_thinned_curve_is_the_means_of_consecutive_lines(length):
    values, curve = np.random.default_rng(length).random(length), Curve()
    for step, value in enumerate(values.tolist()):
        curve.add(step, value)
    steps, means = curve.points()
    stride = round(2 * steps[0] + 1)
    assert min(length, MAX_POINTS // 2) <= len(steps) <= MAX_POINTS
    np.testing.assert_allclose(means, [values[start : start + stride].mean() for start in range(0, length, stride)])


def test_memory_does_not_follow_the_size_of_the_file(tmp_path):
    path = tmp_path / "metrics.jsonl"
    path.write_text(line(1, expert_load=[[1000] * 1000] * 2) * 1500)
    tracemalloc.start()
    history = read_history(path, 2, 1000)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert history.recent_load()[2].min() == 50 * 1000
    assert peak < path.stat().st_size / 5


def test_runs_are_overlaid_with_the_settings_that_differ(tmp_path):
    first = make_run(tmp_path / "x/run", [line(1)], **{"trainer.seed": 1})
    second = make_run(tmp_path / "y/run", [line(2)], **{"trainer.seed": 2})
    text, charts = report(first, second)
    assert [(trace["name"], trace["y"]) for trace in charts["Loss"]] == [
        ("x/run training", [2]),
        ("y/run training", [1.5]),
    ]
    assert text.endswith("Settings that differ Key x/run y/run trainer.seed 1 2")


def test_names_and_settings_stay_text(tmp_path):
    text, _ = report(make_run(tmp_path / ODD_NAME, [line(1)], **{"data.train": "</script><b>"}))
    assert ODD_NAME in text
    assert "data.train </script><b>" in text


def test_a_failed_write_leaves_the_old_page(tmp_path, monkeypatch):
    def fill_the_disk(descriptor):
        raise OSError(28, "No space left on device")

    run = make_run(tmp_path / "a")
    (run / "report.html").write_text("old")
    monkeypatch.setattr(os, "fsync", fill_the_disk)
    with pytest.raises(OSError, match=r"No space.*report\.html'"):
        write_report([run], run / "report.html")
    assert (run / "report.html").read_text() == "old"
    assert sorted(os.listdir(run)) == ["config.yaml", "report.html"]


def test_counts_from_another_model_are_refused(tmp_path):
    with pytest.raises(ZooError, match="2 layers of 4 counts"):
        report(make_run(tmp_path / "a", [line(1, expert_load=[[1, 2, 3]])]))


@pytest.mark.parametrize(
    ("argv", "message"),
    [([], "RUN_FOLDERS is missing"), (["."], "not a run folder"), ([".", "--out", "metrics.jsonl"], ".html file")],
)
def test_the_command_refuses_bad_input_and_writes_nothing(argv, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "argv", ["report", *argv])
    with pytest.raises(SystemExit, match="1"):
        main()
    assert message in capsys.readouterr().err
    assert os.listdir() == []


def test_the_command_writes_into_the_run_folder_without_importing_jax(tmp_path):
    run = make_run(tmp_path / "a", [line(1)])
    done = subprocess.run([sys.executable, "-X", "importtime", "-m", "zoo.report", run], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (0, f"{run / 'report.html'}\n")
    assert "Expert load" in (run / "report.html").read_text(encoding="utf-8")
    assert not re.search(r"\| +jax$", done.stderr, re.M)


@pytest.mark.skipif(shutil.which("chromium") is None, reason="needs chromium on PATH")
def test_a_browser_draws_every_chart_in_a_narrow_window(tmp_path):
    lines = [line(1, imbalance=[2.5, 3]), line(2, expert_load=[EVEN[0], [0, 100, 100, 200]], imbalance=[1.3, 2])]
    _, charts = report(make_run(tmp_path / ODD_NAME, lines), make_run(tmp_path / ("long" * 30)))
    probe = """<script>addEventListener("load", () => console.log("seen", JSON.stringify({
        drawn: document.querySelectorAll(".chart:has(.js-line, .hm image[*|href])").length,
        offScale: [...document.querySelectorAll(".chart:has(.js-line)")].filter(({data, _fullLayout: {yaxis}}) =>
            data.flatMap(line => line.y).map(y => yaxis.d2p(y)).some(pixel => pixel < -1 || pixel > yaxis._length + 1)
        ).length,
        overflows: document.documentElement.scrollWidth > innerWidth,
        fetched: performance.getEntriesByType("resource").length,
        name: document.querySelector("h3").textContent,
    })))</script>"""
    page = tmp_path / "page.html"
    page.write_bytes(page.read_bytes() + probe.encode())
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-sync"
    flags += " --disable-component-update --enable-logging=stderr --window-size=500,900 --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    browser = ["chromium", *flags.split(), f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    log = subprocess.run(browser, capture_output=True, encoding="utf-8", timeout=120, check=True).stderr
    messages = re.findall(r'CONSOLE.*?\] "(.*)", source', log)
    assert len(messages) == 1, messages  # a script error or a blocked request would be a second
    seen = json.loads(messages[0].removeprefix("seen "))
    assert seen == {"drawn": len(charts), "offScale": 0, "overflows": False, "fetched": 0, "name": ODD_NAME}
