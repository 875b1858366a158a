# make install, uninstall, dist and deb. The top Makefile includes it; docs/install.md is the manual.

version := $(shell sed -n 's/.*LLMBATCH_VERSION "\(.*\)"/\1/p' include/llmbatch/base/version.h)
release := llmbatch-$(version)
installer = src/install/files $(1) $(BUILD) $(call quote,$(DESTDIR)) $(call quote,$(PREFIX)) \
            $(call quote,$(HDF5_PLUGIN_DIR))

# sudo and later logins lose the modules and settings of a build, and would build without CUDA. So
# a finished build is installed as it is, unless the command line asks for another.
build_settings := MPICC NVCC HDF5_HOME CUDA CUDA_HOME NCCL_HOME CUDA_ARCHS HOPPER_KERNELS \
                  ARROW ARROW_HOME HTTP CXX CFLAGS CPPFLAGS LDFLAGS NVCCFLAGS SANITIZE
given_settings := $(strip $(foreach name,$(build_settings),$(call is_given,$(name))))
needs_build := $(or $(if $(wildcard $(BUILD)/complete),,1),$(given_settings),$(filter all,$(MAKECMDGOALS)))
newer_sources = $(if $(needs_build),,$(shell find cuda include src -newer $(BUILD)/complete \
                    -regex '.*\.\(c\|h\|cpp\|cu\|cuh\|in\)'))

.PHONY: install uninstall dist deb current-build

current-build: $(if $(needs_build),all)
	$(if $(newer_sources),$(error $(firstword $(newer_sources)) has changed since the build: \
	    run make first, with the same settings as before))

install: current-build
	@$(call installer,install)

uninstall:
	@$(call installer,uninstall)

# The files that git tracks, as they stand. The same files give the same bytes.
dist:
	@git ls-files --error-unmatch Makefile >/dev/null 2>&1 || \
	    { echo "make dist needs git, and a git checkout" >&2; exit 1; }
	@mkdir -p $(BUILD)
	@git ls-files -z | tar --create --null --files-from=- --use-compress-program='gzip -n' \
	    --transform='s,^,$(release)/,S' --owner=0 --group=0 --numeric-owner --mode=go=rX,u+w \
	    --mtime=@$$(git log -1 --format=%ct) --file=$(BUILD)/$(release).tar.gz
	@echo "Wrote $(BUILD)/$(release).tar.gz"

deb: current-build
	@src/install/system-packages check deb
	@src/install/make-deb $(BUILD) $(version)
