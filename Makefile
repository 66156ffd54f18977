# Every target sets up what it needs, given Python, git and make.

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
QUICK_EXTRAS := examples,offline,plot,remote,sacrebleu,safetensors,test,tokenizers,tune,video
# Tests start many interpreters, and each would compile every module again.
unexport PYTHONDONTWRITEBYTECODE
# Neighbouring tests share fixtures and compiled programs, so each worker takes a block of them.
PYTEST := -m pytest -q -n auto --maxprocesses 4 --dist worksteal

# Python 3.11 resolves an older JAX than later versions do, so a smoke set, with NNX and every export,
# runs on the other side of that line.
SECOND_PYTHON ?= $(shell $(PYTHON) scripts/second_python.py)

.PHONY: demo docs test lint test-all test-slow test-optimized test-second-python benchmark clean

# The sets of tests compile many of the same programs.
test test-slow test-optimized: export JAX_COMPILATION_CACHE_DIR ?= $(abspath $(VENV))/compiled-tests

demo: $(VENV)/.demo
	$(BIN)/traxel train-rl --config_file=ppo_cartpole --output_dir=runs/ppo
	$(BIN)/traxel train --config_file=mlp_digits --output_dir=runs/digits
	@echo "See both with: $(BIN)/tensorboard --logdir runs"

docs: $(VENV)/.docs
	$(BIN)/mkdocs build
	@echo "Read it, with search, by: $(BIN)/mkdocs serve"

test: lint
	$(BIN)/python $(PYTEST) -m "not slow"

lint: $(VENV)/.test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

test-all: test test-slow test-optimized test-second-python

test-slow: $(VENV)/.all
	$(BIN)/python $(PYTEST) -m "slow and not optimized"

# The other tests turn XLA's optimizations off, to compile sooner. Users have them on.
test-optimized: $(VENV)/.all
	XLA_FLAGS= $(BIN)/python $(PYTEST) -m optimized

test-second-python: .venv-second/.test
	.venv-second/bin/python $(PYTEST) -m smoke

benchmark: $(VENV)/.all .venv-peers/.installed
	$(BIN)/python benchmarks/speed.py --peers .venv-peers/bin/python

clean:
	rm -rf $(VENV) .venv-second .venv-peers build dist site *.egg-info

$(VENV)/.demo: EXTRAS := examples
$(VENV)/.docs: EXTRAS := docs
$(VENV)/.test: EXTRAS := $(QUICK_EXTRAS),lint
$(VENV)/.all: EXTRAS := $(QUICK_EXTRAS),lint,atari,box2d,docs,gymnax,mlflow,mujoco,onnx,playground,tensorflow,test-browser,test-data,wandb
$(VENV)/.demo $(VENV)/.docs $(VENV)/.test $(VENV)/.all: pyproject.toml setup.py constraints.txt | $(BIN)/python
	$(BIN)/python -m pip install -q --no-compile -c constraints.txt -e '.[$(EXTRAS)]'
	touch $@

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

.venv-second/.test: pyproject.toml setup.py constraints.txt
	@test -n "$(SECOND_PYTHON)"
	"$(SECOND_PYTHON)" -m venv .venv-second
	.venv-second/bin/python -m pip install -q --no-compile -c constraints.txt -e '.[$(QUICK_EXTRAS),onnx,tensorflow]'
	touch $@

# PyTorch goes first, so that the peers find it there and do not ask for another build.
.venv-peers/.installed: benchmarks/peers.txt constraints.txt
	$(PYTHON) -m venv .venv-peers
	.venv-peers/bin/python -m pip install -q --no-compile -c constraints.txt torch
	.venv-peers/bin/python -m pip install -q --no-compile -c constraints.txt -r benchmarks/peers.txt
	touch $@
