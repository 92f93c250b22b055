MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
CPP := $(wildcard serve/kernels/cpu/src/*)
OLDEST_TRITON := $(VENV)/triton-3.6

.PHONY: serve test lint format install gpu-check gpu-right gpu-tune gpu-serve compile-check

serve: install
	$(BIN)/lockstep serve $(MODEL) $(ARGS)

test: install $(OLDEST_TRITON)
	$(BIN)/pytest -n 2 --dist loadfile $(ARGS)

# These use the machine's own Python and packages, so they need no network and build nothing.
gpu-right gpu-tune gpu-serve:
	$(PYTHON) -m benchmarks.gpu.$(@:gpu-%=%) $(ARGS)

gpu-check: gpu-right gpu-tune gpu-serve

# Every variant of the Triton kernels, all the way to machine code. It needs no GPU.
compile-check: install $(OLDEST_TRITON)
	COMPILE_THOROUGHLY=1 $(BIN)/pytest -m '' -n 2 --dist loadfile \
		tests/kernels/test_triton_compiles.py tests/kernels/test_machine_code.py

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

# The oldest Triton that is supported compiles differently, so the tests use it too.
$(OLDEST_TRITON): | install
	$(BIN)/pip install --no-compile --no-deps --target $@ triton==3.6.0
