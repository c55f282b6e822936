PYTHON ?= python3
BIN := .venv/bin
MARKS ?= not slow

.PHONY: install demo test lint schemas lock

install: .venv/installed

.venv/installed: pyproject.toml requirements.lock
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --require-hashes -r requirements.lock
	$(BIN)/pip install --quiet --no-deps --editable .
	touch $@

demo: install
	rm -rf .demo
	$(BIN)/train-acceptance demo --output .demo

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadgroup -m '$(MARKS)' $(ARGS)

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

schemas: install
	for name in config host lock run launch rank verdict; do \
		$(BIN)/train-acceptance schema $$name > contracts/$$name.schema.json || exit; \
	done

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --extra dev --generate-hashes \
		--no-header --no-annotate --output-file requirements.lock pyproject.toml
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --constraints requirements.lock \
		--generate-hashes --no-header --no-annotate --output-file action/requirements.lock pyproject.toml
