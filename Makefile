PYTHON ?= python3
VENV ?= .venv
# `make test EXTRAS=test-all` adds the tests of TensorFlow, PostgreSQL, S3 and the dashboard.
EXTRAS ?= test

.PHONY: run test lint stubs reference bench

run: $(VENV)/.has-server
	$(VENV)/bin/snapreg-server serve

test: $(VENV)/.has-$(EXTRAS)
	$(VENV)/bin/pytest -n auto --dist worksteal

lint: $(VENV)/.has-lint
	$(VENV)/bin/ruff check .
	$(VENV)/bin/ruff format --check .
	$(VENV)/bin/mypy
	$(VENV)/bin/lint-imports
	$(VENV)/bin/buf lint protos
	for old in tests/released/*/contract.binpb; do $(VENV)/bin/buf breaking protos --against $$old || exit; done

# The peers pin many packages, so they get an environment of their own.
bench:
	$(MAKE) VENV=.venv-bench .venv-bench/.has-bench
	.venv-bench/bin/python -m benchmarks $(SUITE)

reference:
	$(PYTHON) docs/reference.py > docs/reference.md

stubs: export PATH := $(abspath $(VENV))/bin:$(PATH)
stubs: $(VENV)/.has-stubs
	$(VENV)/bin/python -m grpc_tools.protoc -I protos \
		--python_out=client --mypy_out=quiet:client protos/snapreg/v1/*.proto
	$(VENV)/bin/python -m grpc_tools.protoc -I protos \
		--grpc_python_out=client --mypy_grpc_out=quiet:client protos/snapreg/v1/registry.proto

$(VENV)/bin/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.has-server: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable .
	touch $@

$(VENV)/.has-%: pyproject.toml | $(VENV)/bin/pip
	$(VENV)/bin/pip install --quiet --editable '.[$*]'
	touch $@
