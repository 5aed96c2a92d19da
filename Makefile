# Each target but gpu-check and gpu-packages first makes the virtual environment, or adopts the one that is there.
# ARGS goes to the command: `make test ARGS="-k domain"`, `make bench ARGS="--models minilm"`.
PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
INSTALLED := $(VENV)/.installed
NOX_INSTALLED := $(VENV)/.installed-nox
GPU_PYTHON ?= 3.12
GPU_PLATFORM ?= manylinux2014_x86_64
OLDEST_TRITON := $(abspath $(VENV))/triton-3.6
NEW_GCC := $(abspath $(VENV))/gcc-16

.PHONY: demo test test-slow test-extras test-cross test-tensorrt test-compilers test-oldest-triton check-triton-models fuzz lint bench bench-generation bench-training gpu-check gpu-packages install

demo: $(NOX_INSTALLED)
	$(BIN)/python examples/demo.py

# A broad slice, and all the rest. tests/sampling.py says what counts as slow.
test: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m "not slow" $(ARGS)

test-slow: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -m slow $(ARGS)

# TensorFlow and Ray constrain NumPy and protobuf, so they get an environment of their own.
test-extras:
	test -x .venv-extras/bin/python || $(PYTHON) -m venv .venv-extras
	.venv-extras/bin/python -m pip install --quiet --constraint requirements-dev.txt torch
	.venv-extras/bin/python -m pip install --quiet --editable '.[tensorflow,ray]' pytest
	.venv-extras/bin/python -m pytest tests/extras $(ARGS)

# Exports for other processors, under QEMU. A test whose compiler or emulator is missing is skipped, and says so.
test-cross: $(INSTALLED)
	$(BIN)/python -m pytest -n 2 -rs tests/cross $(ARGS)

# Builds real engines, and runs their regions in a stand-in. It downloads TensorRT for RTX and two models.
test-tensorrt: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable '.[tensorrt]'
	$(BIN)/python -m pytest -n 2 tests/tensorrt $(ARGS)

# The fuzzer's slice with clang, and with a current gcc where micromamba can install one. A warning fails it too.
# clang's OpenMP threads would spin beside torch's.
fuzz_with = CC="$(1) -Wall -Wextra -Werror" KMP_BLOCKTIME=0 $(BIN)/python -m pytest -n 2 tests/fuzz/test_random_graphs.py -k generated_c $(ARGS)
test-compilers: $(INSTALLED)
	command -v clang || { apt-get update --quiet && apt-get install --yes --quiet clang libomp-dev; }
	$(call fuzz_with,clang)
ifneq ($(shell command -v micromamba)$(wildcard $(NEW_GCC)/bin/gcc),)
	test -x $(NEW_GCC)/bin/gcc || micromamba create --yes --quiet --prefix $(NEW_GCC) --channel conda-forge gcc=16
	$(call fuzz_with,$(NEW_GCC)/bin/gcc)
else
	@echo "Not run with a current gcc: install micromamba to get one."
endif

# Builds kernels, scans their machine code, and launches them above the stand-in driver, with the oldest Triton.
test-oldest-triton: $(INSTALLED) $(OLDEST_TRITON)
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python -m pytest -n 2 $(ARGS) \
		tests/codegen/triton/test_triton_hazards.py tests/codegen/test_triton_build.py tests/runtime/test_cuda_layer.py tests/runtime/test_cuda_neighbours.py \
		tests/codegen/triton/test_triton_attention.py::test_every_tile_builds_without_spills \
		tests/autodiff/test_attention.py::test_the_kernels_build_without_spills_or_races

# Real models through their generated Triton, with no GPU, under the newest and the oldest Triton.
check-triton-models: $(INSTALLED) $(OLDEST_TRITON)
	$(BIN)/python -m bench.triton_models $(ARGS)
	PYTHONPATH=$(OLDEST_TRITON) $(BIN)/python -m bench.triton_models $(ARGS)

# Each run prints its fresh seed; `ARGS="--seed 7"` repeats one.
fuzz: $(INSTALLED)
	$(BIN)/python -m tests.fuzz --backend c --graphs 5000 $(ARGS)
	$(BIN)/python -m tests.fuzz --backend triton --graphs 1000 $(ARGS)
	$(BIN)/python -m tests.fuzz --sanitize --graphs 600 $(ARGS)
	$(BIN)/python -m tests.fuzz --export --graphs 1000 $(ARGS)
	$(BIN)/python -m tests.fuzz --export --sanitize --graphs 300 $(ARGS)
	$(BIN)/python -m tests.fuzz --gradients --backend c --graphs 2000 $(ARGS)
	$(BIN)/python -m tests.fuzz --gradients --backend triton --graphs 300 $(ARGS)
	$(BIN)/python -m tests.fuzz --gradients --sanitize --graphs 300 $(ARGS)
	$(BIN)/python -m tests.fuzz --ranks 2 --graphs 500 $(ARGS)
	$(BIN)/python -m tests.fuzz --regions run --graphs 500 $(ARGS)
	$(BIN)/python -m tests.fuzz --planted
	NOX_FUZZ_CASES=20000 $(BIN)/python -m pytest tests/parsers

lint: $(INSTALLED)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Without its dependencies OpenVINO comes without its telemetry package.
bench: $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps openvino
	$(BIN)/python -m bench $(ARGS)

# llama.cpp is built for this processor, which takes some minutes. Whisper's input needs the program espeak-ng.
bench-generation: $(INSTALLED)
	CMAKE_ARGS="-DLLAVA_BUILD=OFF" $(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable '.[bench-generation]'
	$(BIN)/python -m bench.generation $(ARGS)

bench-training: $(INSTALLED)
	$(BIN)/python -m bench.training $(ARGS)

# Installs nothing, so that it needs no network: without the virtual environment it takes the machine's own torch.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu $(ARGS)

# For a GPU machine with no network, which has torch, NumPy and onnx: the packages that gpu-check needs besides.
gpu-packages:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m bench.gpu_packages $(GPU_PYTHON) $(GPU_PLATFORM)

install: $(INSTALLED)

# That Triton's interpreter cannot run loops under a later NumPy.
$(OLDEST_TRITON): | $(INSTALLED)
	$(BIN)/python -m pip install --quiet --no-deps --target $@ 'triton==3.6.*' 'numpy<2.4'

# Only nox and its dependencies. The constraint picks the torch that the other targets use, so they need not replace it.
$(NOX_INSTALLED): pyproject.toml setup.py requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint requirements-dev.txt --editable .
	touch $@

# Also the packages of the tests, the linters and the benchmarks.
$(INSTALLED): pyproject.toml setup.py requirements-dev.txt
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --requirement requirements-dev.txt
	$(BIN)/python -m pip install --quiet --editable '.[dev,bench]'
	touch $@
