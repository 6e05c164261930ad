"""Captures one MoE layer of a real model: its experts in MXFP4, and what real text sends into them.

    python scripts/capture_layer.py

tests/integrations/test_real_layer.py reads the file. It is 28 MB, and is not committed.
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import torch
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM, AutoTokenizer

import moeyard as my

MODEL = "ibm-granite/granite-3.1-1b-a400m-instruct"


def capture(layer: int, tokens: int, path: Path) -> None:
    model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    text = AutoTokenizer.from_pretrained(MODEL)(topics["execmodel"], return_tensors="pt")["input_ids"]
    experts = model.model.layers[layer].block_sparse_moe.experts
    tensors = {}
    experts.register_forward_pre_hook(
        lambda _, inputs: tensors.update(zip(("x", "topk_ids", "topk_weights"), inputs, strict=True))
    )
    del model.model.layers[layer + 1 :]
    with torch.no_grad():
        model.model(text[:, :tokens], use_cache=False)
    for name, weight in (("gate_up", experts.gate_up_proj), ("down", experts.down_proj)):
        rounded = my.quantize(weight, "mxfp4")
        tensors |= {f"{name}.data": rounded.data, f"{name}.scales": rounded.scales}
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file(tensors, path, metadata={"version": "1", "model": MODEL, "layer": str(layer)})
    print(f"Wrote {path}: layer {layer}, {len(tensors['x'])} tokens")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--layer", type=int, default=12)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument(
        "--out", type=Path, default=Path(__file__).parents[1] / "build/real_layer.safetensors"
    )
    options = parser.parse_args()
    capture(options.layer, options.tokens, options.out)
