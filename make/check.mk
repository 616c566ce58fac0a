.PHONY: bench-check compare-check

bench-check: $(READY) ## Time patchbay check on full-size GLM-5.3
	$(BIN)/python -m benchmarks.check.speed

compare-check: $(READY) ## Compare patchbay check with recorded starts on an H200
	$(BIN)/pytest -q -s tests/preflight/test_real_starts.py
