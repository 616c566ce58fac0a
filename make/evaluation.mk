.PHONY: bench-eval

bench-eval: $(READY) ## Count the hits and false alarms of patchbay eval, on real engines on the CPU
	for model in demo granite; do $(BIN)/python -m benchmarks.evaluation.faults $$model $(BENCH_FLAGS) || exit; done
