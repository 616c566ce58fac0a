"""QK-norm, RoPE, the KV cache write and decode attention."""
