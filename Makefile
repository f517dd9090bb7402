PYTHON ?= python3
BIN := .venv/bin
STAMP := .venv/.installed

.PHONY: demo test test-exhaustive test-models lint setup

demo: $(STAMP)
	mkdir -p build
	$(BIN)/graphferry inspect fixtures/digits.pb
	$(BIN)/graphferry convert fixtures/digits.pb -o build/digits.ferry --input fixtures/digits_images.npy --strict
	$(BIN)/python examples/classify_digits.py build/digits.ferry

test: $(STAMP)
	$(BIN)/pytest -n 2

test-exhaustive: $(STAMP)
	$(BIN)/pytest -n 2 -m exhaustive

test-models: $(STAMP)
	$(BIN)/pytest -m download -rP tests/test_real_models.py

lint: $(STAMP)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

setup: $(STAMP)

$(STAMP): pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -c constraints.txt -e '.[dev]'
	touch $@
