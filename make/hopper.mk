.PHONY: bench-gpu tune-gpu

bench-gpu: $(READY) ## Measure the Hopper kernels beside stock vLLM's, in layers and in whole engines
	$(BIN)/pytest tests/gpu/test_hopper_experts.py tests/gpu/test_hopper_model.py
	$(BIN)/python -m benchmarks.hopper.compare $(BENCH_FLAGS)
	$(BIN)/python -m benchmarks.hopper.report

tune-gpu: $(READY) ## Choose the Hopper kernels' tilings on this GPU
	"$$($(BIN)/patchbay engine python)" -m benchmarks.hopper.tune

.PHONY: bench-glm

bench-glm: engines ## Time a step of one rank of GLM-5.3's eight beside stock's. Needs an H200
	$(BIN)/python -m benchmarks.hopper.glm_rank $(BENCH_FLAGS)

.PHONY: bench-starts

bench-starts: engines ## Time a warm start beside stock's, a restart and a swap. Needs an H200
	$(BIN)/python -m benchmarks.stack.starts $(BENCH_FLAGS)

.PHONY: bench-speech

bench-speech: engines ## Time Qwen3-Omni's speech stages, and the whole pipeline beside stock's. Needs an H200
	"$$($(BIN)/patchbay engine python --omni)" -m benchmarks.speech.stages
	$(BIN)/python -m benchmarks.speech.compare $(BENCH_FLAGS)
