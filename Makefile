VERSION := $(shell cat .python-version)
PYTHON ?= $(shell command -v python$(VERSION) || uv python find $(VERSION) 2>/dev/null || echo python3)
IS_RIGHT := -c "import sys; sys.exit(not sys.version.startswith('$(VERSION).'))" 2>/dev/null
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

.venv/installed: pyproject.toml constraints.txt .python-version
	@$(BIN)/python $(IS_RIGHT) || $(PYTHON) $(IS_RIGHT) || { echo "Python $(VERSION) is needed, as Ray has no build for later ones: get it with 'uv python install $(VERSION)' or from python.org." >&2; exit 1; }
	@test -x $(BIN)/pip && $(BIN)/python $(IS_RIGHT) || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[dev]"
	touch $@
