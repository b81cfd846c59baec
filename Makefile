PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet
PYTEST := $(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal
STORES := $(CURDIR)/.tools/stores
WITH_STORES := unshare --net --pid --fork --kill-child --mount-proc bash -c 'ip link set lo up && "$$@"; exit' - \
	env PATH="$(STORES)/node_modules/.bin:$$PATH"

.PHONY: demo test test-rest test-all test-slurm test-stores lint bench clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py demo-output

test test-rest test-all: $(VENV)/.test-installed .tools/peers/.installed .tools/tokenizers

test:
	$(PYTEST) -m "not slow and not thorough" $(ARGS)

# The property tests run again, on more examples.
test-rest:
	$(PYTEST) -m "slow or thorough or hypothesis" --hypothesis-profile thorough $(ARGS)

test-all:
	$(PYTEST) -m "" --hypothesis-profile thorough $(ARGS)

# Needs root and .ci/install-slurm. bash reaps the daemons' orphans, and they all end with the namespaces.
test-slurm: $(VENV)/.test-installed
	unshare --net --mount --uts --pid --fork --kill-child --mount-proc \
		bash -c '"$$@"; exit' - $(BIN)/python -m pytest tests/slurm $(ARGS)

# Needs root and npm. Cloud drivers probe metadata addresses, so they run where there is only loopback.
test-stores: $(STORES)/.installed
	$(WITH_STORES) PYTHONPATH="$(STORES)/drivers" $(BIN)/python -m pytest tests/stores $(ARGS)
	$(WITH_STORES) PYTHONPATH="$(STORES)/older:$(STORES)/drivers" $(BIN)/python -m pytest tests/stores/test_azure.py

lint: $(VENV)/.lint-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench-installed .tools/s3/bin/minio .tools/tokenizers
	PATH="$(CURDIR)/.tools/s3/bin:$$PATH" $(BIN)/python -m benchmarks $(ARGS)

clean:
	rm -rf $(VENV) .tools demo-output

# An old pip searches for many minutes for releases of s3fs and boto3 that fit together.
$(VENV)/.installed: pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv $(VENV)
	$(PIP) --upgrade pip
	$(PIP) --editable .
	touch $@

$(VENV)/.test-installed: $(VENV)/.installed requirements/test.txt requirements/core-test.txt
	$(PIP) --editable . --requirement requirements/test.txt
	touch $@

# mypy reads the frameworks' own types.
$(VENV)/.lint-installed: $(VENV)/.test-installed requirements/lint.txt
	$(PIP) --requirement requirements/lint.txt
	touch $@

$(VENV)/.bench-installed: $(VENV)/.test-installed $(wildcard benchmarks/requirements*.txt)
	$(PIP) --requirement benchmarks/requirements.txt
	$(PIP) --no-deps --requirement benchmarks/requirements-no-deps.txt
	touch $@

# Laid over the venv, so that `make test` runs without the drivers. The older adlfs quotes its ETags in two ways.
$(STORES)/.installed: requirements/stores.txt | $(VENV)/.test-installed
	rm -rf "$(STORES)"
	$(PIP) --target "$(STORES)/drivers" --requirement requirements/stores.txt
	$(PIP) --target "$(STORES)/older" --no-deps "adlfs<2026.8"
	npm install --silent --no-audit --ignore-scripts --prefix "$(STORES)" azurite@3
	touch $@

.tools/peers/.installed: requirements/peers-no-deps.txt | $(VENV)/.test-installed
	rm -rf .tools/peers
	$(PIP) --no-deps --target .tools/peers --requirement requirements/peers-no-deps.txt
	touch $@

# The tests of the real tokenizers are skipped where the Hub is out of reach.
.tools/tokenizers: | $(VENV)/.test-installed
	-HF_HUB_OFFLINE=0 $(BIN)/python -m tests.support.tokenizers $@

.tools/s3/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/s3" --channel conda-forge minio-server s5cmd
