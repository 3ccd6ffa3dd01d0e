import pytest
import torch

import toolkit as tk
from toolkit.benchmarks.__main__ import SECTIONS, main
from toolkit.benchmarks.workloads import WORKLOADS
from toolkit.records.benchmark import BenchmarkRun, Row
from toolkit.records.machine import Platform


@pytest.mark.parametrize("section", SECTIONS)
def test_each_section_lists_its_cases(section, capsys):
    assert main(["--section", section, "--list"]) == 0 and capsys.readouterr().out.strip()


def test_the_workloads_are_fifteen_and_run():
    assert len(WORKLOADS) == 15
    for make in WORKLOADS.values():
        fn, args = make("meta")
        assert fn(*args) is not None and sum(arg.nbytes for arg in args) > 30e6


def test_chosen_cases_of_two_calls_merge(tmp_path, capsys):
    paths = [str(tmp_path / name) for name in ("random", "coordinate")]
    for path in paths:
        assert main(["--section", "strategies", path.rsplit("/")[-1], "--out", path]) == 0
    assert main(["--merge", *paths, paths[0], "--out", str(tmp_path / "all")]) == 0
    assert [row.case for row in tk.load(tmp_path / "all").rows] == ["random", "coordinate"]


def test_a_section_resumes_and_runs_its_cases_side_by_side(tmp_path, capsys):
    command = ["--section", "strategies", "--out", str(tmp_path / "run.json"), "--resume", "random"]
    assert main(command) == 0 and "random ..." in capsys.readouterr().err
    assert main(command) == 0 and "random ..." not in capsys.readouterr().err
    assert main([*command, "coordinate", "--jobs", "2"]) == 0
    assert [row.case for row in tk.load(tmp_path / "run.json").rows] == ["random", "coordinate"]


def test_gpus_get_a_table_each_and_a_failed_case_is_in_no_mean():
    def row(card, case, ratio, error=""):
        return Row("tuning", case, Platform(card, "2.11", "3.6"), "", {"gain_x": ratio, "tune_s": 1.0}, error)

    rows = row("A", "a", 2.0), row("A", "b", 8.0), row("A", "c", 100.0, "wrong"), row("B", "a", 1.0)
    first, second = repr(BenchmarkRun(rows)).split("\n\n")
    assert first.splitlines()[-1].split()[-3:] == ["2", "4.00", "2.00"] and "geomean" not in second


def test_a_wrong_call_gets_one_line(capsys):
    assert main(["softmax"]) == 2 and "It has bias_gelu" in capsys.readouterr().err
    if not torch.cuda.is_available():
        assert main([]) == 2 and "needs a GPU" in capsys.readouterr().err
