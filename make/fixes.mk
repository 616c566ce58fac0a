.PHONY: fixes-table dropped-options

fixes-table: $(READY) ## Probe RELEASES (default: all, 8 GB each) and rewrite the table in docs/fixes.md
	$(BIN)/python -m scripts.fault_table measure $(RELEASES)

dropped-options: $(READY) ## List the options that the newest vLLM has dropped
	$(BIN)/python -m scripts.dropped_options
