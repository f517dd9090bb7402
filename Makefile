PYTHON ?= python3
BIN := .venv/bin
STAMP := .venv/.installed

.PHONY: demo test test-exhaustive test-models test-quantizer lint setup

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

test-quantizer: $(STAMP) build/quantizer/.installed
	$(BIN)/pytest -m quantizer tests/exporter/test_calibration.py

# ai-edge-quantizer pins an older LiteRT than ours, so it has an environment of its own.
build/quantizer/.installed: tests/exporter/quantizer-requirements.txt | $(STAMP)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python build/quantizer
	$(BIN)/uv pip install --quiet --python build/quantizer -r $<
	touch $@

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
