import copy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moeyard as my
from moeyard.integrations.transformers import attention

COMMON = {
    "vocab_size": 97,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "num_experts_per_tok": 2,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
MLA = {
    "moe_intermediate_size": 32,
    "n_routed_experts": 4,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "kv_lora_rank": 256,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 16,
    "v_head_dim": 24,
}
SETTINGS = {
    "granitemoe": {"num_local_experts": 4, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 16, "sliding_window": 8},
    "deepseek_v2": MLA | {"q_lora_rank": None, "first_k_dense_replace": 0},
    "deepseek_v3": MLA | {"q_lora_rank": 32, "first_k_dense_replace": 1},
    "glm4_moe_lite": MLA | {"q_lora_rank": 32, "rope_interleave": False},
}
INDEXER = {
    "q_lora_rank": 32,
    "first_k_dense_replace": 1,
    "index_n_heads": 32,
    "index_head_dim": 32,
    "index_topk": 8,
}
MISTRAL_ROPE = {
    "rope_type": "yarn",
    "rope_theta": 1e4,
    "factor": 8.0,
    "original_max_position_embeddings": 8,  # so that queries grow within a test's few tokens
    "llama_4_scaling_beta": 0.5,
}
# These differ from the ones above in their names and attention, so tests of the rest leave them out.
FURTHER_SETTINGS = {
    "deepseek_v32": MLA | INDEXER,
    "glm_moe_dsa": MLA | INDEXER,
    "deepseek_v4": {
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "compressed_sparse_attention", "heavily_compressed_attention"],
        "mlp_layer_types": ["hash_moe", "moe", "moe"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 8},
        "intermediate_size": 32,
        "moe_intermediate_size": 32,
        "n_routed_experts": 4,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "partial_rotary_factor": 0.25,
        "q_lora_rank": 32,
        "o_groups": 2,
        "o_lora_rank": 32,
        "sliding_window": 8,
        "index_n_heads": 32,
        "index_head_dim": 32,
        "swiglu_limit": 0.5,
    },
    "glm4_moe": {"moe_intermediate_size": 32, "n_routed_experts": 4, "head_dim": 16},
    "minimax_m2": {"num_local_experts": 4, "head_dim": 16},
    "mistral4": MLA | {"q_lora_rank": 32, "max_position_embeddings": 64, "rope_parameters": MISTRAL_ROPE},
    "qwen3_5_moe_text": {
        "layer_types": ["linear_attention", "full_attention"],
        "num_experts": 4,
        "moe_intermediate_size": 32,
        "shared_expert_intermediate_size": 32,
        "head_dim": 32,
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    },
    # Families that no list of ours has.
    "olmoe": {"num_experts": 4},
    "jamba": {"num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "minimax_m3_vl_text": {"num_local_experts": 4, "head_dim": 64, "dense_intermediate_size": 64},
}


@pytest.fixture(params=SETTINGS)
def family(request):
    return request.param


@pytest.fixture(params=FURTHER_SETTINGS)
def further_family(request):
    return request.param


@pytest.fixture
def tiny_config():
    def build(family, **settings):
        own = copy.deepcopy((SETTINGS | FURTHER_SETTINGS)[family])
        return transformers.AutoConfig.for_model(family, **COMMON | own | settings)

    return build


@pytest.fixture
def tiny_model(tiny_config):
    """Builds a random model whose experts MXFP4 holds exactly, so that it is the patched one's oracle."""

    def build(family, dtype=torch.float16, **settings):
        """`family` may be the config of a multimodal model."""
        config = tiny_config(family, **settings) if isinstance(family, str) else family
        is_causal = isinstance(family, str) and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        builder = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
        model = builder.from_config(config, dtype=dtype, experts_implementation="eager")
        for name, tensor in model.state_dict().items():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                rows = tensor.mT if family == "gpt_oss" else tensor
                rows.copy_(my.quantize(rows, "mxfp4").dequantize())
            elif name.endswith("mlp.gate.weight"):
                tensor.copy_(tensor.to(dtype))  # transformers widens a checkpoint's 16 bits
            elif name.endswith("tid2eid"):
                tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, :2])
            elif name.endswith(("bias", "sinks")):
                tensor.normal_(std=0.1)
        return model.eval().requires_grad_(False)

    return build


@pytest.fixture
def decodes(monkeypatch):
    """The cache that each call of mla_decode was given."""
    caches, decode = [], attention.mla_decode
    monkeypatch.setattr(
        attention, "mla_decode", lambda *args, **kw: caches.append(args[1]) or decode(*args, **kw)
    )
    return caches


@pytest.fixture
def sharded_logits(tmp_path):
    """Runs a process for each batch of ids, and gives each one's logits and the experts that it holds."""

    def run(folder, batches):
        save_file({str(rank): ids.clone() for rank, ids in enumerate(batches)}, tmp_path / "ids")
        script = Path(__file__).with_name("sharded_rank.py")
        launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        subprocess.run([*launcher, f"--nproc-per-node={len(batches)}", script, folder, tmp_path], check=True)
        results = [load_file(tmp_path / f"rank{rank}") for rank in range(len(batches))]
        return [(result["logits"], result["down"]) for result in results]

    return run
