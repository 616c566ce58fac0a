.PHONY: fixes-table

fixes-table: $(READY) ## Probe RELEASES (default: all, 8 GB each) and rewrite the table in docs/fixes.md
	$(BIN)/python -m scripts.fault_table measure $(RELEASES)
