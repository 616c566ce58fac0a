"""QK-norm, RoPE, the KV cache write, decode attention and sparse MLA."""
