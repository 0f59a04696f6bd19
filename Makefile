# Each target sets up what it needs in $(VENV), and builds the extension in place.
#
#   make test PYTHON=python3.12 VENV=.venv312   another interpreter, in an environment of its own
#   make test WITH=torch                        also install a dependency group of pyproject.toml
#   make bench ARGS="--rows adam"               arguments for pytest, the demo or the benchmark

PYTHON ?= python3
VENV ?= .venv
WITH ?=
ARGS ?=

BIN := $(VENV)/bin
export PYTHONPATH := $(CURDIR)

# The files whose dates say when these dependency groups were installed.
groups = $(addprefix $(VENV)/.group-,$(1) $(WITH))

.PHONY: build setup demo test exhaustive bench lint lint-python lint-c clean
.PRECIOUS: $(VENV)/.group-%

build: $(call groups,build)
	$(BIN)/python setup.py -q build_ext --inplace

setup: $(call groups,build test)

demo: build
	$(BIN)/python examples/train_language_model.py $(ARGS)

test: build $(call groups,test)
	$(BIN)/python -m pytest $(ARGS)

exhaustive: build $(call groups,test)
	$(BIN)/python tests/exhaustive/casts.py
	$(BIN)/python tests/exhaustive/pairs.py

bench: build $(call groups,bench)
	$(BIN)/python benchmarks/run.py $(ARGS)

lint: lint-python lint-c

lint-python: $(call groups,build lint)
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy

C_FILES = $(shell find $(wildcard csrc cuda tests benchmarks) -type f \
	\( -name '*.[ch]' -o -name '*.cu' -o -name '*.cuh' -o -name '*.cpp' -o -name '*.hpp' \))

lint-c: $(call groups,build lint)
	$(BIN)/clang-format --dry-run --Werror $(C_FILES)
	$(BIN)/python tools/tidy.py
	CFLAGS=-Werror $(BIN)/python setup.py -q build_ext --build-lib build/lint

clean:
	rm -rf build halfops/*.so

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

# pip reads dependency groups from 25.1 on.
$(VENV)/.group-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install -q "pip>=25.1"
	$(BIN)/python -m pip install -q --no-compile --group $*
	touch $@
