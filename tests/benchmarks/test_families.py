import pytest

import toolkit as tk
from toolkit.benchmarks.__main__ import main
from toolkit.benchmarks.families import FAMILIES

pytest.importorskip("transformers")
pytest.importorskip("timm")


def test_each_of_the_25_families_runs_eagerly():
    assert len(FAMILIES) == 25
    for make in FAMILIES.values():
        model, inputs = make()
        assert model(**inputs) is not None


def test_a_family_is_inspected_by_name(tmp_path):
    assert main(["--section", "families", "mlp_mixer", "--out", str(tmp_path / "run.json")]) == 0
    (row,) = tk.load(tmp_path / "run.json").rows
    assert row.figures["graphs"] == 2 and row.figures["kernels"] > 0
