"""Small random models, saved as each family of checkpoints stores them, and their float32 oracles.

Their matrices hold only values that the format has, so the unquantized model is the oracle of every form.
"""

import copy
import functools
import json
import random
import statistics

import torch
import transformers
from safetensors.torch import load_file, save_file

import moeyard as my

VOCABULARY = 512
NEAR_TIE = 0.03
COMMON = {
    "vocab_size": VOCABULARY,
    "hidden_size": 256,
    "num_attention_heads": 4,
    "num_experts_per_tok": 4,
    "max_position_embeddings": 2048,
    "initializer_range": 0.05,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": None,
}
_INDEXED = {
    "num_hidden_layers": 2,
    "first_k_dense_replace": 1,
    "intermediate_size": 384,
    "moe_intermediate_size": 128,
    "n_routed_experts": 8,
    "n_shared_experts": 1,
    "n_group": 1,
    "topk_group": 1,
    "num_key_value_heads": 4,
    "q_lora_rank": 128,
    "scoring_func": "sigmoid",
    "topk_method": "noaux_tc",
    "index_topk": 32,
    "index_n_heads": 32,
}
FAMILIES = {
    # Two ranks cut 352 into shards of 176, in the middle of a block.
    "deepseek_v3": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "intermediate_size": 384,
        "moe_intermediate_size": 352,
        "n_routed_experts": 8,
        "n_shared_experts": 1,
        "n_group": 2,
        "topk_group": 2,
        "num_key_value_heads": 4,
        "q_lora_rank": 128,
        "routed_scaling_factor": 1.5,
        "scoring_func": "sigmoid",
        "topk_method": "noaux_tc",
    },
    "deepseek_v32": _INDEXED,
    "glm_moe_dsa": _INDEXED | {"indexer_rope_interleave": True},
    "deepseek_v2": {
        "num_hidden_layers": 3,
        "first_k_dense_replace": 1,
        "intermediate_size": 384,
        "moe_intermediate_size": 160,
        "n_routed_experts": 8,
        "num_key_value_heads": 4,
        "q_lora_rank": None,
        "n_group": 1,
        "topk_group": 1,
        "routed_scaling_factor": 2.0,
    },
    "glm4_moe_lite": {
        "num_hidden_layers": 3,
        "intermediate_size": 384,
        "moe_intermediate_size": 128,
        "n_routed_experts": 8,
        "num_key_value_heads": 4,
        "q_lora_rank": 128,
        "first_k_dense_replace": 1,
    },
    "glm4_moe": {
        "num_hidden_layers": 3,
        "intermediate_size": 384,
        "moe_intermediate_size": 160,
        "n_routed_experts": 8,
        "num_key_value_heads": 2,
        "head_dim": 64,
    },
    "gpt_oss": {
        "num_hidden_layers": 2,
        "intermediate_size": 160,
        "num_local_experts": 6,
        "num_key_value_heads": 2,
        "head_dim": 64,
        "sliding_window": 16,
    },
}
_MX = {
    "type": "float",
    "strategy": "group",
    "group_size": 32,
    "symmetric": True,
    "scale_dtype": "torch.uint8",
}
_FP8 = {"type": "float", "num_bits": 8, "symmetric": True}
_NVFP4 = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16}
_COMPRESSED_TENSORS = {
    "mxfp4": ("mxfp4-pack-quantized", _MX | {"num_bits": 4}, _MX | {"num_bits": 4, "dynamic": True}),
    "mxfp8": ("mxfp8-quantized", _MX | {"num_bits": 8}, None),
    "fp8_row": (
        "float-quantized",
        _FP8 | {"strategy": "channel"},
        _FP8 | {"strategy": "token", "dynamic": True},
    ),
    "fp8_tensor": ("float-quantized", _FP8 | {"strategy": "tensor"}, _FP8 | {"strategy": "tensor"}),
    "fp8_block": (
        "float-quantized",
        _FP8 | {"strategy": "block", "block_structure": [128, 128]},
        _FP8 | {"strategy": "group", "group_size": 128, "dynamic": True},
    ),
    "nvfp4": ("nvfp4-pack-quantized", _NVFP4, _NVFP4 | {"dynamic": "local"}),
    "int4": ("pack-quantized", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32}, None),
}
_MODELOPT = {"nvfp4": "NVFP4", "fp8_tensor": "FP8", "fp8_row": "FP8_PER_CHANNEL_PER_TOKEN"}


def small_config(family, **settings):
    return transformers.AutoConfig.for_model(family, **COMMON | FAMILIES[family] | settings)


def random_model(family, seed=0, **settings):
    torch.manual_seed(seed)
    config = small_config(family, **settings)
    model = transformers.AutoModelForCausalLM.from_config(
        config, dtype=torch.bfloat16, experts_implementation="eager", attn_implementation="eager"
    )
    for name, tensor in model.state_dict().items():
        if name.endswith(("bias", "sinks")):
            tensor.normal_(std=0.1)
        elif name.endswith("mlp.gate.weight"):
            tensor.copy_(tensor.bfloat16())  # transformers widens a checkpoint's 16 bits
        elif _is_quantized(name):
            rows = tensor.mT if family == "gpt_oss" and tensor.dim() == 3 else tensor
            rows.copy_(my.quantize(rows, "mxfp4").dequantize())
    return model.eval().requires_grad_(False)


