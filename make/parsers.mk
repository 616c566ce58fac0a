.PHONY: bench-parser-speed bench-parser-rules

bench-parser-speed: $(READY) ## Time the tool-call parser per token, beside stock's
	$(BIN)/python -m benchmarks.parsers.compare speed $(BENCH_FLAGS)

bench-parser-rules: $(READY) ## Count the tool-call parser's failures on random replies, beside stock's
	$(BIN)/python -m benchmarks.parsers.compare rules $(BENCH_FLAGS)
