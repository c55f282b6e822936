PYTHON ?= python3
BIN := .venv/bin
MARKS ?= not slow
GPU_PYTHON ?= 3.12.3
# The tests start the command hundreds of times, and each start would compile it again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install demo test lint schemas lock gpu-kit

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
	for name in config host lock run launch rank verdict mutants; do \
		$(BIN)/train-acceptance schema $$name > contracts/$$name.schema.json || exit; \
	done

DOWNLOAD = $(BIN)/pip download --quiet --only-binary :all: --python-version $(GPU_PYTHON) \
	$(foreach tag,_2_28 _2_17 2014 1,--platform manylinux$(tag)_$(shell uname -m))

gpu-kit: install
	rm -rf .gpu-kit
	$(DOWNLOAD) --dest .gpu-kit/tools --no-deps --requirement action/requirements.lock
	rm .gpu-kit/tools/pyarrow-*  # Larger than all the rest, and only Parquet files need it.
	$(DOWNLOAD) --dest .gpu-kit/tools --find-links .gpu-kit/tools pytest hypothesis \
		$$(grep -o '^packaging==[^ ]*\|^pygments==[^ ]*' action/requirements.lock)
	$(DOWNLOAD) --dest .gpu-kit --no-deps $$($(BIN)/python -c 'from benchmarks.stacks.wheels import PEFT; print(PEFT)')

lock:
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --extra dev --generate-hashes \
		--no-header --no-annotate --output-file requirements.lock pyproject.toml
	$(BIN)/uv pip compile --quiet --universal --python-version 3.10 --constraints requirements.lock \
		--generate-hashes --no-header --no-annotate --output-file action/requirements.lock pyproject.toml
