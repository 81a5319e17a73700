# make train    set up, and train a tiny model        make test      set up, and run the quick tests
# make install  only set up                           make test-all  the slow tests too
# make lint     ruff, mypy and import-linter          make gpu       every GPU test and benchmark
# make docs     write the docs' tables of config keys  make soak      the longest tests, which CI leaves out
# make test-jax JAX=0.11.2  compile for H100s and rehearse gpu-feed, with that JAX and a GPU image's packages
# make test-cudnn PYTHON=python3.12  build every kernel with the real cuDNN and Mosaic; QUICK=1 for CI's part
# make install-in-image  install into PYTHON itself, and keep the JAX and DALI that it has
PYTHON ?= python3
VENV ?= .venv
# PyTorch and transformers, which tests and benchmarks compare with, want an older tokenizers: they live apart.
REFERENCE_PYTHON ?= $(PYTHON)
REFERENCE := .venv-reference
HARNESS := lm-eval|dataproperty|pytablewriter|tabledata|typepy
JAX ?= 0.11.2
# The S3 server that the slow tests start on loopback.
WEED ?= $(CURDIR)/.venv-seaweedfs/bin/weed

BIN := $(VENV)/bin
GPU := $(shell nvidia-smi -L 2>/dev/null | grep -c '^GPU' | grep -v '^0$$')
# CUDA 13 needs driver 580 and compute capability 7.5. Capabilities 10 and 11 need its cuBLAS, whatever the driver.
CUDA_FOR_CARDS := $$1 < 7.5 { old = 1 } $$2 < 580 && ($$1 < 10 || $$1 >= 12) { old = 1 } END { print old ? 12 : 13 }
ifneq ($(GPU),)
CUDA := cuda$(shell nvidia-smi --query-gpu=compute_cap,driver_version --format=csv,noheader \
	| sed -E 's/, *([0-9]+).*/ \1/' | awk '$(CUDA_FOR_CARDS)')
endif
# Named for the interpreter, so that choosing another one makes the environment anew.
STAMP := $(VENV)/.made-$(shell "$(PYTHON)" -c 'import platform; print(platform.python_version())')$(CUDA)
PYTEST := $(BIN)/pytest $(if $(GPU),,-n auto --maxprocesses 4 --dist worksteal)

# pip compiles on one core, packages' own tests included, which is most of an install's time.
install = $(1)/bin/python -m pip install --quiet --disable-pip-version-check --no-compile $(2) \
	&& { $(1)/bin/python -m compileall -qq -j0 -x '/tests?/' $(1)/lib || true; }

# A GPU image brings its own JAX. `make gpu` then uses that Python as it is, and installs nothing.
has = $(shell "$(PYTHON)" -c 'from importlib.util import find_spec as has; print(($(1)) and "yes" or "")')
ifneq ($(call has,has("jax_cuda12_plugin") or has("jax_cuda13_plugin")),)
GPU_PYTHON := PYTHONPATH="$(CURDIR)/src$${PYTHONPATH:+:$$PYTHONPATH}" PYTHONUNBUFFERED=1 "$(PYTHON)"
TWIN = $(if $(TREADLE_REFERENCE_PYTHON)$(call has,has("torch")),,--no-twin)
else
GPU_PYTHON := TREADLE_REFERENCE_PYTHON="$(CURDIR)/$(REFERENCE)/bin/python" PYTHONUNBUFFERED=1 $(BIN)/python
gpu-packages: $(STAMP)-test
gpu-bench: $(REFERENCE)/.made
endif
# Only these files are collected, so that what other tests import need not be there.
GPU_TESTS = $(GPU_PYTHON) -m pytest -v --durations=0 -m gpu $(if $(REHEARSE),--rehearse-gpu,--require-gpu) \
	$(shell grep -rl --include='test_*.py' 'mark\.gpu' tests)
GPU_PARTS := gpu-doctor gpu-kernels gpu-feed gpu-images gpu-training gpu-bench
KERNELS := cudnn or fp8 or kernel
FEED := dali or feed

.PHONY: train install install-in-image test test-all soak test-jax test-cudnn lint gpu gpu-packages $(GPU_PARTS)
.NOTPARALLEL:

train: $(STAMP)-core
	$(BIN)/treadle train tiny --out runs/tiny $(if $(GPU),,--devices 2)
	$(BIN)/treadle sample runs/tiny --prompt "def "

install: $(STAMP)-test

install-in-image:
	"$(PYTHON)" install_in_image.py $(EXTRAS)

test: $(STAMP)-test
	$(PYTEST) -m "not slow"

test-all: MARKS := not soak
soak: MARKS := soak
test-all soak: $(STAMP)-all $(REFERENCE)/.made
	@test -x "$(WEED)" || command -v micromamba >/dev/null \
		|| { echo "The slow tests need SeaweedFS. Install micromamba, or run: make test-all WEED=/path/to/weed"; exit 1; }
	test -x "$(WEED)" || micromamba create --quiet --yes --prefix ./.venv-seaweedfs --override-channels -c conda-forge seaweedfs=4.18
	TREADLE_WEED="$(WEED)" TREADLE_REFERENCE_PYTHON="$(CURDIR)/$(REFERENCE)/bin/python" $(PYTEST) -m "$(MARKS)"

