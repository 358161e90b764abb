PYTHON ?= python3
BIN := .venv/bin
SYSTEM_PATH := $(PATH)
export PATH := $(CURDIR)/$(BIN):$(PATH)

# The tests build the same sources many times.
ifneq ($(shell command -v ccache),)
export CMAKE_CXX_COMPILER_LAUNCHER ?= ccache
endif

WORKERS ?= 2
SAMPLE ?= 1
# Taken modulo SAMPLE, so each commit picks a part. Without git it is the first.
PART ?= $(shell git log -1 --no-show-signature --format=%ct 2>/dev/null)

# Two test processes share the cores, so idle threads must sleep rather than spin.
PYTEST := OMP_WAIT_POLICY=passive $(BIN)/pytest -q -n $(WORKERS)
SAMPLED := LOWP_TEST_SAMPLE=$(SAMPLE) LOWP_TEST_PART=$(PART) $(PYTEST)
NATIVE_SOURCES := CMakeLists.txt setup.py $(shell find csrc -type f)
CXX_FILES := $(shell find csrc tests -name '*.h' -o -name '*.cpp' -o -name '*.asc')
DEVELOPMENT_BUILD := LOWP_REQUIRE_NATIVE=1 LOWP_BUILD_ASCEND_MODEL=1

.PHONY: demo test test-slow test-ascend test-triton test-sanitize test-oldest test-newest
.PHONY: lint format reference bench bench-docs gpu gpu-report ascend npu ascend-report clean

demo: .venv/.package
	$(BIN)/python -m lowp_ops demo $(ARGS)

test: .venv/.dev
	$(PYTEST) -m 'not slow' $(ARGS)

test-slow: .venv/.dev
	$(PYTEST) -m slow --ignore tests/ascend --ignore tests/gpu $(ARGS)

# `make test` has both chips with 5 cores. The slow tests download the torch-npu wheel.
test-ascend: .venv/.dev
	LOWP_TEST_TARGETS=ascend-model-1,ascend-model-64,ascend-model-910b-48 \
	$(SAMPLED) -k ascend-model- tests/ops $(ARGS)
	$(PYTEST) -m slow tests/ascend $(ARGS)

# Triton decides at import whether it interprets, so each line is a process of its own.
# With the pinned version, the rehearsal of `make gpu` runs `check`.
OTHER_TRITONS := 3.6.0 3.8.0 3.9.0
ifneq ($(filter-out 1 2,$(SAMPLE)),)
OTHER_TRITONS := $(word $(shell expr $(or $(PART),0) % $(SAMPLE) % 3 + 1),$(OTHER_TRITONS))
endif
INTERPRETED := TRITON_INTERPRET=1 OMP_NUM_THREADS=1 LOWP_TEST_TARGETS=triton-interpreted
test-triton: .venv/.dev $(OTHER_TRITONS:%=build/triton-%)
	$(INTERPRETED) $(PYTEST) -k 'not test_check_passes' tests/gpu $(ARGS)
	$(INTERPRETED) $(SAMPLED) -k triton-interpreted tests/ops $(ARGS)
	$(INTERPRETED)-gemm $(SAMPLED) -k 'not long_k and not beyond and not tile_edge' \
		tests/ops/test_matmul.py tests/ops/test_grouped_matmul.py $(ARGS)
	$(SAMPLED) -m slow tests/gpu $(ARGS)
	for version in $(OTHER_TRITONS); do \
		export PYTHONPATH=$(CURDIR)/build/triton-$$version LOWP_TEST_TRITON_VERSION=$$version; \
		$(INTERPRETED) $(PYTEST) tests/gpu/interpreter/test_corrections.py $(ARGS) || exit; \
		$(SAMPLED) tests/gpu -k 'version or large_products or look_ups or test_driver' $(ARGS) || exit; \
	done

# Python is built without ASan, so its runtime is preloaded, with libstdc++ for C++ exceptions.
test-sanitize: build/sanitize/.built
	$(BIN)/python setup.py -q build_py --force --build-lib build/sanitize
	PYTHONPATH=$(CURDIR)/build/sanitize ASAN_OPTIONS=detect_leaks=0 \
	LD_PRELOAD="$$($(CXX) -print-file-name=libasan.so) $$($(CXX) -print-file-name=libstdc++.so)" \
	$(SAMPLED) --capture=sys -m 'not slow' -k 'not reference' tests/ops \
		tests/backends/test_cpu_memory.py tests/ascend/test_kernels.py \
		tests/ascend/test_products.py $(ARGS)

