.PHONY: image push generate-deploy test-deploy

# make exports GPU, VARIANT, VLLM, REGISTRY and the bases from its command line, and the script reads them there.
image: $(READY) ## Build an image: GPU=b200|rtx5090|h200|cpu|gateway [VARIANT=omni] [VLLM=VERSION]
	@$(BIN)/python scripts/images.py build

push: $(READY) ## Build and publish every image, or one GPU's, to REGISTRY
	@$(BIN)/python scripts/images.py push

generate-deploy: $(READY) ## Rewrite what the images, Compose and the chart repeat from configs/
	$(BIN)/python scripts/generate_deploy.py

test-deploy: $(READY) ## Build the images, and run them under Compose and the chart
	$(BIN)/pytest tests/deploy -m deploy -rs
