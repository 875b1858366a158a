# Builds build/llmbatch. Plain `make` installs nothing; `make arrow`, `demo` and `test` install what
# is missing. The settings below can be given on the command line; docs/install.md explains them.

# Never from the environment, where conda's compilers use the name for something else.
BUILD = build
MPICC ?= mpicc
# Each names a folder that holds include/ and lib/, for a library outside the compiler's own.
HDF5_HOME ?=
CUDA_HOME ?=
NVCC ?= $(or $(wildcard $(CUDA_HOME:%=%/bin/nvcc)),$(shell command -v nvcc))
# conda puts NCCL beside nvcc, where nvcc does not look.
NCCL_HOME ?= $(patsubst %/include/nccl.h,%,$(wildcard $(NVCC:%/bin/nvcc=%/include/nccl.h)))
# 1 builds the CUDA back end, 0 leaves it out.
CUDA ?= $(if $(NVCC),1,0)
# Machine code is built for each, and PTX for the last. Blackwell's needs CUDA 12.8.
blackwell_arch = $(if $(filter sm_100,$(if $(NVCC),$(shell $(NVCC) --list-gpu-code))),100)
CUDA_ARCHS ?= 80 86 90 $(blackwell_arch)
# 1 requires Apache Arrow, for Parquet and Arrow input, and 0 leaves it out. Else it is used if found.
ARROW ?=
ARROW_HOME ?=
# The same for libmicrohttpd, which `llmbatch serve` needs.
HTTP ?=
CFLAGS ?= -O3 -g
# For example address,undefined. Give each setting its own BUILD.
SANITIZE ?=
# 1 makes warnings errors.
WERROR ?= 0
# A Python that already has what the demo or the tests need. By default that is installed in .venv.
PYTHON ?=
PREFIX ?= /usr/local
DESTDIR ?=
HDF5_PLUGIN_DIR ?= $(PREFIX)/lib/hdf5/plugin
export MPICC NVCC HDF5_HOME NCCL_HOME

python := $(or $(PYTHON),.venv/bin/python)
include src/serve/library.mk
include src/install/libraries.mk

warnings := -Wall -Wextra -Wpedantic -Wshadow -Wconversion -Wformat=2 -Wvla -Wundef \
            -Wstrict-prototypes -Wmissing-prototypes $(if $(filter 1,$(WERROR)),-Werror)
sanitizers := $(if $(SANITIZE),-fsanitize=$(SANITIZE) -fno-sanitize-recover=all -fno-omit-frame-pointer)
preprocessor := -D_GNU_SOURCE -Iinclude $(package_cflags) $(CPPFLAGS)
# A fused multiply-add is written out where it is wanted, so that no loop's tail rounds differently.
c_flags := -std=c11 -ffp-contract=off -fvisibility=hidden -pthread $(warnings) $(sanitizers) $(CFLAGS)
# conda and packaging tools export -O2, with which the CPU's kernels are slower.
c_flags += $(if $(filter environment,$(origin CFLAGS)),-O3)
link_flags := -pthread $(sanitizers) $(LDFLAGS)
libraries := $(package_libs) -lm

sources := $(filter-out src/cli/main.c $(unused_http_source),$(wildcard src/*/*.c src/*/*/*.c)) \
           $(filter-out cuda/plan/absent.c,$(wildcard cuda/plan/*.c))
ifeq ($(CUDA),1)
include cuda/cuda.mk
else
sources += cuda/plan/absent.c
endif
include src/input/arrow/module.mk
include src/store/plugin.mk
include src/cli/pages/pages.mk
objects := $(sources:%=$(BUILD)/%.o)
archive := $(BUILD)/libllmbatch.a

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all clean demo libraries FORCE

all: $(BUILD)/llmbatch
	@touch $(BUILD)/complete

$(BUILD)/llmbatch: $(BUILD)/src/cli/main.c.o $(archive)
	$(MPICC) $(link_flags) -o $@ $^ $(libraries)

$(archive): $(objects) $(BUILD)/members
	@rm -f $@
	@$(AR) rcs $@ $(objects)

# A recipe that keeps a text in its target, whose date moves only when the text does.
quote = '$(subst ','\'',$(1))'
keep = @mkdir -p $(@D); echo $(call quote,$(1)) | cmp -s - $@ || echo $(call quote,$(1)) >$@

# These change with CUDA=0 after CUDA=1, say, or with another MPI module.
$(BUILD)/members: FORCE
	$(call keep,$(objects) $(link_flags) $(libraries))
$(BUILD)/c-settings: FORCE
	$(call keep,$(shell command -v $(firstword $(MPICC))) $(preprocessor) $(filter-out -Werror,$(c_flags)))

$(objects) $(BUILD)/src/cli/main.c.o: | libraries
libraries:
	@src/install/system-packages check build $(if $(filter 1,$(CUDA)),cuda)

$(BUILD)/%.c.o: %.c $(BUILD)/c-settings
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(MPICC) $(preprocessor) $(c_flags) -MMD -MP -c -o $@ $<

# A goal that installs something builds in a second make, which finds the new libraries. That one
# uses every core, and does without CUDA where NCCL is missing, unless CUDA=1 was asked for.
usable_cuda = $(if $(filter file1,$(origin CUDA)$(CUDA)),$(shell \
    NVCC=$(NVCC) NCCL_HOME=$(NCCL_HOME) src/install/system-packages check cuda && echo 1 || echo 0),$(CUDA))
second_make = --no-print-directory $(if $(filter -j%,$(MAKEFLAGS)),,-j$(shell nproc)) CUDA=$(usable_cuda)
# Installs a file of requirements, which takes no network once they are met.
pip_install = $(if $(PYTHON),:,src/install/system-packages install venv && \
    { test -x .venv/bin/pip || python3 -m venv .venv; } && $(python) -m pip install -q -r $(1))

demo:
	@src/install/system-packages install build launch
	@$(MAKE) --no-print-directory arrow-library || echo "Apache Arrow could not be installed."
	@$(MAKE) $(second_make) all
	@$(call pip_install,jobs/demo/requirements.txt) || echo "The hub's client could not be installed."
	@jobs/demo/run $(BUILD)/llmbatch $(python) $(usable_cuda)

clean:
	rm -rf $(BUILD)

include src/install/install.mk
include tests/tests.mk
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
