# make train    set up, and train a tiny model        make test      set up, and run the quick tests
# make install  only set up                           make test-all  the slow tests too
# make lint     ruff, mypy and import-linter          make gpu       every GPU test and benchmark, on one card
# make docs     write the docs' tables of config keys
PYTHON ?= python3
VENV ?= .venv
# PyTorch and transformers, which tests and benchmarks compare with, want an older tokenizers: they live apart.
REFERENCE_PYTHON ?= $(PYTHON)
REFERENCE := .venv-reference

BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU' | grep -v '^0$$')
CUDA := $(if $(GPU),cuda12)
# Named for the interpreter, so that choosing another one makes the environment anew.
STAMP := $(VENV)/.made-$(shell "$(PYTHON)" -c 'import platform; print(platform.python_version())')$(CUDA)
PYTEST := $(BIN)/pytest $(if $(GPU),,-n auto --maxprocesses 4 --dist worksteal)

# pip compiles on one core, packages' own tests included, which is most of an install's time.
install = $(1)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile $(2) \
	&& { $(1)/bin/python -m compileall -qq -j0 -x '/tests?/' $(1)/lib || true; }

.PHONY: train install test test-all lint gpu

train: $(STAMP)-core
	$(BIN)/treadle train tiny --out runs/tiny $(if $(GPU),,--devices 2)
	$(BIN)/treadle sample runs/tiny --prompt "def "

install: $(STAMP)-test

test: $(STAMP)-test
	$(PYTEST) -m "not slow"

test-all: $(STAMP)-all $(REFERENCE)/.made
	TREADLE_REFERENCE_PYTHON="$(CURDIR)/$(REFERENCE)/bin/python" $(PYTEST)

lint: $(STAMP)-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.PHONY: docs
docs: $(STAMP)-core
	$(BIN)/python docs/key_tables.py

gpu: $(STAMP)-test $(REFERENCE)/.made
	$(BIN)/pytest -m gpu
	CUDA_VISIBLE_DEVICES=$${CUDA_VISIBLE_DEVICES:-0} TREADLE_REFERENCE_PYTHON="$(CURDIR)/$(REFERENCE)/bin/python" \
		$(BIN)/treadle bench step

$(STAMP):
	@"$(PYTHON)" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Treadle needs Python 3.11 or later: try make PYTHON=python3.12")'
	"$(PYTHON)" -m venv $(if $(wildcard $(VENV)/.made-*),--clear) $(VENV)
	@touch $@

extras_core :=
extras_test := test plan
extras_lint := lint
extras_all := test plan notebook wandb
comma := ,
extras = $(subst $() ,$(comma),$(strip $(CUDA) $(extras_$*)))

$(STAMP)-%: pyproject.toml constraints.txt | $(STAMP)
	$(call install,$(VENV),--constraint constraints.txt --editable ".$(if $(extras),[$(extras)])")
	@touch $(STAMP)-core $@

$(REFERENCE)/.made: constraints.txt
	"$(REFERENCE_PYTHON)" -m venv $(REFERENCE)
	$(call install,$(REFERENCE),$$(grep -E '^(torch|transformers|trl)==' constraints.txt))
	@touch $@
