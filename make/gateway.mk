GATEWAY_PEERS := $(VENV)/gateway-peers
# BENCH_FLAGS='--without litellm' also spares its installation.
MEASURED_PEERS := $(filter-out $(BENCH_FLAGS),vllm-router litellm)
GATEWAY_SOAK_SECONDS ?= 300

.PHONY: bench-gateway bench-fairness bench-cache-timing bench-usage soak-gateway

bench-gateway: $(MEASURED_PEERS:%=$(GATEWAY_PEERS)/%/.ready) | $(READY) ## Measure the gateway beside vllm-router and LiteLLM
	$(BIN)/python -m benchmarks.gateway.compare --peers $(GATEWAY_PEERS) $(BENCH_FLAGS)

bench-fairness: $(READY) ## Time a light key's first token on a saturated engine, beside first-come order
	$(BIN)/python -m benchmarks.gateway.fairness $(BENCH_FLAGS)

bench-cache-timing: $(READY) ## Time a guess at another key's prompt, beside the same guess within a cache group
	$(BIN)/python -m benchmarks.gateway.cache_timing $(BENCH_FLAGS)

bench-usage: $(READY) ## Time patchbay usage over a year of 1,000 keys
	$(BIN)/python -m benchmarks.gateway.usage $(BENCH_FLAGS)

soak-gateway: $(READY) ## Run 2,000 streams through the gateway under faults for five minutes
	PATCHBAY_SOAK_SECONDS=$(GATEWAY_SOAK_SECONDS) $(BIN)/pytest -s tests/gateway/test_soak.py

$(GATEWAY_PEERS)/%/.ready: benchmarks/gateway/%.txt | $(READY)
	$(BIN)/uv venv --quiet --clear --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --python $(@D)/bin/python -r $<
	@touch $@
