"""The wheel works outside the checkout, and a machine that lacks something is told what."""

import ast
import json
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import venv
import zipfile
from email import message_from_bytes
from importlib import metadata, util
from pathlib import Path

import pytest
import torch

from tests.course import ROOT, examples


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    shutil.copytree(ROOT / "toolkit", copy / "toolkit", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    run = subprocess.run([sys.executable, "-c", build], cwd=copy, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    with zipfile.ZipFile(next((copy / "dist").glob("*.whl"))) as built:
        built.extractall(copy / "dist" / "unpacked")  # once, so that the environments share its bytecode
        yield built


def outcomes(wheel, folder, *abilities, without=(), startup="", **variables):
    """Run the job in a new environment of the wheel and of links to this one's packages, which spares a download.

    Returns "works" or the error for each ability, once it has been compared with `tk.environment()`.
    """
    venv.create(folder / "env", symlinks=True)
    packages = next((folder / "env").glob("lib/python*/site-packages"))
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if not entry.name.startswith(("toolkit", "__editable__", *without)):
            (packages / entry.name).symlink_to(entry)
    for entry in Path(wheel.filename).with_name("unpacked").iterdir():
        (packages / entry.name).symlink_to(entry)
    (folder / "job.py").write_text(startup + (ROOT / "tests" / "installed_job.py").read_text())
    command = [folder / "env/bin/python", "-I", "job.py", ROOT / "tests/samples", *abilities]
    run = subprocess.run(command, cwd=folder, env={**os.environ, **variables}, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr[-3000:]
    report = json.loads(run.stdout.splitlines()[-1])
    assert Path(report["file"]).is_relative_to(packages)
    for name, (outcome, lacks) in report["outcomes"].items():
        named = any(lack.partition(" (")[0].removeprefix("a ") in outcome for lack in lacks)
        assert named if lacks else outcome == "works", (name, outcome, lacks)
    return {name: outcome for name, (outcome, _) in report["outcomes"].items()}


def test_the_wheel_holds_every_file_of_the_package(wheel):
    files = {p for p in (ROOT / "toolkit").rglob("*") if p.is_file() and "__pycache__" not in p.parts}
    assert {ROOT / name for name in wheel.namelist() if ".dist-info/" not in name} == files


def test_the_wheel_declares_what_it_imports(wheel):
    about = message_from_bytes(wheel.read(next(name for name in wheel.namelist() if name.endswith("/METADATA"))))
    declared = {re.match(r"[\w-]+", line)[0].lower() for line in about.get_all("Requires-Dist")}
    imported = set()
    for name in wheel.namelist():
        for node in ast.walk(ast.parse(wheel.read(name))) if name.endswith(".py") else ():
            if isinstance(node, (ast.Import, ast.ImportFrom)):
                modules = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {module.partition(".")[0] for module in modules}
    owners = metadata.packages_distributions()
    foreign = (
        imported - sys.stdlib_module_names - {"toolkit", "liger_kernel"}
    )  # a rival in the benchmarks, if it is there
    assert {name for name in foreign if not declared & {n.lower() for n in [name, *owners.get(name, ())]}} == set()


def test_the_readme_and_the_main_job_run_from_the_wheel(wheel, tmp_path):
    readme = "\n".join(examples(ROOT / "README.md", "python")) if util.find_spec("transformers") else ""
    found = outcomes(wheel, tmp_path, "write", "for_a_gpu", "tune", "read", "explore", startup=readme)
    assert found["write"] == found["for_a_gpu"] == found["read"] == "works"
    assert (found["tune"] == "works") == torch.cuda.is_available()
    assert (found["explore"] == "works") == bool(util.find_spec("anywidget"))


def test_with_no_triton_and_no_widgets(wheel, tmp_path):
    found = outcomes(wheel, tmp_path, without=("triton", "anywidget"))
    assert found["write"] == found["for_the_cpu"] == found["read"] == "works"
    assert "Triton" in found["for_a_gpu"] and "Triton" in found["tune"] and "anywidget" in found["explore"]


def test_with_no_compiler(wheel, tmp_path):
    found = outcomes(wheel, tmp_path, "write", "for_the_cpu", "for_a_gpu", "tune", CXX=str(tmp_path / "absent"))
    assert found["write"] == "works"
    assert all("C++ compiler" in found[name] for name in ("for_the_cpu", "for_a_gpu", "tune"))


def test_with_a_torch_that_says_it_is_too_old(wheel, tmp_path):
    found = outcomes(wheel, tmp_path, startup="import torch; torch.__version__ = '2.9.1'\n")
    assert found["read"] == "works"
    assert all("not 2.9.1" in found[name] for name in ("write", "for_the_cpu", "for_a_gpu", "tune"))