lint: $(STAMP)-lint
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.PHONY: docs
docs: $(STAMP)-core
	$(BIN)/python docs/key_tables.py

test-jax: .venv-jax-$(JAX)/.made
	$(<D)/bin/pytest -m "not slow" tests/research/training/test_on_h100s.py tests/parallel/compiled
	$(<D)/bin/pytest tests/research/training/test_on_h100s.py -k llama_fits_one_node
	$(MAKE) gpu-doctor gpu-feed PYTHON=$(<D)/bin/python REHEARSE=1

# Mosaic compiles for one kind of GPU in a process, so the B200 has processes of its own.
CUDNN_TESTS = .venv-cudnn/bin/pytest -n auto --maxprocesses 4 --dist worksteal tests/cudnn $(if $(QUICK),-m "not soak")
test-cudnn: .venv-cudnn/.made
	$(CUDNN_TESTS) -k "not b200"
	$(CUDNN_TESTS) -k b200

# Each part can be run alone. REHEARSE=1 runs them on the CPU.
gpu: gpu-packages
	@$(MAKE) --no-print-directory --keep-going --assume-old=gpu-packages $(GPU_PARTS)

$(GPU_PARTS): gpu-packages

gpu-packages:
	@$(GPU_PYTHON) tests/support/packages.py

gpu-doctor:
	$(GPU_PYTHON) -m treadle doctor

gpu-kernels:
	$(GPU_TESTS) -k "$(KERNELS)"

gpu-feed:
	$(GPU_TESTS) -k "($(FEED)) and not ($(KERNELS) or decode_images)"

gpu-images:
	$(GPU_TESTS) -k decode_images
	$(GPU_PYTHON) -m treadle bench feed --images 256

gpu-training:
	$(GPU_TESTS) -k "not ($(KERNELS) or $(FEED))"

gpu-bench:
	cards=$${CUDA_VISIBLE_DEVICES:-0}; CUDA_VISIBLE_DEVICES=$${cards%%,*} $(if $(REHEARSE),JAX_PLATFORMS=cpu) \
		$(GPU_PYTHON) -m treadle bench step --turns $(if $(REHEARSE),1,10) $(TWIN)

$(STAMP):
	@"$(PYTHON)" -c 'import sys; sys.version_info >= (3, 11) or sys.exit("Treadle needs Python 3.11 or later: try make PYTHON=python3.12")'
	"$(PYTHON)" -m venv $(if $(wildcard $(VENV)/.made-*),--clear) $(VENV)
	@touch $@

extras_core :=
# A CUDA extra has the compiler that `plan` needs, and a second plugin would clash with it.
PLAN := $(if $(CUDA),,plan)
extras_test := test $(PLAN)
extras_lint := lint
extras_all := test $(PLAN) notebook wandb eval s3
comma := ,
extras = $(subst $() ,$(comma),$(strip $(CUDA) $(extras_$*)))

$(STAMP)-%: pyproject.toml constraints.txt | $(STAMP)
	$(call install,$(VENV),--constraint constraints.txt --editable ".$(if $(extras),[$(extras)])")
	@touch $(STAMP)-core $@

$(REFERENCE)/.made: constraints.txt
	"$(REFERENCE_PYTHON)" -m venv $(REFERENCE)
	$(call install,$(REFERENCE),$$(grep -E '^(datasets|datatrove|grain|peft|pillow|torch|transformers|trl|webdataset|$(HARNESS))==' constraints.txt))
	@touch $@

# Only JAX 0.12 can have cuDNN build for an absent GPU. A later cuDNN asks more of the GPU than XLA describes.
CUDNN := nvidia-cudnn-cu12==9.19.0.56 nvidia-cublas-cu12==12.9.3.13 nvidia-cuda-nvrtc-cu12==12.9.86 nvidia-cuda-runtime-cu12==12.9.79
.venv-cudnn/.made: pyproject.toml constraints.txt
	@"$(PYTHON)" -c 'import sys; sys.version_info >= (3, 12) or sys.exit("This needs Python 3.12: try make test-cudnn PYTHON=python3.12")'
	"$(PYTHON)" -m venv --clear $(@D)
	grep -v '^nvidia-cudnn' constraints.txt > $(@D)/constraints.txt
	$(call install,$(@D),--constraint $(@D)/constraints.txt --editable ".[test$(comma)plan]" $(CUDNN))
	@touch $@

# GPU images carry tokenizers 0.2x, for transformers, and lack the packages that are taken out here.
.venv-jax-%/.made: pyproject.toml constraints.txt
	"$(PYTHON)" -m venv --clear $(@D)
	grep -vE '^(jax|tokenizers|huggingface-hub)' constraints.txt > $(@D)/constraints.txt
	$(call install,$(@D),--constraint $(@D)/constraints.txt --editable ".[test$(comma)plan]" jax==$* "tokenizers<1")
	$(@D)/bin/python -m pip uninstall --quiet --yes nvidia-dali-cuda120 backports.zstd tensorboardX simplejpeg cryptography
	@touch $@
