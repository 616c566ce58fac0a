"""`patchbay check`: whether a deployment will load, without a GPU and without its weights."""
