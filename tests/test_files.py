"""Saved results: every sample of every format opens, and a bad file is named and refused."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from toolkit.records import files

SAMPLES = sorted((Path(__file__).parent / "samples").glob("*.json"))
TUNING = Path(__file__).parent / "samples" / "tuning.v1.json"


def covers(saved, original):
    """Whether all of `original` is in `saved`, which may have gained fields."""
    if isinstance(original, dict):
        return all(key in saved and covers(saved[key], value) for key, value in original.items() if key != "basis")
    if isinstance(original, list):
        return len(saved) == len(original) and all(map(covers, saved, original))
    return saved == original


@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_a_sample_opens_whole(sample, tmp_path):
    result = tk.load(sample)
    saved, original = (json.loads(path.read_text()) for path in (result.save(tmp_path / "again.json"), sample))
    assert saved.pop("version") >= original.pop("version") and covers(saved, original)
    assert repr(result) and "<script" not in result._repr_html_()


def reordered(value, order):
    if isinstance(value, dict):
        return {key: reordered(value[key], order) for key in order(value)}
    return [reordered(item, order) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("order", [sorted, reversed])
@pytest.mark.parametrize("sample", SAMPLES, ids=lambda path: path.stem)
def test_the_order_of_keys_changes_nothing(sample, order, tmp_path):
    original = tk.load(sample)
    for source in (sample, original.save(tmp_path / "again.json")):
        (tmp_path / "other.json").write_text(json.dumps(reordered(json.loads(source.read_text()), order)))
        assert files.read(tmp_path / "other.json") == files.read(source)
        assert repr(tk.load(tmp_path / "other.json")) == repr(original)


def test_a_sweep_keeps_the_order_of_its_shapes(tmp_path):
    sweep, labels = files.read(TUNING.with_name("sweep.v1.json")), ["prefill", "decode", "long"]
    path = replace(sweep, tunings=dict(zip(labels, sweep.tunings.values(), strict=True))).save(tmp_path / "sweep.json")
    document = json.loads(path.read_text())
    path.write_text(json.dumps(document, sort_keys=True))
    assert list(tk.load(path).table()["shape"]) == labels
    del document["key_order"]  # as the first release wrote it
    path.write_text(json.dumps(document))
    assert list(tk.load(path).tunings) == labels


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_byte_order_mark_and_crlf_change_nothing(tmp_path, encoding):
    text = json.dumps(json.loads(TUNING.read_text()), indent=2).replace("\n", "\r\n")
    (tmp_path / "windows.json").write_bytes(text.encode(encoding))
    assert tk.load(tmp_path / "windows.json").record == tk.load(TUNING).record


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda text: "", "damaged or not a toolkit file"),
        (lambda text: text[:-200], "damaged or not a toolkit file"),
        (lambda text: "[" * 100_000, "damaged or not a toolkit file"),
        (lambda text: '{"cells": []}', "not a toolkit file"),
        (lambda text: text.replace('"version":1', '"version":99'), "version 99.*Upgrade"),
        (lambda text: text.replace('"kind":"tuning"', '"kind":"spell"'), "'spell'"),
        (lambda text: text.replace('"status":"ok"', '"status":"fine"'), r"trials\[0\].status"),
        (lambda text: text.replace('"median_us":1', '"median_us":-1'), "positive"),
    ],
)
def test_a_bad_file_is_named(tmp_path, change, message):
    (tmp_path / "bad.json").write_text(change(TUNING.read_text()))
    with pytest.raises(tk.ToolkitError, match=f"bad.json.*{message}"):
        tk.load(tmp_path / "bad.json")


@settings(max_examples=150)
@given(st.data(), st.sampled_from([None, "", "x", 0, -1, 1.5, True, [], {}, [[]], {"float": "nan"}, 10**400]))
def test_any_one_changed_value_is_refused_or_still_shows(tmp_path, data, value):
    document = holder = json.loads(TUNING.read_text())
    key = "data"
    while isinstance(holder[key], (dict, list)) and holder[key] and (key == "data" or data.draw(st.integers(0, 5))):
        holder = holder[key]
        key = data.draw(st.sampled_from(list(holder) if isinstance(holder, dict) else range(len(holder))))
    holder[key] = value
    (tmp_path / "changed.json").write_text(json.dumps(document))
    try:
        result = tk.load(tmp_path / "changed.json")
    except tk.ToolkitError as error:
        assert "changed.json is damaged" in str(error) and len(str(error)) < 500
    else:
        assert "NVIDIA" in result._repr_html_() or key == "card"


def test_what_is_no_file_or_too_large_is_refused(tmp_path, monkeypatch):
    for path in (tmp_path, tmp_path / "absent.json", 3):
        with pytest.raises(tk.ToolkitError, match="Cannot load"):
            tk.load(path)
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 100)
    with pytest.raises(tk.ToolkitError, match="larger than"):
        tk.load(TUNING)


def test_a_save_that_fails_leaves_nothing_behind(tmp_path):
    (tmp_path / "folder").mkdir()
    for path in (tmp_path / "absent" / "t.json", tmp_path / "folder"):
        with pytest.raises(tk.ToolkitError, match="Cannot write"):
            tk.load(TUNING).save(path)
    assert [path.name for path in tmp_path.iterdir()] == ["folder"]
