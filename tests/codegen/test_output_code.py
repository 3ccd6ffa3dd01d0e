"""`tk.load` of the files that Inductor writes gives what `tk.inspect` saw while it wrote them."""

import json
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import toolkit as tk
from tests.codegen.record_output_code import facts, inspect_training, python_lines, slow
from toolkit.codegen.output_code import texts
from toolkit.errors import FileError, ToolkitWarning
from toolkit.views import fusion
from toolkit.widgets.compilations import ExplorableCompilation

SAMPLES = Path(__file__).parents[1] / "samples"


@pytest.fixture(scope="module", params=["2.11", "2.16"])
def jobs(request, tmp_path_factory):
    """A folder for each program of `record_output_code`, from the oldest or the newest torch."""
    folder = tmp_path_factory.mktemp("jobs") / request.param
    zipfile.ZipFile(SAMPLES / f"output_code.{request.param}.zip").extractall(folder)
    return folder


def expected(job):
    return json.loads((job / "expected.json").read_text())


def output_code(job):
    return next(file for file in job.rglob("output_code.py") if "backward" not in file.parent.name)


def written(tmp_path, text, name="copy.py"):
    (tmp_path / name).write_text(text)
    return tmp_path / name


@pytest.mark.contract
def test_this_torchs_folder_gives_what_inspect_does(tmp_path):
    debug = {"trace.enabled": True, "trace.debug_dir": str(tmp_path), "trace.provenance_tracking_level": 1}
    live, read = inspect_training(**debug), tk.load(tmp_path)
    # A file's graph has the number that its process gave it.
    described = lambda c: re.sub(r"\b(forward|backward) \d+", r"\1", json.dumps([facts(c), python_lines(c)], indent=1))
    assert described(read) == described(live)
    # Torch asks for the GPU's name once in a process, perhaps in an earlier test.
    assert (read.target.arch, read.target.sms) == (live.target.arch, live.target.sms)
    assert "".join(k.source for k in read.kernels) == "".join(k.source for k in live.kernels)


@pytest.mark.parametrize("program", ["train", "serve", "dynamic", "cpu"])
def test_a_folder_and_a_log(jobs, program):
    folder, log, wanted = tk.load(jobs / program), tk.load(jobs / program / "job.log"), expected(jobs / program)
    assert facts(folder) == facts(log) == wanted["facts"]
    assert python_lines(folder) == wanted["python_lines"]
    if program != "serve":  # whose kernels are too small for it to matter
        assert slow(folder) == slow(log) == wanted["slow"]
    assert folder.platform.torch.startswith(jobs.name) and log.platform.torch == "unknown"


def test_it_says_what_the_files_lack(jobs, tmp_path):
    folder = tk.load(jobs / "train" / "torch_compile_debug")
    alone = tk.load(shutil.copy(output_code(jobs / "train"), tmp_path))
    assert {f.code for f in folder.findings} >= {"narrow-access", "atomics", "fallback"}
    assert "read from Inductor's files" in repr(folder) and "TTIR to SASS" in repr(folder) and not folder.guesses
    assert "lines of Python" in repr(alone) and "lines of Python" not in repr(folder)
    assert "aten.mm" in folder.graphs[0].fx and "op0" in folder.graphs[0].ir and "folder" in alone.graphs[0].fx
    assert [o.op for o in alone.kernels[0].origins] == [o.op for o in folder.kernels[0].origins] != []
    assert (folder.target.name, alone.platform.card) == ("NVIDIA H100 80GB HBM3", "a GPU with sm_90 and 132 SMs")
    with pytest.raises(tk.ToolkitError, match="never run"):
        folder.kernels[0].ptx  # noqa: B018
    assert tk.load(folder.save(tmp_path / "saved.json")).record == folder.record


def test_the_explorer_has_an_answer_for_every_pane(jobs):
    c = tk.load(jobs / "train")
    explorable = ExplorableCompilation(c)
    answers = {question: explorable.answer(question) for question in explorable.everything(sass=True)}
    assert all(answers.values()) and "Not in these files" in answers["overview"]["note"]
    assert any("softmax" in row.text and row.link for row in answers["graph/0/python"])
    boxes = fusion.boxes(c.record.graphs[0], c.record.kernels)
    product = next(at for at, box in enumerate(boxes) if box.call == "mm")
    assert "index" in boxes[boxes[product].after[0]].ops and product in boxes[product + 1].after
    assert boxes[-1].call == "sort" and boxes[-1].after == [len(boxes) - 2]


def test_cpp_counts_each_tensor_whole(jobs):
    assert tk.load(jobs / "cpu").kernels[0].bytes_moved == 4 * (64 * 100 + 100 + 64)


def test_a_caches_file_of_one_kernel(jobs):
    (kernel,) = tk.load(jobs / "serve" / "kernel.py").kernels
    assert (kernel.kind, kernel.bytes_moved) == ("scan", 2 * 4 * 1023)


def test_sizes_that_the_file_does_not_give_are_not_made_up(jobs, tmp_path):
    text = output_code(jobs / "dynamic").read_text()
    c = tk.load(written(tmp_path, text[: text.index("def get_args")]))
    assert c.kernels[0].bytes_moved == 0 and "bytes" in c.table().guessed[0] and "too low" in repr(c)


