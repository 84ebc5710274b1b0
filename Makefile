# Each target installs what it needs into $(VENV) first. `make help` lists them.
PYTHON ?= python3
VENV ?= .venv
JOBS ?= 2

unexport PYTHONDONTWRITEBYTECODE
export PATH := $(abspath $(VENV))/bin:$(PATH)
PIP = $(VENV)/bin/python -m pip install --quiet

.PHONY: help demo test test-all lint format pytest lit fuzz stablehlo clean
.PHONY: bench bench-odd bench-matmul bench-memory bench-distributed bench-torch bench-gpu

help: ## list the targets
	@awk -F ':.*## ' '/^[a-z-]+:.*## / { printf "  %-14s %s\n", $$1, $$2 }' Makefile

demo: $(VENV)/.base ## train a small GPT and print what it writes
	$(VENV)/bin/python examples/gpt.py

test: lint pytest lit ## what CI runs: lint, types, pytest and lit

test-all: PYTEST_FLAGS += --slow
test-all: test ## the same, with the slow tests

lint: $(VENV)/.dev ## ruff and basedpyright
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/basedpyright --pythonpath $(VENV)/bin/python

format: $(VENV)/.dev ## sort imports and format the source
	$(VENV)/bin/ruff check --select I --fix .
	$(VENV)/bin/ruff format .

pytest: $(VENV)/.dev ## the Python tests
	$(VENV)/bin/pytest -q -n $(JOBS) --dist loadfile $(PYTEST_FLAGS)

lit: $(VENV)/.dev ## the FileCheck tests
	$(VENV)/bin/lit -sv -j $(JOBS) tests/filecheck

fuzz: $(VENV)/.base ## random programs and damaged files, for an hour or two; FUZZ_FLAGS=--help
	PYTHONPATH=tests $(VENV)/bin/python -m fuzzing $(FUZZ_FLAGS)
	PYTHONPATH=tests $(VENV)/bin/python -m fuzzing.mutate $(DIR)

stablehlo: $(VENV)/.base ## run StableHLO's test programs: make stablehlo DIR=path/to/testdata
	$(VENV)/bin/python scripts/stablehlo_suite.py $(or $(DIR),$(error name the folder with DIR=...))

bench: $(VENV)/.bench ## time backlit beside PyTorch, torch.compile and JAX
	$(VENV)/bin/python benchmarks/run.py --chart docs/speed.svg $(BENCH_FLAGS)

bench-odd: $(VENV)/.bench ## the same at odd sizes
	$(VENV)/bin/python benchmarks/run.py --sizes odd $(BENCH_FLAGS)

bench-matmul: $(VENV)/.bench ## matrix products of real models' shapes
	$(VENV)/bin/python benchmarks/run.py --matmul $(BENCH_FLAGS)

bench-memory: $(VENV)/.bench ## step time against memory, under budgets
	$(VENV)/bin/python benchmarks/memory.py --chart docs/memory.svg $(BENCH_FLAGS)

bench-distributed: $(VENV)/.bench ## two ranks beside DistributedDataParallel
	$(VENV)/bin/python benchmarks/distributed.py $(BENCH_FLAGS)

bench-torch: $(VENV)/.bench ## distilgpt2 and ResNet-18 through torch.compile
	$(VENV)/bin/python benchmarks/torch_compile.py $(BENCH_FLAGS)

bench-gpu: $(VENV)/.bench ## the workloads on a GPU
	$(VENV)/bin/python benchmarks/run.py --sizes gpu $(BENCH_FLAGS)

clean: ## remove the environment and all build products
	rm -rf $(VENV) .whl build *.egg-info

$(VENV)/bin/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.base: pyproject.toml | $(VENV)/bin/python
	$(PIP) -e .
	@touch $@

$(VENV)/.dev: pyproject.toml | $(VENV)/bin/python
	$(VENV)/bin/python scripts/install_pycuda.py
	$(PIP) -e '.[dev,lit,mpi,cuda]'
	@touch $@ $(VENV)/.base

$(VENV)/.bench: $(VENV)/.dev
	$(PIP) -e '.[bench]'
	@touch $@
