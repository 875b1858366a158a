# The CUDA back end's part of the build; the top Makefile includes it.

nvcc_path := $(or $(shell command -v $(NVCC)),$(error CUDA=1 needs an nvcc: set CUDA_HOME))
cuda_root := $(if $(wildcard $(CUDA_HOME:%=%/bin/nvcc)),$(CUDA_HOME),$(dir $(realpath $(nvcc_path)))..)
# NVIDIA's installer has lib64, conda has targets/*/lib, and a distribution's package needs neither.
cuda_library_folders := $(call library_folders,$(NCCL_HOME)) \
                        $(abspath $(wildcard $(cuda_root)/lib64 $(cuda_root)/targets/*/lib))
# Modules and CMake write them as 8.0,9.0 or 80;90.
cuda_archs := $(shell echo '$(CUDA_ARCHS)' | tr -d . | tr -s ' ,;' '\n' | sort -nu)
ifneq ($(shell echo '$(cuda_archs) ' | grep -xE '(([89]|1[0-9])[0-9] )+' >/dev/null || echo wrong),)
$(error CUDA_ARCHS must be compute capabilities from 80 up, such as '80 90', not '$(CUDA_ARCHS)')
endif
# 1 adds the *_sm90.cu kernels, which are for Hopper alone and need CUDA 12.4.
nvcc_release := $(shell $(NVCC) --version | sed -n 's/.*release \([0-9.]*\),.*/\1/p')
has_wgmma := $(shell printf '%s\n' 12.4 $(nvcc_release) | sort -CV && echo 1)
HOPPER_KERNELS ?= $(if $(and $(filter 90,$(cuda_archs)),$(has_wgmma)),1,0)
# Beside them, other kernels start early, and only code for Hopper can wait for its turn.
ifeq ($(HOPPER_KERNELS),1)
cuda_archs := $(shell printf '%s\n' $(cuda_archs) 90 | sort -nu)
endif
newest_arch := $(lastword $(cuda_archs))

nvcc_flags := -std=c++17 -O3 -Iinclude $(NCCL_HOME:%=-I%/include) \
              -DOLDEST_CUDA_ARCH=$(firstword $(cuda_archs)) -DNEWEST_CUDA_ARCH=$(newest_arch) \
              -DHOPPER_KERNELS=$(HOPPER_KERNELS) -Xcompiler=-Wall,-Wextra \
              $(if $(filter 1,$(WERROR)),-Werror=all-warnings -Xcompiler=-Werror) $(NVCCFLAGS)
# As in the C code, a fused multiply-add is written out where it is wanted.
kernel_flags := -fmad=false -lineinfo
code_flags := $(foreach arch,$(cuda_archs),-gencode=arch=compute_$(arch),code=sm_$(arch)) \
              -gencode=arch=compute_$(newest_arch),code=compute_$(newest_arch)
$(BUILD)/%_sm90.cu.o: code_flags := -gencode=arch=compute_90a,code=sm_90a

# Host code without kernels is .cpp, which is compiled once and not for each architecture.
sources += $(filter-out $(if $(filter 1,$(HOPPER_KERNELS)),,%_sm90.cu),$(wildcard cuda/*/*.cu cuda/*/*.cpp))
libraries += $(cuda_library_folders:%=-L%) $(call run_path,$(cuda_library_folders)) \
             -lcublasLt -lnccl -lcudart_static -lstdc++ -ldl -lrt

$(BUILD)/%.cu.o: %.cu $(BUILD)/cuda-settings
	@mkdir -p $(@D)
	@echo "NVCC $<"
	@$(NVCC) $(nvcc_flags) $(kernel_flags) $(code_flags) -MMD -MP -c -o $@ $<

$(BUILD)/%.cpp.o: %.cpp $(BUILD)/cuda-settings
	@mkdir -p $(@D)
	@echo "NVCC $<"
	@$(NVCC) $(nvcc_flags) -MMD -MP -c -o $@ $<

$(BUILD)/cuda-settings: FORCE
	$(call keep,$(nvcc_release) $(cuda_archs) $(HOPPER_KERNELS) $(NCCL_HOME) $(NVCCFLAGS))
