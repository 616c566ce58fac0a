"""Configs of models whose attention no recipe has, at their published widths with a few layers and 16 experts."""

from testkit.checkpoints.configs import decoder, family

_HYPER_CONNECTIONS = {"hc_mult": 4, "hc_sinkhorn_iters": 20, "hc_eps": 1e-6}
_EXPERTS = {"n_routed_experts": 16, "n_shared_experts": 1, "moe_intermediate_size": 2048, "swiglu_limit": 10.0}
_EXPERTS |= {"topk_method": "noaux_tc", "norm_topk_prob": True, "hidden_act": "silu"}
_BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}


def deepseek_v4_flash():
    """Its first layer, which has attention sinks and routes by a hash of the token."""
    return family(
        "DeepseekV4ForCausalLM",
        "deepseek_v4",
        **decoder(1, 4096, 64, 1, 512, vocab_size=129280, max_position_embeddings=2**20, rms_norm_eps=1e-6),
        **_HYPER_CONNECTIONS,
        **_EXPERTS,
        num_experts_per_tok=6,
        num_hash_layers=1,
        scoring_func="sqrtsoftplus",
        routed_scaling_factor=1.5,
        expert_dtype="fp4",
        q_lora_rank=1024,
        o_lora_rank=1024,
        o_groups=8,
        qk_rope_head_dim=64,
        sliding_window=128,
        compress_ratios=[0, 0],
        compress_rope_theta=160000,
        index_n_heads=64,
        index_head_dim=128,
        index_topk=512,
        rope_theta=10000,
        rope_scaling={
            "type": "yarn",
            "factor": 16,
            "original_max_position_embeddings": 2**16,
            "beta_fast": 32,
            "beta_slow": 1,
        },
        num_nextn_predict_layers=1,
        tie_word_embeddings=False,
        quantization_config=_BLOCK_FP8 | {"scale_fmt": "ue8m0"},
    )


def glm_flash():
    """GLM-5.3-Flash: three layers of linear attention, then one of sparse latent attention with no RoPE."""
    text = decoder(4, 4096, 64, 64, 0, vocab_size=154880, max_position_embeddings=2**20, **_HYPER_CONNECTIONS)
    text |= _EXPERTS | {"num_experts_per_tok": 8, "scoring_func": "sigmoid", "intermediate_size": 12288}
    text |= {"layer_types": ["linear_attention"] * 3 + ["deepseek_sparse_attention"], "indexer_types": ["full"] * 4}
    text |= {"mlp_layer_types": ["dense"] * 3 + ["sparse"], "first_k_dense_replace": 3}
    text |= {"q_lora_rank": 1536, "kv_lora_rank": 512, "qk_nope_head_dim": 256, "qk_rope_head_dim": 0}
    text |= {"v_head_dim": 256, "mla_use_nope": True, "mhc": True, "model_type": "glm5_next_text"}
    text |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 2048, "index_kpool": 4}
    text |= {"indexer_rope_interleave": True, "index_kpool_always_select_tail": True, "index_kpool_compress": True}
    text["linear_attn_config"] = {"num_heads": 64, "head_dim": 128, "short_conv_kernel_size": 4}
    text["linear_attn_config"] |= {"gate_lower_bound": -5.0, "kda_layers": [0, 1, 2], "full_attn_layers": [3]}
    vision = {"model_type": "glm5_next_vision", "depth": 2, "hidden_size": 1024, "num_heads": 16}
    vision |= {"intermediate_size": 4096, "out_hidden_size": 4096, "projection_intermediate_size": 10240}
    return family("Glm5NextForConditionalGeneration", "glm5_next", text_config=text, vision_config=vision)