def save(model, folder, stored=None, format="mxfp4"):
    """`stored` is None for 16-bit weights, or a `quant_method`, or "gpt-oss".

    INT4 cannot hold the model's values, so it rounds the model too.
    """
    model.save_pretrained(folder)
    if stored is None:
        return folder
    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        if stored == "gpt-oss" and name.endswith(("gate_up_proj", "down_proj")):
            q = my.quantize(tensor.mT.contiguous(), "mxfp4")
            tensors |= {f"{name}_blocks": q.data.unflatten(-1, (-1, 16)), f"{name}_scales": q.scales}
        elif stored != "gpt-oss" and _is_quantized(name):
            q = my.quantize(tensor, format) if format == "int4" else _exactly(tensor, format)
            parts = stored_tensors(q, stored, format)
            tensors |= {name.removesuffix("weight") + suffix: part for suffix, part in parts.items()}
        else:
            tensors[name] = tensor
    save_file(tensors, folder / "model.safetensors")
    for name, tensor in model.state_dict().items():
        if format == "int4" and _is_quantized(name):
            tensor.copy_(my.quantize(tensor, format).dequantize())
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(
        json.dumps(config | {"quantization_config": quantization_settings(stored, format)})
    )
    return folder


def stored_tensors(q, stored, format):
    """One matrix, by the ends of its tensors' names. "fp8_tensor" is fp8_row with one scale for all rows."""
    is_compressed = stored == "compressed-tensors"
    data_name = "weight_packed" if is_compressed and format.endswith("4") else "weight"
    tensors = {data_name: q.data, "weight_scale": q.scales}
    if format == "fp8_tensor":
        tensors |= {"weight_scale": q.scales[0, 0].clone(), "input_scale": torch.tensor(0.02)}
    elif format == "int4":
        tensors |= {data_name: q.data.view(torch.int32), "weight_shape": torch.tensor(q.shape)}
    elif format == "nvfp4" and is_compressed:
        tensors |= {
            "weight_global_scale": 1 / q.global_scale.view(1),
            "input_global_scale": torch.tensor([50.0]),
        }
    elif format == "nvfp4":
        tensors |= {"weight_scale_2": q.global_scale.view(()), "input_scale": torch.tensor(0.02)}
    elif (stored, format) == ("fp8", "fp8_block"):
        tensors["weight_scale_inv"] = tensors.pop("weight_scale")
    elif (stored, format) == ("modelopt", "fp8_row"):
        tensors["weight_scale"] = q.scales.flatten()
    return tensors


def add_draft_layer(folder):
    """Gives a 16-bit DeepSeek checkpoint a layer for multi-token prediction: a copy of its last."""
    config, tensors = (
        json.loads((folder / "config.json").read_text()),
        load_file(folder / "model.safetensors"),
    )
    layers, hidden = config["num_hidden_layers"], config["hidden_size"]
    last, norm = f"model.layers.{layers - 1}.", tensors["model.norm.weight"]
    draft = {name.removeprefix(last): tensor for name, tensor in tensors.items() if name.startswith(last)}
    draft |= {f"{name}.weight": norm for name in ("enorm", "hnorm", "shared_head.norm")}
    draft["embed_tokens.weight"] = tensors["model.embed_tokens.weight"]
    draft["shared_head.head.weight"] = tensors["lm_head.weight"]
    draft["eh_proj.weight"] = torch.eye(hidden, dtype=norm.dtype).repeat(1, 2)
    tensors |= {f"model.layers.{layers}.{name}": tensor.clone() for name, tensor in draft.items()}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config | {"num_nextn_predict_layers": 1}))


def replayed(model, outputs, dtype=torch.float32):
    """`outputs`, with the log-probabilities that transformers gives after the same tokens.

    Steps at which a router all but ties are left empty: rounding may rightly choose either expert there.
    """
    model, margins, results = copy.deepcopy(model).to(dtype), [], []
    for name, module in model.named_modules():
        if name.endswith(("mlp.gate", "mlp.router")):
            module.register_forward_pre_hook(lambda *call: margins.append(_router_margins(*call)))
    for output in outputs:
        margins.clear()
        first = len(output["prompt"]) - 1
        logits = model(torch.tensor([output["prompt"] + output["tokens"][:-1]])).logits[0, first:]
        is_clear = torch.stack(margins).amin(0)[first:] > NEAR_TIE
        steps = zip(output["logprobs"], logits.float().log_softmax(-1).tolist(), is_clear, strict=True)
        logprobs = [[(token, row[token]) for token, _ in entries if clear] for entries, row, clear in steps]
        results.append(output | {"logprobs": logprobs})
    return results


