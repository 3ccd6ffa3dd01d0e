"""Imports run one way, and only the seam names private parts of torch or Triton."""

import ast
import functools
import graphlib
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import pytest

PACKAGE = Path(__file__).parent.parent / "toolkit"
# A part may import those on earlier lines, and none on its own.
LAYERS = [
    {"errors", "digests", "elf"},
    {"cache_limit"},
    {"paths", "patching", "triton_configs"},
    {"records", "memory"},
    {"machine", "views", "numerics", "user_code"},
    {"_seam"},
    {"ranks"},
    {"processes", "clock"},
    {"kernels"},
    {"compiler"},
    {"emulator"},
    {"lowering", "codegen"},
    {"passes"},
    {"diagnosis", "profiler"},
    {"ops", "autotune"},
    {"loading"},
    {"widgets", "library", "shipping"},
    {"benchmarks", "__main__"},
]
LEVEL = {name: level for level, names in enumerate(LAYERS) for name in names}
TRITON_PUBLIC = {"jit", "autotune", "heuristics", "Config", "language", "cdiv", "next_power_of_2", "__version__"}


@functools.cache
def dotted_names(source):
    return frozenset(_dotted_names(source))


def _dotted_names(source):
    """Every imported name, and every attribute chain with its first name resolved through the imports."""
    tree, aliases = ast.parse(source), {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            for alias in node.names:
                root = alias.name.split(".")[0]
                aliases[alias.asname or root] = alias.name if alias.asname else root
                yield alias.name
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, "imports are absolute"
            for alias in node.names:
                aliases[alias.asname or alias.name] = f"{node.module}.{alias.name}"
                yield f"{node.module}.{alias.name}"
    for node in ast.walk(tree):
        parts = []
        while isinstance(node, ast.Attribute):
            parts.insert(0, node.attr)
            node = node.value
        if parts and isinstance(node, ast.Name) and node.id in aliases:
            yield ".".join([aliases[node.id], *parts])


def is_internal(name):
    root, *parts = name.split(".")
    private = any(part.startswith("_") and not part.endswith("__") for part in parts)
    if root == "triton":
        return private or (bool(parts) and parts[0] not in TRITON_PUBLIC)
    return root == "torch" and private


def violations(part, source):
    for name in sorted(dotted_names(source)):
        root, other, *_ = [*name.split("."), "", ""]
        if is_internal(name) and part != "_seam":
            yield f"{name} belongs in the seam"
        if root == "torch" and part in ("records", "views"):
            yield f"{name}: {part} works without torch"
        if root == "toolkit" and other != part:
            level = LEVEL.get(other, LEVEL["loading"])  # the top-level names are the public API
            if level >= LEVEL[part] or {part, other} == {"_seam", "views"}:
                yield f"{name} is not below {part}"
            if part == "library" and other in LEVEL and other != "ops":
                yield f"{name} is not the public API"


def test_package_keeps_its_layers():
    found = {}
    for file in set(PACKAGE.rglob("*.py")) - {PACKAGE / "__init__.py"}:
        part = file.relative_to(PACKAGE).parts[0].removesuffix(".py")
        if faults := list(violations(part, file.read_text())):
            found[str(file.relative_to(PACKAGE))] = faults
    assert found == {}


@pytest.mark.parametrize(
    ("part", "source"),
    [
        ("emulator", "from toolkit.codegen import inspect"),
        ("lowering", "from toolkit.codegen import inspect"),
        ("codegen", "import torch\ntorch._inductor.config.x = 1"),
        ("codegen", "import torch as t\nt.cuda._sleep(1)"),
        ("autotune", "from triton.runtime import driver"),
        ("records", "from toolkit.views import markup"),
        ("_seam", "import toolkit.codegen"),
        ("lowering", "import toolkit as tk\ntk.inspect"),
        ("library", "from toolkit.lowering import define"),
    ],
)
def test_a_breach_is_seen(part, source):
    assert list(violations(part, source))


def imports_by_module():
    """The package's own modules that each one imports: at the top, inside a function, or for its types alone."""
    files = {".".join(f.relative_to(PACKAGE.parent).with_suffix("").parts): f for f in PACKAGE.rglob("*.py")}
    files = {name.removesuffix(".__init__"): file for name, file in files.items()}
    del files["toolkit"]  # it imports each name at first use

    def module_of(name):
        while name and name not in files:
            name = name.rpartition(".")[0]
        return name

    return {name: {*map(module_of, dotted_names(file.read_text()))} - {"", name} for name, file in files.items()}


def test_no_module_is_in_a_cycle():
    imports = imports_by_module()
    assert "toolkit.compiler.plan" in imports["toolkit.compiler.callables"]
    graphlib.TopologicalSorter(imports).prepare()


def test_one_name_is_one_class():
    places = defaultdict(list)
    for file in PACKAGE.rglob("*.py"):
        for node in ast.parse(file.read_text()).body:
            if isinstance(node, ast.ClassDef):
                places[node.name].append(file.relative_to(PACKAGE).as_posix())
    # Both of these are public: what an inspection lists, and what a rewrite edits.
    assert {name: files for name, files in places.items() if len(files) > 1}.keys() == {"Kernel"}


def test_there_is_one_way_to_compile_and_one_to_start_a_python_child():
    def users_of(name):
        files = (file for file in PACKAGE.rglob("*.py") if "benchmarks" not in file.parts)
        return {file.relative_to(PACKAGE).as_posix() for file in files if name in dotted_names(file.read_text())}

    assert users_of("torch.compile") == {"compiler/callables.py"}
    assert users_of("os.fork") == users_of("subprocess.Popen") == {"processes/child.py"}


def test_import_is_silent_and_loads_nothing_heavy():
    heavy = "{'torch._inductor', 'triton', 'pandas', 'matplotlib', 'IPython', 'ipywidgets'}"
    code = f"import sys, torch; before = set(sys.modules); import toolkit; print({heavy} & (set(sys.modules) - before))"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=PACKAGE.parent)
    assert (run.stdout, run.stderr) == ("set()\n", "")
