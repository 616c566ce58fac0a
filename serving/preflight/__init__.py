"""`patchbay check`: predicts whether a deployment will load, without a GPU or the weights."""
