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
objects := $(sources:%=$(BUILD)/%.o)
archive := $(BUILD)/libllmbatch.a

.DEFAULT_GOAL := all
.DELETE_ON_ERROR:
.SECONDARY:
.PHONY: all clean

all: $(BUILD)/llmbatch

$(BUILD)/llmbatch: $(BUILD)/src/cli/main.c.o $(archive)
	$(MPICC) $(link_flags) -o $@ $^ $(libraries)

$(archive): $(objects)
	@rm -f $@
	@$(AR) rcs $@ $^

$(BUILD)/%.c.o: %.c
	@mkdir -p $(@D)
	@echo "CC $<"
	@$(MPICC) $(preprocessor) $(c_flags) -MMD -MP -c -o $@ $<

clean:
	rm -rf $(BUILD)

include tests/tests.mk
-include $(shell find $(BUILD) -name '*.d' 2>/dev/null)
