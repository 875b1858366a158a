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
