.PHONY: move fixes-table

move: $(READY) ## Move the text pin to VLLM=VERSION, or with OMNI=VERSION the omni pin, and list what is left
	@$(BIN)/python -m scripts.pin_move $(VLLM) --omni=$(OMNI)

fixes-table: $(READY) ## Probe RELEASES (default: all, 8 GB each) and rewrite the table in docs/patches.md
	$(BIN)/python -m scripts.fault_table measure $(RELEASES)
