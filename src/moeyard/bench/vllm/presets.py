"""The models and cases that the benchmark knows by name."""

from typing import Any, NamedTuple


class Case(NamedTuple):
    batch: int
    context: int


CASES = (Case(1, 1024), Case(8, 2048), Case(32, 2048), Case(128, 2048), Case(1, 8192))

_DEEPSEEK_ARCHITECTURE = {
    "architectures": ["DeepseekV3ForCausalLM"],
    "model_type": "deepseek_v3",
    "dtype": "bfloat16",
    "kv_lora_rank": 512,
    "qk_nope_head_dim": 128,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "norm_topk_prob": True,
    "first_k_dense_replace": 1,
    "max_position_embeddings": 163840,
    "num_nextn_predict_layers": 0,
}
MODELS: dict[str, dict[str, Any]] = {
    # The sizes of Moonlight-16B-A3B.
    "moonlight": _DEEPSEEK_ARCHITECTURE
    | {
        "num_hidden_layers": 27,
        "hidden_size": 2048,
        "intermediate_size": 11264,
        "num_attention_heads": 16,
        "num_key_value_heads": 16,
        "q_lora_rank": None,
        "moe_intermediate_size": 1408,
        "n_routed_experts": 64,
        "n_shared_experts": 2,
        "num_experts_per_tok": 6,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.446,
        "vocab_size": 163840,
    },
    # DeepSeek-V3's first four layers, of which three are dense. Two engines of it fit on one H100.
    "deepseek-v3-4-layers": _DEEPSEEK_ARCHITECTURE
    | {
        "num_hidden_layers": 4,
        "first_k_dense_replace": 3,
        "hidden_size": 7168,
        "intermediate_size": 18432,
        "num_attention_heads": 128,
        "num_key_value_heads": 128,
        "q_lora_rank": 1536,
        "moe_intermediate_size": 2048,
        "n_routed_experts": 256,
        "n_shared_experts": 1,
        "num_experts_per_tok": 8,
        "n_group": 8,
        "topk_group": 4,
        "routed_scaling_factor": 2.5,
        "vocab_size": 129280,
    },
}
# The usual cache would leave two engines of this model no room for a prefill.
MODEL_OPTIONS: dict[str, dict[str, Any]] = {"deepseek-v3-4-layers": {"kv_cache_memory_bytes": 3 << 29}}

# The engine's options for each way of storing the weights. Stock vLLM gets its fastest kernels for it.
WEIGHTS: dict[str, dict[str, Any]] = {
    "mxfp4": {
        "quantization": "online",
        "quantization_config": {"moe": {"weight": "mxfp4", "activation": None}},
        "moe_backend": "humming",
    },
    "fp8_block": {},
    "as-configured": {},
}
# What those that a checkpoint holds add to the model's config.
STORED: dict[str, dict[str, Any]] = {
    "fp8_block": {
        "quantization_config": {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [128, 128],
        }
    },
}
