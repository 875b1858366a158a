# The tests' part of the build; the top Makefile includes it.

# Each tests/unit/test_NAME.c is a program; the folder's other sources are linked into all of them.
unit_programs := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/test_*.c))
unit_support := $(patsubst %,$(BUILD)/%.o,$(filter-out tests/unit/test_%,$(wildcard tests/unit/*.c)))

$(BUILD)/tests/unit/test_%: $(BUILD)/tests/unit/test_%.c.o $(unit_support) $(archive)
	@$(MPICC) $(link_flags) -o $@ $^ $(libraries) $(shell pkg-config --libs check)

# Each tests/support/tools/NAME.c is a program that the Python tests drive.
tool_programs := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/support/tools/*.c))

$(BUILD)/tests/support/tools/%: $(BUILD)/tests/support/tools/%.c.o $(archive)
	@$(MPICC) $(link_flags) -o $@ $^ $(libraries)

# Each tests/support/shims/NAME.c is a library for LD_PRELOAD.
shims := $(patsubst %.c,$(BUILD)/%.so,$(wildcard tests/support/shims/*.c))

$(BUILD)/tests/support/shims/%.so: tests/support/shims/%.c
	@mkdir -p $(@D)
	@$(CC) $(preprocessor) $(filter-out $(sanitizers),$(c_flags)) -fPIC -shared -o $@ $< -ldl

# Each tests/fuzz/fuzz_NAME.c is a libFuzzer program. It and the library are built by clang, apart.
fuzz_programs := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/fuzz/fuzz_*.c))

ifeq ($(FUZZING),1)
$(BUILD)/tests/fuzz/fuzz_%: $(BUILD)/tests/fuzz/fuzz_%.c.o $(archive)
	@$(MPICC) $(link_flags) -fsanitize=fuzzer -o $@ $^ $(libraries)
else
.PHONY: $(fuzz_programs)
$(fuzz_programs): $(BUILD)/%:
	@OMPI_CC=clang $(MAKE) --no-print-directory FUZZING=1 CUDA=0 BUILD=$(BUILD)/fuzz \
	    SANITIZE=fuzzer-no-link,address,undefined CFLAGS='-O1 -g' $(BUILD)/fuzz/$*
	@mkdir -p $(@D) && cp $(BUILD)/fuzz/$* $@
endif

# Sets gpu_programs.
-include tests/gpu/gpu.mk

unit_runs := $(unit_programs:%=%.run)
.PHONY: test test-unit test-programs test-reference test-gpu gpu-programs test-slurm \
        test-soak test-sanitizers test-threads fuzz $(unit_runs)

# A program looks for the Arrow module in its own folder.
$(BUILD)/tests/support/tools/arrow: FORCE
	@mkdir -p $(@D) && ln -sfn ../../../arrow $@

# The tests start thousands of short jobs on the CPU, and loading cuBLASLt would be most of each.
# So they run the program's own objects, linked without the CUDA back end.
cpu_program = $(tested_build)/tests/support/tools/llmbatch
$(BUILD)/tests/support/tools/llmbatch: $(BUILD)/src/cli/main.c.o $(BUILD)/cuda/plan/absent.c.o $(archive)
	@mkdir -p $(@D)
	@$(MPICC) $(link_flags) -Wl,--as-needed -o $@ $^ $(libraries)

test-programs: all $(tool_programs) $(shims) $(addprefix $(BUILD)/tests/support/tools/,arrow llmbatch)
gpu-programs: $(gpu_programs) $(shims) $(BUILD)/tests/support/tools/restless $(gpu_benchmarks)
test-unit: $(unit_runs)
$(unit_runs): %.run: %
	@$<

# For example PYTEST_FLAGS='-k qwen3'.
PYTEST_FLAGS ?=
tested_build = $(BUILD)
pytest = TEST_BUILD=$(tested_build) $(python) -m pytest -q $(PYTEST_FLAGS)
cpu_pytest = TEST_PROGRAM=$(cpu_program) $(pytest)
on_every_core = --numprocesses=auto --maxprocesses=8 --dist=loadfile
# Many of these wait for a deadline, so there is one worker more than there are cores.
whole_jobs = $(on_every_core) --numprocesses=$(shell n=$$(nproc); echo $$((n < 8 ? n + 1 : 8))) tests/e2e

# $(call prepare,REQUIREMENTS,GOALS[,SYSTEM PACKAGE GROUPS])
define prepare
@src/install/system-packages install build launch test $(3)
@src/install/system-packages install serve || echo "The tests of llmbatch serve will be skipped."
@$(call pip_install,tests/$(1).txt)
+@$(MAKE) $(second_make) --output-sync=target $(2)
endef

test:
	$(call prepare,requirements,test-programs test-unit)
	$(cpu_pytest) $(whole_jobs)

# There is a worker for every core, so PyTorch's own threads would only take turns.
test-reference:
	$(call prepare,requirements-reference,test-programs)
	OMP_NUM_THREADS=1 $(cpu_pytest) $(on_every_core) tests/reference

test-gpu:
	$(call prepare,requirements-reference,CUDA=1 all gpu-programs)
	set -e; for program in $(gpu_programs); do $$program; done
	$(pytest) -s tests/gpu

test-slurm:
	$(call prepare,requirements-reference,test-programs,slurm)
	$(pytest) tests/slurm

# Several minutes of jobs killed at random moments.
test-soak:
	$(call prepare,requirements,all)
	$(pytest) -s tests/soak

sanitized = --no-print-directory CUDA=0 CFLAGS='-O1 -g'

test-sanitizers:
	@$(MAKE) $(sanitized) BUILD=$(BUILD)/asan SANITIZE=address,undefined test

test-threads: tested_build = $(BUILD)/tsan
test-threads:
	$(call prepare,requirements,$(sanitized) BUILD=$(tested_build) SANITIZE=thread test-programs)
	$(pytest) -m threads $(whole_jobs)

# Each fuzzer keeps its corpus, and any input that breaks it, beside its program.
FUZZ_SECONDS ?= 60
fuzz:
	@src/install/system-packages install build fuzz
	@set -e; for program in $(fuzz_programs); do \
	    $(MAKE) $(second_make) $$program; \
	    mkdir -p $$program.corpus; \
	    words=$$(ls tests/fuzz/$${program##*/}.dict 2>/dev/null || true); \
	    $$program $${words:+-dict=$$words} -max_total_time=$(FUZZ_SECONDS) \
	        -artifact_prefix=$$program. $$program.corpus; \
	done

c_files = $(shell find include src cuda tests jobs -regex '.*\.\(c\|h\|cpp\|cu\|cuh\)')
shell_scripts = $(shell grep -rlsIE '^.!.*\b(ba)?sh$$' .ci jobs slurm src/install tests)
.PHONY: lint lint-quick lint-format lint-includes lint-python lint-shell lint-tidy

lint: slow_linters = lint-tidy
lint lint-quick:
	@src/install/system-packages install build serve test lint
	@$(call pip_install,tests/requirements-reference.txt)
	@$(MAKE) $(second_make) --keep-going --output-sync=target \
	    lint-format lint-includes lint-python lint-shell $(slow_linters)

lint-format:
	@clang-format --dry-run --Werror $(c_files)
lint-includes:
	@.ci/check-includes
lint-python:
	@$(python) -m ruff format --quiet --diff .
	@$(python) -m ruff check --quiet .
	@$(python) -m mypy --no-error-summary
lint-shell:
	@shellcheck $(shell_scripts)

# `make tidy/src/base/queue.c` checks one file.
lint-tidy: $(addprefix tidy/,$(if $(arrow_found),src/input/arrow) $(filter %.c,$(c_files)))
# The module shares headers with C, which has no nullptr.
tidy/src/input/arrow: $(arrow_source) FORCE
	@clang-tidy --quiet --config-file=.clang-tidy --checks=-readability-implicit-bool-conversion \
	    $< -- -std=c++20 -fno-caret-diagnostics $(arrow_preprocessor)
tidy/%: FORCE
	@clang-tidy --quiet $* -- -std=c11 -fno-caret-diagnostics $(preprocessor) \
	    $(call system_includes,$(shell $(MPICC) --showme:compile))
