"""Views, files and the explorer."""

from dataclasses import replace
from pathlib import Path

import pytest

import toolkit as tk
from toolkit.diagnosis.report import Accuracy, Script
from toolkit.records.accuracy import CheckedCall

SAMPLE = Path(__file__).parent.parent / "samples" / "accuracy.v1.json"


def test_a_saved_report_shows_as_it_did(peak_report, tmp_path):
    loaded = tk.load(peak_report.save(tmp_path / "a.json"))
    assert loaded.record == peak_report.record and loaded._repr_html_() == peak_report._repr_html_()
    with pytest.raises(tk.ToolkitError, match="loaded report"):
        loaded.kernel()


def test_one_sentence_comes_first_and_the_plot_has_the_tables_data():
    report = tk.load(SAMPLE)
    assert report.culprit.message.startswith(repr(report).splitlines()[0]) and not report
    html = report._repr_html_()
    assert html.index("is wrong") < html.index("<svg") < html.index("<table")
    lines = {line.get_label(): line for line in report.plot().axes[0].lines}
    errors = report.table().error.dropna()
    assert list(lines["compiled, so far"].get_xdata()) == list(errors.index)
    assert list(lines["compiled, so far"].get_ydata()) == list(errors)
    assert lines["culprit"].get_xdata()[0] == report.culprit.row


def test_text_stays_text_and_an_unchecked_row_is_no_clean_bill():
    row = CheckedCall("forward 0", "<script>", True, "unchecked", module="<b>$x$", note="it failed")
    report = Accuracy(replace(tk.load(SAMPLE).record, rows=(row,), culprits=()))
    assert "<script" not in report._repr_html_() and "<b>" not in report._repr_html_()
    assert "not all of" in repr(report).splitlines()[0] and "it failed" in report.gaps[0]


def test_a_row_opens_its_kernel_in_the_explorer(peak_report):
    pytest.importorskip("anywidget")
    names = peak_report.table().name
    assert tk.explore(peak_report, kernel=len(names) - 1).kernel.name == names.iloc[-1]
    with pytest.raises(tk.ToolkitError, match="no generated kernel"):
        tk.explore(peak_report, kernel=0)


def test_a_reproducer_does_not_overwrite_a_checkpoint(tmp_path):
    report = Accuracy(tk.load(SAMPLE).record, Script("pass\n", b"inputs"))
    (tmp_path / "model.pt").write_bytes(b"weights")
    with pytest.raises(tk.ToolkitError, match="Choose another name"):
        report.reproducer(tmp_path / "model.py")
    assert (tmp_path / "model.pt").read_bytes() == b"weights" and not (tmp_path / "model.py").exists()
    assert report.reproducer(tmp_path / "bug.py").with_suffix(".pt").read_bytes() == b"inputs"