def test_nothing_in_the_file_is_run(jobs, tmp_path):
    mark = f"open({str(tmp_path / 'ran')!r}, 'w')"
    text = output_code(jobs / "dynamic").read_text().replace("import triton\n", f"import triton\n{mark}\n")
    text = text.replace("args.clear()", f"args.clear(); s0 = {mark}").replace("xnumel = ", f"xnumel = {mark} or ")
    c = tk.load(written(tmp_path, f"{mark}\n{text}"))
    assert repr(c) and c.kernels and not (tmp_path / "ran").exists()


@pytest.mark.parametrize("jobs", ["2.16"], indirect=True)
def test_it_needs_no_triton(jobs):
    code = "import sys; sys.modules['triton'] = None; import toolkit as tk; print(tk.load(sys.argv[1]))"
    run = subprocess.run([sys.executable, "-c", code, jobs / "train"], capture_output=True, text=True)
    assert "narrow-access" in run.stdout, run.stderr


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_from_windows(jobs, tmp_path, encoding):
    (tmp_path / "log.txt").write_bytes((jobs / "serve" / "job.log").read_text().replace("\n", "\r\n").encode(encoding))
    assert facts(tk.load(tmp_path / "log.txt")) == expected(jobs / "serve")["facts"]


def test_the_lines_of_two_ranks_in_one_log(jobs, tmp_path):
    lines = (jobs / "serve" / "job.log").read_text().splitlines()
    text = "".join(f"[rank0]:{line}\nloss 2.5\n[rank1]:{line}\n" for line in lines)
    with pytest.warns(ToolkitWarning, match=r"Only \[rank0\] is read. For \[rank1\]"):
        assert facts(tk.load(written(tmp_path, text, "slurm-1.out"))) == expected(jobs / "serve")["facts"]


def test_of_several_runs_the_last_is_read(jobs, tmp_path):
    for program in ("train", "serve"):
        shutil.copytree(jobs / program / "torch_compile_debug", tmp_path, dirs_exist_ok=True)
    with pytest.warns(ToolkitWarning, match="last of 2 runs"):
        c = tk.load(tmp_path)
    assert facts(c) == expected(jobs / "serve")["facts"] and "last of 2 runs" in repr(c)


def test_a_graph_that_is_cut_off_is_named_and_the_others_are_read(jobs, tmp_path):
    text = (jobs / "train" / "job.log").read_text()
    with pytest.warns(ToolkitWarning, match=r"left out. The code from line \d+ of .*job.log is cut off"):
        c = tk.load(written(tmp_path, text[: text.rindex(".run(")], "job.log"))
    assert [graph.name for graph in c.graphs] == ["forward 0"] and "left out" in c.lacks[-1]


@settings(max_examples=25)
@given(st.floats(0, 1))
def test_a_file_that_is_cut_anywhere_is_refused_or_still_right(jobs, tmp_path, share):
    text = output_code(jobs / "serve").read_text()
    try:
        c = tk.load(written(tmp_path, text[: int(share * len(text))]))
    except FileError as error:
        assert re.search("is cut off|holds no code|is empty", str(error))
    else:
        assert facts(c) == expected(jobs / "serve")["facts"]


def test_two_files_are_compared(jobs, tmp_path):
    before = output_code(jobs / "dynamic")
    after = written(tmp_path, before.read_text().replace("tmp0 * tmp1", "tmp0 + tmp1"))
    assert not tk.diff(before, before) and "= tmp1 + tmp2" in repr(tk.diff(before, after))


def test_what_cannot_be_read_is_named(jobs, tmp_path, monkeypatch):
    graph = output_code(jobs / "serve").parent
    shutil.copytree(graph, tmp_path / "failed" / graph.name, ignore=shutil.ignore_patterns("output_code.py"))
    (tmp_path / "cache" / "ab").mkdir(parents=True)
    shutil.copy(graph / "output_code.py", tmp_path / "cache" / "ab" / "cab.py")
    (tmp_path / "empty").mkdir()
    text = (graph / "output_code.py").read_text()
    for path, cause in {
        jobs / "cpp_wrapper": r"from C\+\+.*without cpp_wrapper",
        jobs / "cpp_wrapper" / "job.log": r"from C\+\+",
        graph / "fx_graph_runnable.py": "Load its folder",
        graph / "ir_post_fusion.txt": "Load its folder",
        written(tmp_path, 2 * text, "joined.py"): "several graphs",
        written(tmp_path, text.replace("scale_0.run", "other.run"), "trimmed.py"): "launches other, but has no",
        tmp_path / "failed": "did not finish",
        tmp_path / "cache": "is a cache",
        tmp_path / "empty": "TORCH_COMPILE_DEBUG=1",
        written(tmp_path, "import torch\n", "train.py"): "no code that Inductor generated",
    }.items():
        with pytest.raises(FileError, match=cause):
            tk.load(path)
    monkeypatch.setattr(texts, "MAX_CODE_BYTES", 100)
    with pytest.raises(FileError, match="Load one graph"):
        tk.load(graph)
