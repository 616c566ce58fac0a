"""Small models of the families that have fused layers."""

from testkit.checkpoints import configs
from testkit.checkpoints.random_models import nvfp4
from testkit.checkpoints.tiny_qwen import qwen3_moe

WINDOW = 24
MROPE = {"rope_type": "default", "rope_theta": 100, "mrope_section": [24, 20, 20], "mrope_interleaved": True}


def kv_scales(layer):
    """Return a layer's K and V scales. They differ between layers, so that using the wrong layer's is detected."""
    return round(0.02 * (1 + layer / 2), 6), round(0.05 * (1 + layer / 2), 6)


def qwen(*ignore, **changes):
    """Every token is routed to every expert, so that rounding cannot change the routing."""
    config, _ = qwen3_moe(**{"num_hidden_layers": 2, "num_experts": 4, "num_experts_per_tok": 4} | changes)
    return nvfp4(config, "*.mlp.gate", *ignore)


def talker():
    experts = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    config, _ = qwen3_moe(num_hidden_layers=2, shared_expert_intermediate_size=128, **experts)
    return config


def gemma(**changes):
    text = configs.gemma()["text_config"] | {"architectures": ["Gemma4ForCausalLM"], "model_type": "gemma4_text"}
    text |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    text |= {"hidden_size": 256, "intermediate_size": 192, "moe_intermediate_size": 64, "vocab_size": 1024}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    text |= {"num_experts": 4, "top_k_experts": 4, "max_position_embeddings": 4096, "dtype": "bfloat16"}
    return nvfp4(text | {"use_bidirectional_attention": None} | changes, "*.mlp*", "*.router*", "*.self_attn*")


def gemma_draft():
    draft = configs.gemma_draft() | {"backbone_hidden_size": 256}
    text = draft["text_config"]
    text |= {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"], "sliding_window": WINDOW}
    text |= {"hidden_size": 128, "intermediate_size": 192, "vocab_size": 1024, "max_position_embeddings": 4096}
    text |= {"num_attention_heads": 4, "num_key_value_heads": 2, "num_global_key_value_heads": 1}
    text |= {"num_kv_shared_layers": 2}
    return draft


def llama(*ignore, **changes):
    """The second layer has no RoPE, and its temperature changes within a short prompt."""
    text = configs.llama()["text_config"] | {"architectures": ["Llama4ForCausalLM"], "model_type": "llama4_text"}
    text |= {"num_hidden_layers": 2, "no_rope_layers": [1, 0], "floor_scale": 4, "attn_scale": 0.5}
    text |= {"hidden_size": 256, "intermediate_size": 256, "intermediate_size_mlp": 512, "vocab_size": 1024}
    text |= {"num_attention_heads": 10, "num_key_value_heads": 2, "attention_chunk_size": 128, "num_local_experts": 2}
    text |= {"max_position_embeddings": 4096, "dtype": "bfloat16"}
    return nvfp4(text | changes, "*.router*", "*.self_attn*", *ignore)


def glm(**changes):
    """A dense layer with an indexer, and an MoE layer that reuses its selection."""
    config = configs.glm(2) | {"hidden_size": 256, "vocab_size": 1024, "max_position_embeddings": 4096}
    config |= {"num_attention_heads": 8, "num_key_value_heads": 8, "q_lora_rank": 128, "index_topk": 128}
    config |= {"first_k_dense_replace": 1, "intermediate_size": 192, "moe_intermediate_size": 64}
    config |= {"n_routed_experts": 4, "num_experts_per_tok": 2, "routed_scaling_factor": 2.5}
    config |= {"indexer_types": ["full", "shared"], "index_skip_topk_offset": 1, "num_nextn_predict_layers": 0}
    return nvfp4(
        config | changes, "*.self_attn*", "*.shared_experts*", "*.mlp.gate", "model.layers.[02].*", "*.shared_head*"
    )


def qwen3_next_block():
    config, _ = qwen3_moe(num_experts=4, num_experts_per_tok=2, shared_expert_intermediate_size=128)
    return nvfp4(config, "*.mlp.gate", "*.shared_expert_gate")
