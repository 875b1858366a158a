# Builds build/llmbatch. Plain `make` installs nothing; `make demo` and `make test` install what is
# missing. The settings below can be given on the command line.

BUILD ?= build
MPICC ?= mpicc
NVCC ?= $(or $(wildcard $(CUDA_HOME)/bin/nvcc),$(shell command -v nvcc))
# 1 builds the CUDA back end, 0 leaves it out.
CUDA ?= $(if $(NVCC),1,0)
# Machine code is built for each, and PTX for the last.
CUDA_ARCHS ?= 80 86 90
CFLAGS ?= -O3 -g
# For example address,undefined. Give each setting its own BUILD.
SANITIZE ?=
# 1 makes warnings errors.
WERROR ?= 0
# A Python that already has what the demo or the tests need. By default that is installed in .venv.
PYTHON ?=
export MPICC NVCC

PACKAGES := hdf5 libzstd zlib jansson oniguruma libutf8proc libxxhash
system_includes = $(patsubst -I%,-isystem %,$(1))
package_cflags := $(call system_includes,$(shell pkg-config --cflags $(PACKAGES) 2>/dev/null))
package_libs := $(shell pkg-config --libs $(PACKAGES) 2>/dev/null)

warnings := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2 -Wvla -Wundef \
            -Wstrict-prototypes -Wmissing-prototypes $(if $(filter 1,$(WERROR)),-Werror)
sanitizers := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
preprocessor := -D_GNU_SOURCE -Iinclude $(package_cflags) $(CPPFLAGS)
# A fused multiply-add is written out where it is wanted, so that no loop's tail rounds differently.
c_flags := -std=c11 -ffp-contract=off -fvisibility=hidden -pthread $(warnings) $(sanitizers) $(CFLAGS)
link_flags := -pthread $(sanitizers) $(LDFLAGS)
libraries := $(package_libs) -lm

sources := $(filter-out src/cli/main.c,$(wildcard src/*/*.c src/*/*/*.c)) \
           $(filter-out cuda/absent.c,$(wildcard cuda/*.c))
ifeq ($(CUDA),1)
include cuda/cuda.mk
else
sources += cuda/absent.c
endif
include src/store/plugin.mk
objects := $(sources:%=$(BUILD)/%.o)
archive := $(BUILD)/libllmbatch.a

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all clean demo libraries FORCE

all: $(BUILD)/llmbatch

$(BUILD)/llmbatch: $(BUILD)/src/cli/main.c.o $(archive)
	$(MPICC) $(link_flags) -o $@ $^ $(libraries)

$(archive): $(objects) $(BUILD)/members
	@rm -f $@
	@$(AR) rcs $@ $(objects)

# Changes when a source comes or goes, as with CUDA=0 after CUDA=1.
$(BUILD)/members: FORCE
	@mkdir -p $(@D)
	@echo $(objects) | cmp -s - $@ || echo $(objects) >$@

$(objects) $(BUILD)/src/cli/main.c.o: | libraries
libraries:
	@jobs/system-packages check build $(if $(filter 1,$(CUDA)),cuda)

$(BUILD)/%.c.o: %.c
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(MPICC) $(preprocessor) $(c_flags) -MMD -MP -c -o $@ $<

# A goal that installs something builds in a second make, which finds the new libraries. That one
# uses every core, and does without CUDA where NCCL is missing, unless CUDA=1 was asked for.
usable_cuda = $(if $(filter file1,$(origin CUDA)$(CUDA)),$(shell \
    NVCC=$(NVCC) NCCL_HOME=$(NCCL_HOME) jobs/system-packages check cuda && echo 1 || echo 0),$(CUDA))
second_make = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc)) CUDA=$(usable_cuda)
python := $(or $(PYTHON),.venv/bin/python)
# Installs a file of requirements, which takes no network once they are met.
pip_install = $(if $(PYTHON),:,jobs/system-packages install venv && \
    { test -x .venv/bin/pip || python3 -m venv .venv; } && $(python) -m pip install -q -r $(1))

demo:
	@jobs/system-packages install build launch
	@$(MAKE) $(second_make) all
	@$(call pip_install,jobs/demo/requirements.txt) || echo "The hub's client could not be installed."
	@jobs/demo/run $(BUILD)/llmbatch $(python) $(usable_cuda)

clean:
	rm -rf $(BUILD)

include tests/tests.mk
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
