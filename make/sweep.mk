.PHONY: sweep sweep-docs

sweep: $(READY) ## Sweep the expert kernels of stock and patched vLLM on this GPU, and update the docs
	$(BIN)/python -m benchmarks.expert_sweep.report record
	@$(MAKE) --no-print-directory sweep-docs

sweep-docs: $(READY) ## Rewrite the table of docs/benchmarks.md from its record
	$(BIN)/python -m benchmarks.expert_sweep.report page