# From PyPI each torch takes gigabytes, so CI leaves these out. PYTHON=python3.10 is the oldest Python.
oldest_PINS := torch==2.11.0 transformers==5.8.0
newest_PINS := torch==2.16.0 triton==3.9.0
VERSION_TESTS := tests/test_packaging.py::test_from_a_git_url tests/stored \
	$(patsubst %,tests/test_%.py,compat docs public_api reference) \
	$(patsubst %,tests/ops/test_%.py,native_calls native_layers registration transforms) \
	$(patsubst %,tests/models/test_%.py,compiled convert kinds) \
	$(patsubst %,tests/integrations/test_%.py,cache experts quantizer trainer) \
	$(patsubst %,tests/training/test_%.py,compile compress compress_compiled fp8 linear) \
	$(patsubst %,tests/inference/test_%.py,checkpoint freeze) \
	$(patsubst %,tests/distributed/test_%.py,all_gather as_documented checkpoint expert_parallel tensor_parallel)
test-newest: VERSION_TESTS += tests/gpu/offline/test_driver.py
# These call FSDP2 methods that it lacks.
test-oldest: VERSION_TESTS += $(addprefix --deselect=tests/distributed/test_all_gather.py::, \
	test_a_failed_forward_leaves_no_scale_behind test_a_layer_that_is_never_called)
# That transformers cannot run our DBRX, roll back a sliding window, or open the pickles of a later one's models.
test-oldest: VERSION_TESTS += -k 'not DBRX and not rolled_back_window and not (pickle and (moe or frozen_on_loading or mixed_formats))'
test-oldest test-newest: test-%: build/%/.dev
	OMP_WAIT_POLICY=passive build/$*/bin/pytest -q -n $(WORKERS) $(VERSION_TESTS) $(ARGS)

lint: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	@$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	$(BIN)/lint-imports --no-logo

format: .venv/.dev
	$(BIN)/ruff check --fix-only .
	$(BIN)/ruff format .
	@$(BIN)/clang-format -i $(CXX_FILES)

reference: .venv/.dev
	$(BIN)/python docs/reference/generate.py

bench: .venv/.dev
	$(BIN)/python perf/bench.py $(ARGS)

bench-docs: .venv/.dev
	$(BIN)/python perf/redraw.py

# With the machine's own torch and Triton, and no network.
gpu:
	PATH='$(SYSTEM_PATH)' $(PYTHON) perf/gpu/run.py $(ARGS)

gpu-report: .venv/.dev
	@$(BIN)/python perf/gpu/calls.py && echo && $(BIN)/python perf/gpu/report.py

# These two use the machine's own Python, and CANN. The first needs neither torch nor an NPU.
ascend npu: export PATH := $(SYSTEM_PATH)
ascend npu: export LOWP_REQUIRE_NATIVE := 1
ascend npu: export LOWP_ASCEND_CHIP := $(or $(CHIP),$(LOWP_ASCEND_CHIP))
NEEDS_CANN = $(if $(ASCEND_HOME_PATH),,$(error ASCEND_HOME_PATH is not set. Source CANN's set_env.sh))

ascend:
	$(NEEDS_CANN)
	$(PYTHON) -m pip wheel -v --no-deps --wheel-dir dist $(ARGS) .

npu:
	$(NEEDS_CANN)
	$(PYTHON) -m pip install -v -e '.[npu]' en_dtypes hypothesis pytest-benchmark pytest-timeout
	$(PYTHON) -m lowp_ops check --backend ascend --device npu
	LOWP_TEST_TARGETS=ascend-npu $(PYTHON) -m pytest -q -k ascend-npu \
		tests/ops tests/ascend/test_assumptions.py
	$(PYTHON) -m pytest -q perf/test_npu_speed.py $(ARGS)

ascend-report: .venv/.dev
	@$(BIN)/python perf/ascend_report.py

clean:
	rm -rf .venv build dist lowp_ops.egg-info lowp_ops/_backends/*.so lowp_ops/_backends/*.log

$(BIN)/python:
	$(PYTHON) -m venv .venv

.venv/.package: pyproject.toml constraints.txt $(NATIVE_SOURCES) | $(BIN)/python
	$(BIN)/pip install -c constraints.txt -e '.[hf,plot]'
	touch $@

.venv/.dev: pyproject.toml constraints.txt $(NATIVE_SOURCES) | $(BIN)/python
	$(DEVELOPMENT_BUILD) $(BIN)/pip install -c constraints.txt -e '.[dev]'
	touch $@ .venv/.package

# Each torch has its own demands on Triton and setuptools.
build/oldest/.dev build/newest/.dev: build/%/.dev: pyproject.toml constraints.txt $(NATIVE_SOURCES)
	$(PYTHON) -m venv $(@D)
	grep -Ev '^(torch|transformers|triton|setuptools)==' constraints.txt > $(@D)/constraints.txt
	$(DEVELOPMENT_BUILD) $(@D)/bin/pip install -c $(@D)/constraints.txt $($*_PINS) -e '.[dev]'
	touch $@

build/triton-%: | $(BIN)/python
	$(BIN)/pip install --no-deps --target $@ triton==$*

build/sanitize/.built: .venv/.dev
	$(DEVELOPMENT_BUILD) CMAKE_ARGS=-DLOWP_SANITIZE=ON \
	$(BIN)/python setup.py -q build_ext --build-lib build/sanitize
	touch $@
