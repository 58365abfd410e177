PYTHON ?= python3
BIN := .venv/bin
MODEL := HuggingFaceTB/SmolVLM-256M-Instruct
# Much of the time goes on starting processes, so two files run at once, on a thread each.
PYTEST := OMP_NUM_THREADS=1 OMP_WAIT_POLICY=PASSIVE $(BIN)/pytest --numprocesses 2 --dist loadfile

.PHONY: setup demo test test-slow lint

# Loading the model once downloads exactly the files that it needs.
setup: .venv/installed
	$(BIN)/python -c "from volcano_ray import Replica; Replica('$(MODEL)', device='cpu')"

demo: .venv/installed
	$(BIN)/volcano-ray demo

test: setup
	$(PYTEST)

test-slow: setup
	$(PYTEST) -m slow

lint: .venv/installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

.venv/installed: pyproject.toml constraints.txt
	@$(PYTHON) -c "import sys; sys.exit(sys.version_info < (3, 11) and 'Python 3.11 or later is needed: make PYTHON=python3.11')"
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
