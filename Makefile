PYTHON ?= python3
BIN := .venv/bin
EXTRAS := $(if $(filter Darwin-arm64,$(shell uname -s)-$(shell uname -m)),[mlx])

.PHONY: install quickstart test test-slow lint docs benchmark mac

install: .venv/.dev

# Repeating it continues an interrupted run, or shows a finished one's result again.
quickstart: .venv/.base
	@$(BIN)/groupwise train recipes/quickstart.yaml --resume $(ARGS)
	@echo "        (after: source $(BIN)/activate)"

test: lint
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow" $(ARGS)

test-slow: .venv/.dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m slow $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/lint-imports --no-logo

docs: .venv/.base
	$(BIN)/python -m groupwise.cli.reference > docs/options.md

benchmark: .venv/.dev
	$(BIN)/python -m benchmarks.step $(ARGS)

mac: .venv/.dev
	$(BIN)/pytest tests/test_contract.py tests/test_mlx.py tests/test_gpu.py
	$(BIN)/python -m benchmarks.step --backend mlx --skip-trl $(ARGS)

.venv/.base: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.$(EXTRAS)'
	@touch $@

.venv/.dev: .venv/.base
	$(BIN)/python -m pip install --quiet --constraint constraints.txt --editable '.[dev]'
	@touch $@
