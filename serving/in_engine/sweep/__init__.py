"""The numeric sweep: whole expert layers on a real GPU, each held against float32."""
