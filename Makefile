PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin

.PHONY: demo farm test test-tools lint version-range benchmark

demo: $(VENV)/.installed
	PATH="$(abspath $(BIN)):$$PATH" sh examples/demo.sh

# For other settings: make farm OPTIONS="--port 9000 --state /srv/farm"
farm: $(VENV)/.installed-server
	$(BIN)/python -m scripts.install initdb redis-server
	$(BIN)/python -m scripts.local_farm $(OPTIONS)

# One worker more than the cores, as many tests spend their time waiting for servers.
test: test-tools
	$(BIN)/pytest -q -rfEs -n $$(($$(nproc) + 1)) --dist worksteal

test-tools: $(VENV)/.installed-dev
	$(BIN)/python -m scripts.arm_root & \
	$(BIN)/python -m scripts.install initdb redis-server docker-compose promtool chromium pgbouncer nginx \
		clang aarch64-linux-gnu-gcc && wait

# The linked folders are found twice by `mypy .`, and not at all by `ruff check farm`.
lint: $(VENV)/.installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy -p farm -p scripts
	$(BIN)/lint-imports

version-range: $(VENV)/.installed-dev
	$(BIN)/python -m scripts.version_range

benchmark: $(VENV)/.installed-benchmark
	$(BIN)/python -m benchmarks
	$(BIN)/python -m benchmarks.dynamic
	$(BIN)/python -m benchmarks.published
	$(BIN)/python -m benchmarks.pytorch
	$(BIN)/python -m benchmarks.graphs
	$(BIN)/python -m benchmarks.stalls
	$(BIN)/python -m benchmarks.costs 225b472
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.month

$(BIN)/python:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.installed: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable .
	touch $@

$(VENV)/.installed-%: pyproject.toml | $(BIN)/python
	$(BIN)/python -m pip install --quiet --editable ".[$*]"
	touch $@ $(VENV)/.installed
