MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPP := $(wildcard serve/kernels/cpu/src/*)

.PHONY: serve test lint format install gpu-check compile-check

serve: install
	$(BIN)/lockstep serve $(MODEL) $(ARGS)

test: install
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# Uses the machine's own Python and packages, so it needs no network and builds nothing.
gpu-check:
	$(PYTHON) -m benchmarks.gpu_check

# Every variant of the Triton kernels, all the way to machine code. It needs no GPU.
compile-check: install
	COMPILE_THOROUGHLY=1 $(BIN)/pytest tests/kernels/test_triton_compiles.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/clang-format --dry-run --Werror $(CPP)
	$(BIN)/mypy
	$(BIN)/lint-imports

format: install
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	$(BIN)/clang-format -i $(CPP)

install: $(VENV)/.installed

# Python files are used in place. A change to the C++ or the dependencies installs again.
$(VENV)/.installed: pyproject.toml constraints.txt CMakeLists.txt $(CPP)
	test -x $(BIN)/pip || $(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --constraint constraints.txt --editable '.[dev]'
	touch $@