class _RoundedIndexProducts(torch.overrides.TorchFunctionMode):
    """vLLM rounds the indexer's queries and keys to E4M3, under powers of two, and transformers does not."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func is torch.matmul and args[0].shape[-1] == 128:
            args = [(16 * each).to(torch.float8_e4m3fn).float() / 16 for each in args]
        return func(*args, **kwargs or {})


def round_index_products(model, monkeypatch):
    indexer = type(model.model.layers[0].self_attn.indexer)

    @functools.wraps(indexer.forward)
    def rounded(*args, forward=indexer.forward, **kwargs):
        with _RoundedIndexProducts():
            return forward(*args, **kwargs)

    monkeypatch.setattr(indexer, "forward", rounded)


def distance(*runs):
    """The mean difference between the first two runs' log-probabilities, over those that all runs have."""
    differences = []
    for outputs in zip(*runs, strict=True):
        for step, entries in enumerate(zip(*(output["logprobs"] for output in outputs), strict=True)):
            first, second, *others = map(dict, entries)
            differences += [
                abs(first[token] - second[token]) for token in set(first).intersection(second, *others)
            ]
            if len({output["tokens"][step] for output in outputs}) > 1:
                break
    assert len(differences) >= 40, "too few steps are left to compare"
    return statistics.fmean(differences)


def _router_margins(router, inputs):
    """How far each token's last chosen expert is ahead of the next, in units of a logit."""
    scores = inputs[0].flatten(0, -2).float() @ router.weight.float().T
    if hasattr(router, "e_score_correction_bias"):
        scores = 4 * (scores.sigmoid() + router.e_score_correction_bias)
    elif getattr(router, "bias", None) is not None:
        scores += router.bias
    best = scores.topk(COMMON["num_experts_per_tok"] + 1).values
    return best[:, -2] - best[:, -1]


def _is_quantized(name):
    return ".layers." in name and "proj" in name and "bias" not in name


def _exactly(tensor, format):
    """Scales are powers of two. Block and global scales are drawn, so that swapping two shows."""
    if format == "nvfp4":
        q, factor = my.quantize(tensor, "mxfp4"), 2.0 ** -torch.randint(6, 10, ())
        scales = (q.scales.float() - 127).exp2().repeat_interleave(2, -1) / factor
        return my.QuantizedTensor(q.data, scales.to(torch.float8_e4m3fn), format, global_scale=factor)
    if format == "fp8_block":
        scales = my.quantize(tensor, format).scales.log2().ceil()
        scales = (scales + torch.randint_like(scales, 3)).exp2()
        each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)[: len(tensor), : tensor.shape[1]]
        return my.QuantizedTensor((tensor / each).to(torch.float8_e4m3fn), scales, format)
    if format != "fp8_row":
        return my.quantize(tensor, format, rule="rceil")
    scales = (tensor.float().abs().amax(-1, keepdim=True) / 448).log2().ceil().exp2()
    return my.QuantizedTensor((tensor / scales).to(torch.float8_e4m3fn), scales, format)


def quantization_settings(stored, format):
    if stored == "gpt-oss":
        return {"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn", "lm_head"]}
    if stored == "fp8" and format == "fp8_block":
        return {"quant_method": stored, "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
    if stored == "fp8":
        return {"quant_method": stored, "activation_scheme": "static"}
    if stored == "modelopt":
        return {"quant_method": stored, "quant_algo": _MODELOPT[format], "ignore": ["lm_head"]}
    if stored == "compressed-tensors":
        name, weights, inputs = _COMPRESSED_TENSORS[format]
        group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
        return {
            "quant_method": stored,
            "format": name,
            "config_groups": {"all": group},
            "ignore": ["lm_head"],
        }
    blocks = {"dtype": "fp4", "qscheme": "per_group", "group_size": 32, "scale_format": "e8m0", "ch_axis": -1}
    return {
        "quant_method": "quark",
        "global_quant_config": {
            "weight": blocks | {"is_dynamic": False},
            "input_tensors": blocks | {"is_dynamic": True},
        },
        "layer_quant_config": {},
        "layer_type_quant_config": {},
        "exclude": ["lm_head"],
        "export": {"kv_cache_group": [], "pack_method": "reorder"},
    }


def generating(*lengths, seed=0):
    """A step of `vllm_job.py`. Its requests end at different times, so the batch takes each size."""
    draw = random.Random(seed)
    prompts = [draw.choices(range(VOCABULARY), k=length) for length in lengths]
    return {"prompts": prompts, "new_tokens": [10 + 2 * index for index in range(len(lengths))]}


def assert_matches(model, outputs, coarser=1):
    """An engine may be about as far from float32 as rounding to bf16 takes transformers itself."""
    exact = replayed(model, outputs)
    assert distance(outputs, exact) < 1.5 * coarser * distance(
        replayed(model, outputs, torch.bfloat16), exact
    )
