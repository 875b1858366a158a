# The module through which the program reads Parquet and Arrow files. It is all that links Apache
# Arrow, so the program is the same with and without it. The top Makefile includes this.

# Arrow's headers and its two libraries, or nothing.
arrow_found := $(if $(filter 0,$(ARROW)),,$(shell \
    src/install/find-arrow "$(CXX)" $(python) $(ARROW_HOME)))
arrow_headers := $(word 1,$(arrow_found))
arrow_libraries := $(wordlist 2,3,$(arrow_found))
arrow_folder := $(BUILD)/arrow
arrow_module := $(arrow_folder)/llmbatch-arrow.so
# Arrow's headers take most of the time to compile or to lint, so one file includes all the sources.
# Clang's analyser looks into the files that one of this name includes.
arrow_source := $(BUILD)/src/input/arrow/UnifiedSource.cpp

arrow_preprocessor := -I. -Iinclude $(addprefix -isystem ,$(filter-out /usr/include,$(arrow_headers)))
# ThreadSanitizer cannot see Arrow's own locks, and would blame the module for them.
arrow_flags := -std=c++20 -fPIC \
    $(filter-out -std=c11 -W%-prototypes $(if $(filter thread,$(SANITIZE)),$(sanitizers)),$(c_flags))
# An environment of Python may go, so the libraries of a wheel are installed with their licence.
arrow_wheel := $(filter %/pyarrow/,$(dir $(firstword $(arrow_libraries))))
arrow_carried := $(if $(arrow_wheel),$(arrow_libraries) \
                     $(wildcard $(arrow_wheel:/=)-*.dist-info/licenses/*.txt))

# ASan wraps the throwing of exceptions only in a program that starts with C++'s library.
libraries += $(if $(findstring address,$(SANITIZE)),-Xlinker --no-as-needed -lstdc++)

.PHONY: arrow arrow-library no-arrow-module
all: $(if $(arrow_found),$(arrow_module),no-arrow-module)

$(BUILD)/arrow-settings: FORCE
	$(call keep,$(CXX) $(arrow_found) $(filter-out -Werror,$(arrow_flags)) $(LDFLAGS))

$(arrow_source): src/input/arrow
	@mkdir -p $(@D)
	@printf '#include "%s" // NOLINT(bugprone-suspicious-include)\n' $(wildcard $</*.cpp) >$@

$(arrow_source).o: $(arrow_source) $(BUILD)/arrow-settings
	@echo "CXX src/input/arrow"
	@$(CXX) $(arrow_preprocessor) $(arrow_flags) -MMD -MP -c -o $@ $<

$(arrow_module): $(arrow_source).o
	@mkdir -p $(@D)
	@$(CXX) $(arrow_flags) -shared -Wl,-rpath,'$$ORIGIN' $(LDFLAGS) -o $@ $^ $(arrow_libraries) \
	    $(call run_path,$(dir $(arrow_libraries)))
	@printf '%s\n' $@ $(arrow_carried) >$(@D)/files

no-arrow-module:
	@rm -rf $(arrow_folder)
	$(if $(filter 1,$(ARROW)),$(error ARROW=1, but Apache Arrow was not found: make arrow gets it))

# Gets the makers' wheel, unless the machine has an Arrow or none is wanted.
arrow-library:
	@$(if $(arrow_found)$(filter 0,$(ARROW)),:,$(call pip_install,src/install/requirements-arrow.txt))

arrow: arrow-library
	@$(MAKE) $(second_make) ARROW=1 all
