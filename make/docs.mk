.PHONY: reference

reference: schemas ## Rewrite the tables in docs/reference from the schemas, the commands and the chart
	$(BIN)/python -m scripts.reference_tables
