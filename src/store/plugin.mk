# The zstd filter as a plug-in, with which h5dump, h5py and other users of HDF5 read parts.
# It calls nothing in HDF5, so it loads into any copy of it; -z defs holds it to that. It never has
# sanitizers, since the programs that load it do not.

plugin := $(BUILD)/plugin/libh5zstd.so
plugin_entry := src/store/plugin/h5zstd.c
sources := $(filter-out $(plugin_entry),$(sources))

all: $(plugin)

$(plugin): $(plugin_entry) src/store/zstd_filter.c src/store/zstd_filter.h $(BUILD)/c-settings | libraries
	@mkdir -p $(@D)
	@echo "CC $@"
	@$(MPICC) $(preprocessor) $(filter-out $(sanitizers),$(c_flags)) -fPIC -shared \
	    -Wl,-z,defs -Wl,--as-needed $(LDFLAGS) -o $@ $(filter %.c,$^) \
	    $(shell pkg-config --libs libzstd) $(call run_path,$(call package_folders,libzstd))
