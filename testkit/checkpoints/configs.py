"""Configs of the recipes' model families. Omitted settings have Transformers' defaults.

test_as_published.py compares them with the published configs. BOS, EOS and padding tokens are left to the tokenizer.
"""


def family(architecture, model_type, **settings):
    return {"architectures": [architecture], "model_type": model_type, "dtype": "bfloat16", **settings}


def decoder(layers, hidden, heads, kv_heads, head_dim, **settings):
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": head_dim,
        **settings,
    }


def glm(layers=78):
    """GLM-5.3. The first three layers and then every fourth own an indexer."""
    return family(
        "GlmMoeDsaForCausalLM",
        "glm_moe_dsa",
        **decoder(layers, 6144, 64, 64, 64, vocab_size=154880, max_position_embeddings=1048576),
        num_nextn_predict_layers=1,
        first_k_dense_replace=3,
        moe_layer_freq=1,
        intermediate_size=12288,
        moe_intermediate_size=2048,
        n_routed_experts=256,
        n_shared_experts=1,
        num_experts_per_tok=8,
        scoring_func="sigmoid",
        topk_method="noaux_tc",
        moe_router_dtype="float32",
        q_lora_rank=2048,
        kv_lora_rank=512,
        qk_nope_head_dim=192,
        qk_rope_head_dim=64,
        v_head_dim=256,
        index_topk=2048,
        rope_interleave=True,
        indexer_rope_interleave=True,
        index_share_for_mtp_iteration=True,
        index_n_heads=32,
        index_head_dim=128,
        index_topk_freq=4,
        index_skip_topk_offset=3,
        indexer_types=["full" if layer < 3 or layer % 4 == 2 else "shared" for layer in range(layers)],
        rope_parameters={"rope_type": "default", "rope_theta": 8e6},
        tie_word_embeddings=False,
    )


def gemma():
    """Gemma-4 26B-A4B."""
    text = decoder(
        *(30, 2816, 16, 8, 256),
        vocab_size=262144,
        max_position_embeddings=262144,
        layer_types=(["sliding_attention"] * 5 + ["full_attention"]) * 5,
        sliding_window=1024,
        global_head_dim=512,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        use_bidirectional_attention="vision",
        hidden_size_per_layer_input=0,
        intermediate_size=2112,
        enable_moe_block=True,
        num_experts=128,
        top_k_experts=8,
        moe_intermediate_size=704,
        final_logit_softcapping=30.0,
    )
    vision = decoder(27, 1152, 16, 16, 72, intermediate_size=4304, standardize=True, default_output_length=280)
    settings = {"tie_word_embeddings": True, "vision_soft_tokens_per_image": 280, "eoa_token_id": 258883}
    return family("Gemma4ForConditionalGeneration", "gemma4", text_config=text, vision_config=vision, **settings)


def gemma_draft():
    """The draft model of Gemma-4 26B-A4B. Its layers read the target's KV cache."""
    text = decoder(
        *(4, 1024, 16, 8, 256),
        model_type="gemma4_text",
        vocab_size=262144,
        max_position_embeddings=262144,
        layer_types=["sliding_attention"] * 3 + ["full_attention"],
        sliding_window=1024,
        global_head_dim=512,
        num_global_key_value_heads=2,
        attention_k_eq_v=True,
        num_kv_shared_layers=4,
        hidden_size_per_layer_input=0,
        vocab_size_per_layer_input=0,
        intermediate_size=8192,
    )
    settings = {"backbone_hidden_size": 2816, "use_ordered_embeddings": False, "tie_word_embeddings": True}
    return family("Gemma4AssistantForCausalLM", "gemma4_assistant", text_config=text, **settings)


def llama():
    """Llama-4 Scout."""
    text = decoder(
        *(48, 5120, 40, 8, 128),
        vocab_size=202048,
        max_position_embeddings=10485760,
        attention_chunk_size=8192,
        num_local_experts=16,
        num_experts_per_tok=1,
        intermediate_size=8192,
        intermediate_size_mlp=16384,
        rope_parameters={
            "rope_type": "llama3",
            "rope_theta": 5e5,
            "factor": 16.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 1.0,
            "original_max_position_embeddings": 8192,
        },
    )
    vision = {"num_hidden_layers": 34, "hidden_size": 1408, "image_size": 336, "vision_output_dim": 4096}
    return family("Llama4ForConditionalGeneration", "llama4", text_config=text, vision_config=vision)


