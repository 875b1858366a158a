# The CUDA back end's part of the build; the top Makefile includes it.

cuda_root := $(or $(CUDA_HOME),$(abspath $(dir $(realpath $(NVCC)))/..))
cuda_library_folders := $(wildcard $(cuda_root)/lib64 $(NCCL_HOME:%=%/lib))
newest_arch := $(lastword $(CUDA_ARCHS))
nvcc_flags := -std=c++17 -O3 -lineinfo -Iinclude $(NCCL_HOME:%=-I%/include) \
              $(foreach arch,$(CUDA_ARCHS),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
              -gencode=arch=compute_$(newest_arch),code=compute_$(newest_arch) \
              -Xcompiler=-Wall,-Wextra $(if $(filter 1,$(WERROR)),-Werror=all-warnings -Xcompiler=-Werror)

sources += cuda/absent.c
libraries += $(cuda_library_folders:%=-L%) $(cuda_library_folders:%=-Wl,-rpath,%) \
             -lcublasLt -lnccl -lcudart_static -lstdc++ -ldl -lrt

$(BUILD)/%.cu.o: %.cu
	@mkdir -p $(@D)
	@echo "NVCC $<"
	@$(NVCC) $(nvcc_flags) -MMD -MP -c -o $@ $<
