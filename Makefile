PYTHON ?= python3
BIN := .venv/bin
BUILD_INPUTS := pyproject.toml setup.py constraints.txt ffcv_bridge/kernels/jpeg.c

export NO_ALBUMENTATIONS_UPDATE := 1

.PHONY: demo test lint check-wheel benchmark system-libraries

demo: .venv/installed-demo
	$(BIN)/ffcv-bridge demo $(if $(FOLDER),"$(FOLDER)")

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

check-wheel: .venv/installed-dev
	sh scripts/check-wheel.sh

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.throughput $(ARGS)

system-libraries:
	@PYTHON="$(PYTHON)" sh scripts/install-system-libraries.sh

# One stamp for each extra in pyproject.toml.
.venv/installed-%: $(BUILD_INPUTS) | system-libraries
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@