def nemotron():
    """Nemotron-3 Nano. In the pattern, M is a Mamba layer, E a layer of experts and * attention."""
    return family(
        "NemotronHForCausalLM",
        "nemotron_h",
        **decoder(52, 2688, 32, 2, 128, vocab_size=131072, max_position_embeddings=262144),
        hybrid_override_pattern="MEMEM*E" * 5 + "MEMEMEM*E" + "ME" * 4,
        mamba_num_heads=64,
        mamba_head_dim=64,
        ssm_state_size=128,
        n_groups=8,
        chunk_size=128,
        mamba_ssm_cache_dtype="float32",
        intermediate_size=1856,
        moe_intermediate_size=1856,
        moe_shared_expert_intermediate_size=3712,
        n_routed_experts=128,
        num_experts_per_tok=6,
        routed_scaling_factor=2.5,
    )


def qwen3_omni():
    """Qwen3-Omni 30B-A3B."""
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [24, 20, 20], "interleaved": True}
    shared = {"max_position_embeddings": 65536, "num_experts": 128, "tie_word_embeddings": False}
    media = {
        "audio_start_token_id": 151669,
        "audio_end_token_id": 151670,
        "audio_token_id": 151675,
        "vision_start_token_id": 151652,
        "position_id_per_seconds": 13,
        "seconds_per_chunk": 2,
    }
    thinker = {
        "text_config": decoder(
            *(48, 2048, 32, 4, 128),
            **shared,
            vocab_size=152064,
            rope_parameters=rope | {"mrope_interleaved": True},
            intermediate_size=768,
            num_experts_per_tok=8,
            moe_intermediate_size=768,
            shared_expert_intermediate_size=0,
        ),
        **media,
        "vision_end_token_id": 151653,
        "vision_config": {
            "out_hidden_size": 2048,
            "image_size": 768,
            "apply_vit_abs_pos_embed": True,
            "tokens_per_second": 2,
        },
        "audio_config": {"output_dim": 2048, "n_window": 50, "n_window_infer": 800},
    }
    talker = {
        "text_config": decoder(
            *(20, 1024, 16, 2, 128),
            **shared,
            vocab_size=3072,
            rope_parameters=rope,
            norm_topk_prob=True,
            num_experts_per_tok=6,
            moe_intermediate_size=384,
            shared_expert_intermediate_size=768,
        ),
        "code_predictor_config": decoder(
            *(5, 1024, 16, 8, 128), num_code_groups=16, rope_parameters={"rope_type": "default", "rope_theta": 1e6}
        ),
        **media,
        "accept_hidden_layer": 24,
        "num_code_groups": 16,
        "spatial_merge_size": 2,
        "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
        "codec_pad_id": 2148,
        "codec_bos_id": 2149,
        "codec_eos_token_id": 2150,
        "codec_nothink_id": 2155,
        "codec_think_bos_id": 2156,
        "codec_think_eos_id": 2157,
    }
    return family(
        "Qwen3OmniMoeForConditionalGeneration",
        "qwen3_omni_moe",
        thinker_config=thinker,
        talker_config=talker,
        code2wav_config={},
    )


def qwen36():
    """Qwen3.6 35B-A3B. Three layers in four have Gated DeltaNet in place of attention."""
    rope = {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25}
    text = decoder(
        *(40, 2048, 16, 2, 256),
        model_type="qwen3_5_moe_text",
        vocab_size=248320,
        max_position_embeddings=262144,
        layer_types=(["linear_attention"] * 3 + ["full_attention"]) * 10,
        full_attention_interval=4,
        attn_output_gate=True,
        rope_parameters=rope | {"mrope_section": [11, 11, 10], "mrope_interleaved": True},
        linear_num_key_heads=16,
        linear_num_value_heads=32,
        linear_key_head_dim=128,
        linear_value_head_dim=128,
        mamba_ssm_dtype="float32",
        num_experts=256,
        num_experts_per_tok=8,
        moe_intermediate_size=512,
        shared_expert_intermediate_size=512,
        mtp_num_hidden_layers=1,
        mtp_use_dedicated_embeddings=False,
    )
    vision = {"depth": 27, "hidden_size": 1152, "out_hidden_size": 2048, "deepstack_visual_indexes": []}
    settings = {"text_config": text, "vision_config": vision, "tie_word_embeddings": False}
    return family("Qwen3_5MoeForConditionalGeneration", "qwen3_5_moe", **settings)
