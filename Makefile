PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
PIP := $(BIN)/python -m pip install --quiet

.PHONY: demo test test-slurm lint bench clean

demo: $(VENV)/.installed
	$(BIN)/python examples/demo.py demo-output

test: $(VENV)/.test-installed
	$(BIN)/python -m pytest -n auto --maxprocesses 4 --dist worksteal $(ARGS)

# Needs root and .ci/install-slurm. bash reaps the daemons' orphans, and they all end with the namespaces.
test-slurm: $(VENV)/.test-installed
	unshare --net --mount --uts --pid --fork --kill-child --mount-proc \
		bash -c '"$$@"; exit' - $(BIN)/python -m pytest tests/slurm $(ARGS)

lint: $(VENV)/.lint-installed
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

bench: $(VENV)/.bench-installed .tools/s3/bin/minio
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

.tools/s3/bin/minio:
	micromamba create --yes --quiet --prefix "$(CURDIR)/.tools/s3" --channel conda-forge minio-server s5cmd
