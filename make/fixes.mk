.PHONY: fixes-table

fixes-table: $(READY) ## Probe RELEASES (default: all, 8 GB each) and rewrite the table in docs/fixes.md
	$(BIN)/python scripts/fault_table.py measure $(RELEASES)
