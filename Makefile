# `make tour`, `make test` and `make lab` set up all that they need, in .venv.

PYTHON ?= python3
CXX ?= g++
# The torch that the notebooks' stored outputs come from, and the two ends of the supported range.
TORCH := 2.14.1
OTHER_TORCHES := 2.11 2.16
JOBS ?= $(shell n=$$(getconf _NPROCESSORS_ONLN); echo $$(( n > 8 ? 8 : n )))
# The layers, the released API and files, the compile path, the tuner's decisions, and a test of each capability.
QUICK := $(addprefix tests/, test_layers.py test_released.py test_files.py compiler autotune/test_decisions.py \
	autotune/test_buffers.py codegen/test_kernels.py emulator/test_interpreter.py emulator/test_faults.py \
	lowering/test_language.py lowering/test_substitute.py rewrites/test_interface.py)

BIN := .venv/bin
UV := .venv-uv/bin/uv
PYTEST := -m pytest -n $(JOBS) --dist worksteal
export PATH := $(CURDIR)/$(BIN):$(PATH)
# Importing torch with no bytecode cache takes four times as long, in every process that a test starts.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: tour quick test lab lint refresh contract test-all-torches prerequisites
.PRECIOUS: .venv-%/.ready

# It shows recorded times, as tuning its model on a GPU takes minutes. `make lab` measures them.
tour: .venv/.ready
	@CUDA_VISIBLE_DEVICES= $(BIN)/python -m tests.course tour

quick: lint
	$(BIN)/python $(PYTEST) -q $(QUICK)

test: .venv/.ready
	$(BIN)/python $(PYTEST)

lab: .venv/.ready
	$(BIN)/jupyter lab notebooks/01_tour.ipynb

lint: .venv/.ready
	$(BIN)/ruff check .
	$(BIN)/ruff format --check --exclude '*.ipynb' --exclude '*.md' .
	$(BIN)/mypy

refresh: .venv/.ready
	$(BIN)/python -m tests.course refresh $(NOTEBOOKS)

contract: $(OTHER_TORCHES:%=contract-%)

contract-%: .venv-%/.ready
	.venv-$*/bin/python -m pytest -q -p no:cacheprovider -m contract

test-all-torches: $(OTHER_TORCHES:%=.venv-%/.ready)
	for torch in $(OTHER_TORCHES); do .venv-$$torch/bin/python $(PYTEST) || exit; done

prerequisites:
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null \
		|| { echo "Install Python 3.11 or later, or name it: make PYTHON=python3.12" >&2; exit 1; }
	@$(PYTHON) -c 'import ensurepip' 2>/dev/null \
		|| { echo "Install Python's venv module: apt install python3-venv" >&2; exit 1; }
	@$(PYTHON) -c 'import os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null \
		|| { echo "Install Python's headers, which Inductor compiles against: apt install python3-dev" >&2; exit 1; }
	@command -v $(firstword $(CXX)) >/dev/null \
		|| { echo "Install a C++ compiler: apt install g++" >&2; exit 1; }

.venv/.ready: pyproject.toml | prerequisites
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --no-compile 'torch==$(TORCH)' --editable '.[dev]'
	@touch $@

# uv shares files between environments, so the other torches cost little time or disk after the first run.
$(UV): | prerequisites
	$(PYTHON) -m venv .venv-uv
	.venv-uv/bin/python -m pip install --quiet 'uv>=0.8'

.venv-%/.ready: pyproject.toml | $(UV)
	$(UV) venv --quiet --allow-existing --python .venv-uv/bin/python .venv-$*
	$(UV) pip install --quiet --python .venv-$* 'torch==$*.*' --editable '.[test]'
	@touch $@
