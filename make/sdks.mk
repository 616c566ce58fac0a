AGENT_SDKS := $(VENV)/agent-sdks

.PHONY: test-sdks

test-sdks: $(AGENT_SDKS)/.ready | $(READY) ## Run four agent SDKs' tool loops on Granite, on the CPU
	$(BIN)/python -m tests.agent_sdks $(AGENT_SDKS)/bin/python $(SDK_FLAGS)

$(AGENT_SDKS)/.ready: tests/agent_sdks/sdks.txt | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python -r $<
	@touch $@
