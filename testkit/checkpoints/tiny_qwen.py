"""A Qwen3-MoE of any size, named as its published checkpoints are. The default is small enough for quick tests."""

PROJECTIONS = r"_proj$"


def qwen3_moe(**changes):
    config = {
        "architectures": ["Qwen3MoeForCausalLM"],
        "model_type": "qwen3_moe",
        "dtype": "bfloat16",
        "vocab_size": 1024,
        "hidden_size": 512,
        "moe_intermediate_size": 256,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 2,
        "head_dim": 128,
        "num_experts": 8,
        "num_experts_per_tok": 2,
        "max_position_embeddings": 4096,
        "tie_word_embeddings": False,
    } | changes
    hidden, width, head = config["hidden_size"], config["moe_intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head, config["num_key_value_heads"] * head
    layer = {
        "input_layernorm": (hidden,),
        "post_attention_layernorm": (hidden,),
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head,),
        "self_attn.k_norm": (head,),
        "mlp.gate": (config["num_experts"], hidden),
    }
    expert = {"gate_proj": (width, hidden), "up_proj": (width, hidden), "down_proj": (hidden, width)}
    for number in range(config["num_experts"]):
        layer |= {f"mlp.experts.{number}.{name}": shape for name, shape in expert.items()}
    vocabulary = (config["vocab_size"], hidden)
    shapes = {"model.embed_tokens": vocabulary, "model.norm": (hidden,), "lm_head": vocabulary}
    for number in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{number}.{name}": shape for name, shape in layer.items()}
    return config, {f"{name}.weight": ("BF16", shape) for name, shape in shapes.items()}


def quantized_qwen3_moe(storage, **changes):
    config, tensors = qwen3_moe(**changes)
    routers = [f"model.layers.{number}.mlp.gate" for number in range(config["num_hidden_layers"])]
    return storage.apply(config, tensors, PROJECTIONS, ["lm_head", *routers])
