import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import moeyard as my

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


@pytest.fixture(params=SETTINGS)
def family(request):
    return request.param


@pytest.fixture
def tiny_model():
    """Builds a random model whose experts MXFP4 holds exactly, so that it is the patched one's oracle."""

    def build(family, dtype=torch.float16, **settings):
        config = transformers.AutoConfig.for_model(family, **COMMON | SETTINGS[family] | settings)
        model = transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, experts_implementation="eager"
        )
        for name, tensor in model.state_dict().items():
            if name.endswith(("experts.gate_up_proj", "experts.down_proj")):
                rows = tensor.mT if family == "gpt_oss" else tensor
                rows.copy_(my.quantize(rows, "mxfp4").dequantize())
            elif name.endswith("bias"):
                tensor.normal_(std=0.1)
        return model.eval().requires_grad_(False)

    return build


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
