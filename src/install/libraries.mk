# Finds the libraries, and sets package_cflags and package_libs. The top Makefile includes it.

# A wrong folder must not give a build with some other copy of the library. In the environment,
# CUDA_HOME and NCCL_HOME may be there for other programs, and name just the run-time libraries.
require_in = $(if $($(1)),$(if $(wildcard $($(1))/$(2)),,$(error $(1)=$($(1)) holds no $(2))))
is_given = $(filter command,$(origin $(1)))
$(call require_in,HDF5_HOME,include/hdf5.h)
$(if $(call is_given,ARROW_HOME),$(call require_in,ARROW_HOME,include/parquet/arrow/reader.h))
$(if $(call is_given,CUDA_HOME),$(call require_in,CUDA_HOME,bin/nvcc))
$(if $(call is_given,NCCL_HOME),$(call require_in,NCCL_HOME,include/nccl.h))
ifeq ($(filter 0 1,$(CUDA)),)
$(error CUDA must be 0 or 1, not '$(CUDA)'; CUDA_HOME names the toolkit's folder)
endif

# conda's pkg-config would search it in place of its own environment.
unexport PREFIX

system_includes = $(patsubst -I%,-isystem %,$(1))
library_folders = $(abspath $(wildcard $(1:%=%/lib) $(1:%=%/lib64)))
# Not from --libs, which leaves out the folders that a module has put in LIBRARY_PATH.
package_folders = $(foreach name,$(1),$(shell pkg-config --variable=libdir $(name) 2>/dev/null))
# The program remembers every folder that is not the system's, so it runs with no module loaded.
loader_folders := /lib /lib64 /usr/lib /usr/lib64 /lib/%-linux-gnu /usr/lib/%-linux-gnu
run_path = $(foreach folder,$(filter-out $(loader_folders),$(sort $(abspath $(1)))),-Wl,-rpath,$(folder))

# HDF5 has no file for pkg-config where autotools built it, as in conda and in most modules.
hdf5_package := $(if $(HDF5_HOME),,$(shell pkg-config --exists hdf5 2>/dev/null && echo hdf5))
packages := $(hdf5_package) $(http_package) libzstd zlib jansson oniguruma libutf8proc libxxhash
hdf5_folders := $(call library_folders,$(HDF5_HOME))

package_cflags := $(call system_includes,$(HDF5_HOME:%=-I%/include) \
                      $(shell pkg-config --cflags $(packages) 2>/dev/null))
package_libs := $(hdf5_folders:%=-L%) $(if $(hdf5_package),,-lhdf5) \
                $(shell pkg-config --libs $(packages) 2>/dev/null) \
                $(call run_path,$(hdf5_folders)) $(call run_path,$(call package_folders,$(packages)))
