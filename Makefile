PYTHON ?= python3
BIN := .venv/bin
KERNELS := ffcv_bridge/compiler/kernels
CODEC_SOURCES := $(wildcard $(KERNELS)/*/*.[ch])
BUILD_INPUTS := pyproject.toml setup.py constraints.txt $(CODEC_SOURCES)
SECONDS := 60
SANITIZING := -g -O2 -fsanitize=address,undefined -fno-sanitize-recover=all

# Releases below the declared bound, which must still work, and the packages that each imports.
OLD_ALBUMENTATIONS := 1.3.1 1.4.20
NEEDED_BY_1.3.1 := qudida==0.0.4 scikit-learn==1.4.2 joblib==1.4.2 threadpoolctl==3.5.0
NEEDED_BY_1.4.20 := albucore==0.0.19

# AlbumentationsX has the same import name, so it goes in a folder in front of the environment.
X_PACKAGES := albumentationsx==2.5.1 albucore==0.2.21 numkong==7.8.7
X_FOLDER := $(CURDIR)/.venv-albumentationsx
X_TESTS := albumentationsx library_releases kernel_catalogue kernel_draws

# Otherwise albumentations looks for updates, and AlbumentationsX sends telemetry.
export NO_ALBUMENTATIONS_UPDATE := 1
export ALBUMENTATIONS_NO_TELEMETRY := 1
export ALBUMENTATIONS_OFFLINE := 1

.PHONY: demo test test-quick test-oldest test-albumentationsx lint benchmark
.PHONY: wheel check-wheel fuzz fuzz-index fuzz-jpeg fuzz-png system-libraries

demo: .venv/installed-demo
	$(BIN)/ffcv-bridge demo $(if $(FOLDER),"$(FOLDER)")

test: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-quick: .venv/installed-dev
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m "not slow" $(ARGS)

test-oldest: .venv-oldest/installed $(OLD_ALBUMENTATIONS:%=.venv-oldest/albumentations-%)
	for release in $(OLD_ALBUMENTATIONS); do \
		PYTHONPATH="$(CURDIR)/.venv-oldest/albumentations-$$release" \
		.venv-oldest/bin/pytest tests/adapters/test_library_releases.py || exit; \
	done
	.venv-oldest/bin/pytest --numprocesses 2 --dist worksteal $(ARGS)

test-albumentationsx: export EXPORTED_CASES := $(X_FOLDER)/cases.pickle
test-albumentationsx: .venv/installed-dev .venv-albumentationsx/installed
	cd tests && ../$(BIN)/python -m support.catalogue.export "$$EXPORTED_CASES"
	PYTHONPATH="$(X_FOLDER)$${PYTHONPATH:+:$$PYTHONPATH}" $(BIN)/pytest \
		$(X_TESTS:%=tests/adapters/test_%.py) -k "albumentations or library_releases" $(ARGS)

lint: .venv/installed-dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

wheel: .venv-wheel/installed
	PATH="$(CURDIR)/.venv-wheel/bin:$$PATH" sh scripts/build-wheel.sh

check-wheel: .venv/installed-dev wheel
	sh scripts/check-wheel.sh dist/*.whl

benchmark: .venv/installed-dev
	$(BIN)/python -m benchmarks.throughput $(ARGS)

# The fuzzers need clang and libFuzzer (on Debian: clang libclang-rt-dev). Findings are saved in build/fuzz.
fuzz: fuzz-jpeg

fuzz-jpeg fuzz-png: fuzz-%: .venv/installed-dev build/fuzz/%
	$(BIN)/python fuzz/$*/seeds.py build/fuzz/$*-corpus
	cd build/fuzz && ./$* -max_total_time=$(SECONDS) -max_len=16384 -timeout=10 $(ARGS) $*-corpus

# Atheris brings the sanitizers' runtime, which Python must load first.
fuzz-index: build/fuzz/atheris build/fuzz/_jpeg.so
	cd build/fuzz && ASAN_OPTIONS=detect_leaks=0 PYTHONPATH=atheris \
		LD_PRELOAD="$(CURDIR)/build/fuzz/atheris/asan_with_fuzzer.so" \
		../../$(BIN)/python ../../fuzz/index.py ./_jpeg.so -max_total_time=$(SECONDS) $(ARGS)

build/fuzz/atheris: | .venv/installed-dev
	$(BIN)/pip install --quiet --target $@ atheris

build/fuzz/_jpeg.so: $(CODEC_SOURCES)
	mkdir -p $(@D)
	clang $(SANITIZING) -fsanitize=fuzzer-no-link -shared -fPIC $(KERNELS)/jpeg/*.c \
		-I "$$($(PYTHON) -c 'import sysconfig; print(sysconfig.get_path("include"))')" \
		$$(pkg-config --cflags --libs libjpeg) -o $@

build/fuzz/jpeg: FUZZ_FLAGS = $$(pkg-config --cflags --libs libjpeg)
# Tracing the comparisons in the loops over pixels would take most of the time.
build/fuzz/png: FUZZ_FLAGS = -fno-sanitize-coverage=trace-cmp -lz
build/fuzz/jpeg build/fuzz/png: build/fuzz/%: fuzz/%/target.c $(CODEC_SOURCES)
	mkdir -p $(@D)
	clang $(SANITIZING) -fsanitize=fuzzer -I $(KERNELS)/$* $< \
		$(filter-out %/module.c,$(wildcard $(KERNELS)/$*/*.c)) $(FUZZ_FLAGS) -o $@

system-libraries:
	@PYTHON="$(PYTHON)" sh scripts/install-system-libraries.sh

# One stamp for each extra in pyproject.toml.
.venv/installed-%: $(BUILD_INPUTS) | system-libraries
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable ".[$*]"
	touch $@

# Only the tools, so that `make wheel` needs neither torch nor FFCV's system libraries.
.venv-wheel/installed: constraints.txt
	test -x $(@D)/bin/pip || $(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --constraint constraints.txt auditwheel build patchelf
	touch $@

.venv-oldest/installed: $(BUILD_INPUTS) constraints-oldest.txt | system-libraries
	test -x .venv-oldest/bin/pip || $(PYTHON) -m venv .venv-oldest
	.venv-oldest/bin/pip install --quiet --constraint constraints-oldest.txt --editable ".[test]"
	touch $@

.venv-oldest/albumentations-%: | .venv-oldest/installed
	.venv-oldest/bin/pip install --quiet --no-deps --target $@ albumentations==$* $(NEEDED_BY_$*)

.venv-albumentationsx/installed: Makefile | .venv/installed-dev
	rm -rf $(@D)
	$(BIN)/pip install --quiet --no-deps --target $(@D) $(X_PACKAGES)
	touch $@
