# Each target first installs what it is missing. docs/contributing.md describes the variables.

CACHE := $(or $(XDG_CACHE_HOME),$(HOME)/.cache)/shoal
# One Python environment for each checkout and choice of PYTHON or TORCH_ENV.
ENV := $(CACHE)/envs/$(firstword $(shell echo "$(CURDIR) $(or $(PYTHON),$(TORCH_ENV))" | cksum))
RUN := "$(ENV)/bin/python"
# Values of TORCH_ENV that tools/setup.sh knows.
MATRIX := py310 openblas 2.14 newest
TRANSFORMERS := $(shell grep -E '^(transformers|accelerate)==' tests/frameworks/requirements.txt)

PREFIX ?= /usr/local

export BAZEL PYTHON TORCH_ENV
# Targets run the installed package, never the source folder.
unexport PYTHONPATH SHOAL_PYTHON

.NOTPARALLEL:
.PHONY: demo test test-cc test-python test-matrix test-outside bench conformance lint format extension
.PHONY: test-frameworks test-gpu-sim sanitize fuzz model soak gpu-bundle
.PHONY: wheel test-wheel install test-install
.PHONY: build-tools test-tools lint-tools sanitizer-tools model-tools package

demo: package
	$(RUN) examples/train_ddp.py $(ARGS)

wheel: build-tools
	@tools/setup.sh wheel_tools "$(ENV)-wheel"
	"$(ENV)-wheel/bin/python" -B tools/build_wheel.py $(ARGS)

install: build-tools
	@tools/setup.sh apt libgloo-dev
	tools/install.sh "$(DESTDIR)$(PREFIX)"

test: test-cc test-python

test-cc: test-tools
	tools/bazel.sh test //...

test-python: test-tools package
	tools/setup.sh python "$(ENV)" pytest expecttest
	$(RUN) -m pytest $(ARGS)

# Needs a CUDA build of torch, and no GPU.
test-gpu-sim: test-tools package
	tools/setup.sh python "$(ENV)" pytest
	SHOAL_PYTHON=$(RUN) tools/bazel.sh build //tests/cuda:simulator
	$(RUN) tests/gpu/simulate.py $(ARGS)

test-matrix:
	@failed=; for name in $(MATRIX); do \
	  $(MAKE) test-python PYTHON= TORCH_ENV=$$name || failed="$$failed $$name"; \
	done; \
	[ -z "$$failed" ] || { echo "The tests failed with TORCH_ENV:$$failed" >&2; exit 1; }

# The frameworks get an environment of their own, as their binaries need one version of torch.
test-frameworks: FRAMEWORKS := $(ENV)-frameworks
test-frameworks: build-tools
	@tools/setup.sh apt iproute2 util-linux
	tools/setup.sh python "$(FRAMEWORKS)" -r tests/frameworks/requirements.txt
	tools/setup.sh python "$(FRAMEWORKS)" --no-deps -r tests/frameworks/requirements-no-deps.txt
	@tools/setup.sh shoal "$(FRAMEWORKS)"
	"$(FRAMEWORKS)/bin/python" -m pytest tests/frameworks $(ARGS)

test-outside: test-tools
	tests/outside_project.sh $(ARGS)
	tests/outside_module.sh

test-install: test-tools
	@tools/setup.sh apt cmake pkgconf
	tools/setup.sh python "$(ENV)" pytest
	$(RUN) -m pytest tests/install $(ARGS)

# Tests the file that `make wheel` has written.
test-wheel:
	@tools/setup.sh apt binutils debootstrap util-linux
	@tools/setup.sh wheel_tools "$(ENV)-wheel" pytest
	"$(ENV)-wheel/bin/python" -m pytest tests/wheel $(ARGS)

sanitize: sanitizer-tools
	tools/sanitize.sh thread
	tools/sanitize.sh address

fuzz: sanitizer-tools
	tools/sanitize.sh fuzz $(ARGS)

model: model-tools
	tests/model/check.sh

soak: test-tools
	SOAK_SEED=$(or $(SEED),1) SOAK_ROUNDS=$(or $(ROUNDS),600) SOAK_KILLS=$(or $(KILLS),10000) \
	  tools/bazel.sh run //tests/cc/backend:soak_test

bench: test-tools package
	tools/bazel.sh build //benchmarks:all
	$(RUN) benchmarks/compare.py $(ARGS)
	$(if $(ARGS),,set -e; for name in ratios sharing programs; do $(RUN) benchmarks/$$name.py; done)
	$(if $(ARGS),,tools/setup.sh python "$(ENV)" $(TRANSFORMERS) && $(RUN) benchmarks/generation.py)

gpu-bundle: test-tools
	tools/gpu_bundle.sh

conformance: package
	tools/setup.sh python "$(ENV)" pytest expecttest
	$(RUN) tests/conformance/run.py $(ARGS)

lint: lint-tools
	$(RUN) tools/lint.py $(FILES)

format: lint-tools
	$(RUN) tools/lint.py --format $(FILES)

# Builds the compiled module into python/shoal, for use with PYTHONPATH=python.
extension: build-tools
	$(if $(PYTHON),,tools/setup.sh python "$(ENV)")
	SHOAL_PYTHON=$(if $(PYTHON),"$$(realpath -s "$$(command -v $(PYTHON))")",$(RUN)) \
	  tools/bazel.sh build //backend/torch:_C.so
	install -m 755 bazel-bin/backend/torch/_C.so python/shoal/_C.so

package: build-tools
	@tools/setup.sh python "$(ENV)"
	@tools/setup.sh shoal "$(ENV)"

BUILD_PACKAGES := g++ libabsl-dev libhwy-dev
TEST_PACKAGES := git iproute2 libgtest-dev libgmock-dev libgloo-dev libopenmpi-dev openmpi-bin

build-tools:
	@tools/setup.sh apt $(BUILD_PACKAGES)
	@$(if $(BAZEL),,tools/setup.sh bazel)

test-tools: build-tools
	@tools/setup.sh apt $(TEST_PACKAGES)

sanitizer-tools: test-tools
	@tools/setup.sh apt clang-19 libclang-rt-19-dev llvm-19

model-tools:
	@tools/setup.sh apt gcc libc6-dev spin

# The linters' versions are fixed, because each release finds or formats something new.
lint-tools:
	@tools/setup.sh apt $(BUILD_PACKAGES) $(TEST_PACKAGES) clang-format-19 clang-tidy-19
	@tools/setup.sh buildifier
	@tools/setup.sh python "$(ENV)" ruff==0.17.8 mypy==2.5.0
