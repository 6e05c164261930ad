"""Turns a 16-bit checkpoint into the forms in which models are published.

Elements and scales are drawn at random, and plain arithmetic gives their values, so no code of ours is
the oracle.
"""

import json
import re

import torch
from safetensors.torch import load_file, save_file

MATRICES = re.compile(
    r"layers\.\d+\..*((?<!weights_)proj(_with_mqa)?|\.w[123]|\.w[qo]_[ab]|attn\.wkv)(\.weight)?$"
)
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
BLOCK_FP8 = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": [128, 128]}


def publish(folder, form, pattern=MATRICES):
    """Rewrites the checkpoint, and returns a 16-bit one's tensors with the same values, in fp32."""
    (respell, settings), path = FORMS[form], folder / "model.safetensors"
    stored, values = {}, load_file(path)
    for name, tensor in list(values.items()):
        if pattern.search(name):
            parts, values[name] = respell(name, tensor.shape)
            stored |= parts
        else:
            stored[name] = tensor
    save_file(stored, path)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}))
    return values


def _e4m3(shape):
    return (100 * torch.randn(shape)).clamp(-448, 448).to(torch.float8_e4m3fn)


def _nibbles(shape):
    codes = torch.randint(16, shape, dtype=torch.uint8)
    return codes[..., ::2] | codes[..., 1::2] << 4, E2M1[codes.long()]


def _by_block(data, scales):
    return data.float() * torch.kron(scales, torch.ones(128, 128))[: len(data), : data.shape[1]]


def _blocks(shape):
    return [-(-size // 128) for size in shape]


def _deepseek_v3(name, shape):
    data, scales = _e4m3(shape), (1 + torch.rand(_blocks(shape))) / 2000
    return {name: data, f"{name}_scale_inv": scales}, _by_block(data, scales)


def _deepseek_v4(name, shape):
    if ".experts." in name:
        data, elements = _nibbles(shape)
        data, exponents = data.view(torch.int8), torch.randint(-7, -4, (shape[0], shape[1] // 32))
        values = elements * exponents.exp2().repeat_interleave(32, dim=1)
    else:
        data, exponents = _e4m3(shape), torch.randint(-12, -9, _blocks(shape))
        values = _by_block(data, exponents.exp2())
    scales = (exponents + 127).to(torch.uint8).view(torch.float8_e8m0fnu)
    return {name: data, f"{name.removesuffix('weight')}scale": scales}, values


def _mistral(name, shape):
    """Stacked experts have a scale each."""
    data, scales = _e4m3(shape), (1 + torch.rand((shape[0], 1, 1) if len(shape) == 3 else ())) / 2000
    activations = f"{name}_activation_scale".replace("weight_", "")
    parts = {name: data, f"{name}_scale_inv": scales, activations: torch.ones(shape[:-2])}
    return parts, data.float() * scales


def _modelopt(name, shape):
    (data, elements), factor = _nibbles(shape), (1 + torch.rand(())) / 10_000
    scales = (50 + 100 * torch.rand(shape[0], shape[1] // 16)).to(torch.float8_e4m3fn)
    parts = {name: data, f"{name}_scale": scales, f"{name}_scale_2": factor}
    parts[f"{name.removesuffix('weight')}input_scale"] = torch.ones(())
    return parts, elements * scales.float().repeat_interleave(16, dim=1) * factor


FORMS = {
    "fp8_block": (_deepseek_v3, BLOCK_FP8),
    "deepseek_v4": (_deepseek_v4, BLOCK_FP8 | {"scale_fmt": "ue8m0"}),
    "mistral": (_mistral, {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}),
    "nvfp4": (_modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}),
}
