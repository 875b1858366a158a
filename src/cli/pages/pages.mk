# The manual page and the bash completion, made from the tables of commands and options.

page_filler := $(BUILD)/pages/fill
page_filler_source := src/cli/pages/fill.c
sources := $(filter-out $(page_filler_source),$(sources))

all: $(BUILD)/pages/llmbatch.1 $(BUILD)/pages/completion.bash

$(BUILD)/$(page_filler_source).o: | libraries
$(page_filler): $(BUILD)/$(page_filler_source).o $(BUILD)/libllmbatch.a
	@mkdir -p $(@D)
	@$(MPICC) $(link_flags) -o $@ $^ $(libraries)

$(BUILD)/pages/%: src/cli/pages/%.in $(page_filler)
	@$(page_filler) <$< >$@
