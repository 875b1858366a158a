# The programs that need a GPU; tests/tests.mk includes this.

# Each tests/gpu/test_NAME.c is a program; the folder's other sources are linked into all of them.
gpu_programs := $(patsubst %.c,$(BUILD)/%,$(wildcard tests/gpu/test_*.c))
gpu_support := $(patsubst %,$(BUILD)/%.o,$(filter-out tests/gpu/test_%,$(wildcard tests/gpu/*.c)))
# Likewise each jobs/bench/NAME.c, with the sources in jobs/bench/gpu.
gpu_benchmark_support := $(patsubst %,$(BUILD)/%.o,$(wildcard jobs/bench/gpu/*.c))
gpu_benchmarks := $(patsubst %.c,$(BUILD)/%,$(wildcard jobs/bench/*.c))

$(BUILD)/tests/gpu/test_%: $(BUILD)/tests/gpu/test_%.c.o $(gpu_support) $(archive)
	@$(MPICC) $(link_flags) -o $@ $^ $(libraries) $(shell pkg-config --libs check)

$(gpu_benchmarks): %: %.c.o $(gpu_benchmark_support) $(archive)
	@$(MPICC) $(link_flags) -o $@ $^ $(libraries)

ifeq ($(CUDA),1)
gpu-programs: $(BUILD)/jobs/bench/overlap
$(BUILD)/jobs/bench/overlap: %: %.cu.o $(archive)
	@$(MPICC) $(link_flags) -o $@ $^ $(libraries)
endif
