AGENT_SDKS := $(VENV)/agent-sdks

.PHONY: test-sdks

test-sdks: $(AGENT_SDKS)/.ready | $(READY) ## Run the tool loops of four agent SDKs on Granite, and of Claude Code and Codex
	$(BIN)/python -m tests.agent_sdks $(AGENT_SDKS)/bin/python $(SDK_FLAGS)
	AGENT_SDKS=$(AGENT_SDKS) $(BIN)/pytest tests/agent_sdks/clis.py

$(AGENT_SDKS)/.ready: tests/agent_sdks/sdks.txt | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python -r $<
	@touch $@
