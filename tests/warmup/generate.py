"""Prints the kernels that a patched model's `generate` needs, and that `warmup(folder)` did not find.

With an architecture for its first argument, the model runs on the CPU and each call is planned for that
GPU too. With "here", the warm-up is real and the model runs in the strict mode.
"""

import json
import sys
import warnings
from pathlib import Path
from unittest import mock

import torch
import transformers
from published import publish
from small_checkpoints import COMMON, random_model, save

from moeyard.integrations.transformers import load, patch
from moeyard.integrations.transformers.replaying import generate_in_graphs
from moeyard.runtime import memo
from moeyard.runtime.device import TARGETS
from moeyard.runtime.plan import Plan
from moeyard.warmup import api, kernels, stand_ins, strict, warmup
from moeyard.warmup.builder import Result

BATCH, PROMPT, NEW_TOKENS = 2, 3, 3
SIZES = {"tokens": BATCH * PROMPT, "max_context": PROMPT + NEW_TOKENS}
MODELS = {  # the family, how it is stored, and the cache
    "patched": ("deepseek_v3", (), None),
    "fp8 cache": ("deepseek_v3", (), "fp8"),
    "quantized linears": ("deepseek_v3", ("compressed-tensors", "mxfp8"), None),
    "biases": ("gpt_oss", ("gpt-oss",), None),
}
# Their experts and linear layers are in these formats. With a config alone, warm-up must find them too.
PUBLISHED = {
    "block fp8": ("deepseek_v3", "fp8_block", "fp8_group"),
    "nvfp4": ("olmoe", "nvfp4", None),
    "compressed attention": ("deepseek_v4", "fp8_block", None),
    "indexed attention": ("deepseek_v32", "fp8_block", "fp8_group"),
}
CONFIGS = {
    "olmoe": {"num_hidden_layers": 1, "intermediate_size": 96, "num_experts": 8},
    "deepseek_v32": {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 128,
        "index_n_heads": 16,
    },
    "deepseek_v4": {
        "num_hidden_layers": 2,
        "layer_types": ["compressed_sparse_attention", "heavily_compressed_attention"],
        "compress_rates": {"compressed_sparse_attention": 4, "heavily_compressed_attention": 2},
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "head_dim": 512,
        "q_lora_rank": 64,
        "o_groups": 2,
        "o_lora_rank": 128,
    },
}


def generate(model):
    ids = torch.randint(1, 100, (BATCH, PROMPT), device=model.device)
    left_padded = torch.ones_like(ids)
    left_padded[0, 0] = 0
    for mask in (left_padded, torch.ones_like(ids), left_padded[:1]):
        model.generate(ids[: len(mask)], attention_mask=mask, max_new_tokens=NEW_TOKENS, pad_token_id=0)
    for mask in (left_padded, torch.ones_like(ids)):
        generate_in_graphs(model, ids, attention_mask=mask, max_new_tokens=NEW_TOKENS, pad_token_id=0)


def found_by_warmup(folder, arch, **options):
    found = set()

    def find_only(workloads, target, *_):
        found.update(*(kernels.find(each, step, target).kernels for each in workloads for step in each.steps))
        return Result([], [], [])

    with mock.patch.object(api, "build_all", find_only):
        warmup(folder, arch=arch, **SIZES, **options)
    return found


def needed_by(model, arch):
    needed, plan_here = set(), memo.Memo.plan

    def plan_twice(op, args, kwargs):
        plan = Plan(TARGETS[arch])
        op.planner(plan, **stand_ins.for_plan(plan, dict(zip(op.names, args, strict=False)) | kwargs))
        needed.update(filter(None, (kernels.kernel_of(step, arch) for step in plan.steps)))
        return plan_here(op, args, kwargs)

    memo.forget()
    with mock.patch.object(memo.Memo, "plan", plan_twice):
        generate(model)
    return needed


def missed(arch, folder, family, stored, kv_cache):
    device, original = "cuda" if arch == "here" else "cpu", random_model(family)
    save(original, folder, *stored)
    model = load(folder, device=device) if stored else patch(original.to(device), kv_cache=kv_cache)
    if arch == "here":
        warmup(folder, kv_cache=kv_cache, **SIZES)
        with strict():
            generate(model)
        return {"missed": []}
    needed = needed_by(model, arch)
    return {
        "missed": list(map(str, needed - found_by_warmup(folder, arch, kv_cache=kv_cache))),
        "missed without": len(needed - found_by_warmup(folder, arch, kv_cache=kv_cache, transformers=False)),
    }


def missed_of_published(arch, folder, family, format, activation_format):
    if family in CONFIGS:
        config = transformers.AutoConfig.for_model(family, **COMMON | CONFIGS[family])
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    else:
        random_model(family).save_pretrained(folder)
    publish(folder, format)
    model = load(folder, device="cuda" if arch == "here" else "cpu", activation_format=activation_format)
    if arch == "here":
        warmup(folder, activation_format=activation_format, **SIZES)
        with strict():
            generate(model)
        return {"missed": []}
    needed = needed_by(model, arch)
    sources = (folder, folder / "config.json")
    found = [found_by_warmup(each, arch, activation_format=activation_format) for each in sources]
    return {"missed": list(map(str, needed - set.intersection(*found)))}


if __name__ == "__main__":
    warnings.filterwarnings("error", "attention stays with transformers")
    warnings.filterwarnings("error", "(?!deepseek_v4).* decodes without a CUDA graph")
    arch, root, *names = sys.argv[1:]
    checks = {name: (missed, *each) for name, each in MODELS.items()}
    checks |= {name: (missed_of_published, *each) for name, each in PUBLISHED.items()}
    chosen = {name: checks[name] for name in names or checks}
    print(json.dumps({name: check(arch, Path(root, name), *rest) for name, (check, *rest) in chosen.items()}))
