# The tests' part of the build; the top Makefile includes it.

# Each tests/unit/test_NAME.c is a program; the folder's other sources are linked into all of them.
unit_programs := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/unit/test_*.c))
unit_support := $(patsubst %,$(BUILD)/%.o,$(filter-out tests/unit/test_%,$(wildcard tests/unit/*.c)))

$(BUILD)/tests/unit/test_%: $(BUILD)/tests/unit/test_%.c.o $(unit_support) $(archive)
	@$(MPICC) $(link_flags) -o $@ $^ $(libraries) $(shell pkg-config --libs check)

# Each tests/tools/NAME.c is a program that the Python tests drive.
tool_programs := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/tools/*.c))

$(BUILD)/tests/tools/%: $(BUILD)/tests/tools/%.c.o $(archive)
	@$(MPICC) $(link_flags) -o $@ $^ $(libraries)

.PHONY: test-unit
test-unit: $(unit_programs)
	@set -e; for program in $^; do $$program; done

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
