"""How we write quantized weights: the names and the settings of compressed-tensors."""

import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from moeyard.checkpoints.config import ONLY_FOR_LOAD, WEIGHTS_KEY
from moeyard.checkpoints.experts import ExpertWeights
from moeyard.checkpoints.families import Family
from moeyard.checkpoints.joining import split_rows, unstack
from moeyard.checkpoints.quantization import E5M2_FORMAT
from moeyard.formats.elements import E4M3, E8M0, INT4
from moeyard.formats.numbers import Format
from moeyard.matmul.weight import Weight

_GATE_AND_UP, _DOWN = "gate_proj|up_proj|w1|w3", "down_proj|w2"
_ANY_MATRIX = "gate_proj|up_proj|down_proj|w1|w2|w3"


class _Spelling(NamedTuple):
    packing: str  # the format's name in the config
    data_name: str
    strategy: str


_SPELLINGS = {
    "mxfp4": _Spelling("mxfp4-pack-quantized", "weight_packed", "group"),
    "mxfp8": _Spelling("mxfp8-quantized", "weight", "group"),
    "mxfp8_e5m2": _Spelling(E5M2_FORMAT, "weight", "group"),
    "fp8_row": _Spelling("float-quantized", "weight", "channel"),
    "fp8_group": _Spelling("float-quantized", "weight", "group"),
    "fp8_block": _Spelling("float-quantized", "weight", "block"),
    "nvfp4": _Spelling("nvfp4-pack-quantized", "weight_packed", "tensor_group"),
    "int4": _Spelling("pack-quantized", "weight_packed", "group"),
}

Named = Iterator[tuple[str, torch.Tensor]]
ExpertRecords = tuple[Format, Format]  # of gate and up, and of down


def matrix_tensors(stem: str, matrix: Weight) -> Named:
    if isinstance(matrix, torch.Tensor):
        yield f"{stem}.weight", _copy(matrix)
        return
    data, is_int4 = _copy(matrix.data), matrix.record.element is INT4
    yield f"{stem}.{_SPELLINGS[matrix.format].data_name}", data.view(torch.int32) if is_int4 else data
    yield f"{stem}.weight_scale", _copy(matrix.scales)
    if is_int4:
        yield f"{stem}.weight_shape", torch.tensor(matrix.shape, device="cpu")
    if matrix.global_scale is not None:
        yield f"{stem}.weight_global_scale", _divisor(_copy(matrix.global_scale))


def expert_tensors(prefix: str, stems: Sequence[str], experts: ExpertWeights, first: int = 0) -> Named:
    """compressed-tensors knows only matrices, so each of a stack gets three of its own: gate, up and down."""
    stacks = (*split_rows(experts.gate_up, 2), experts.down)
    for stem, stack in zip(stems, stacks, strict=True):
        for expert, matrix in enumerate(unstack(stack), start=first):
            yield from matrix_tensors(f"{prefix}{expert}.{stem}", matrix)
    if experts.gate_up_bias is not None and experts.down_bias is not None:
        for stem, biases in zip(stems, (*experts.gate_up_bias.chunk(2, 1), experts.down_bias), strict=True):
            for expert, bias in enumerate(biases, start=first):
                yield f"{prefix}{expert}.{stem}.bias", _copy(bias)


def guard_against_misreading(family: Family, experts: Iterable[Format]) -> dict[str, str]:
    """The settings that stop from_pretrained, if it would read these experts wrongly. It then warns."""
    for record in set(experts):
        if family.always_stacked or record.has_global_scale:
            fault = (
                "fill its experts at random" if family.always_stacked else "drop its experts' global scales"
            )
            warnings.warn(
                f"open this checkpoint with moeyard's load: from_pretrained would {fault}", stacklevel=3
            )
            return {WEIGHTS_KEY: ONLY_FOR_LOAD}
    return {}


def quantization_config(
    experts: Mapping[int, ExpertRecords | None], linears: Mapping[str, Format]
) -> dict[str, Any]:
    """`experts` has each layer with experts, and None where they are floats."""
    targets: dict[Format, list[str]] = {}
    is_uniform = len(set(experts.values())) == 1
    for layer, records in experts.items():
        if records is None:
            continue
        # Patterns avoid the name of the MoE block, which transformers may change as it saves.
        block = "" if is_uniform else re.escape(f"layers.{layer}") + r"(\.\w+)*"
        matrices = [_ANY_MATRIX] if records[0] is records[1] else [_GATE_AND_UP, _DOWN]
        for record, stems in zip(records, matrices, strict=False):
            targets.setdefault(record, []).append(rf"re:.*{block}\.experts\.\d+\.({stems})$")
    is_all_experts = is_uniform and len(targets) == 1
    for name, record in linears.items():
        targets.setdefault(record, []).append(name)
    groups = {
        "experts" if is_all_experts and not linears else f"{record.key}_layers": _group(record, layers)
        for record, layers in targets.items()
    }
    packings = {group["format"] for group in groups.values()}
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": packings.pop() if len(packings) == 1 else "mixed-precision",
        "config_groups": groups,
        "ignore": [],
    }


def _group(record: Format, targets: list[str]) -> dict[str, Any]:
    spelling = _SPELLINGS[record.name]
    weights: dict[str, Any] = {
        "num_bits": record.element.bits,
        "type": "int" if record.element is INT4 else "float",
        "strategy": spelling.strategy,
        "symmetric": True,
        "dynamic": False,
    }
    if record.block_rows > 1:
        weights["block_structure"] = [record.block_rows, record.block]
    elif record.block:
        weights["group_size"] = record.block
    if record.scale in (E8M0, E4M3):
        weights["scale_dtype"] = str(record.scale_dtype)
    return {"targets": list(dict.fromkeys(targets)), "weights": weights, "format": spelling.packing}


def _divisor(factors: torch.Tensor) -> torch.Tensor:
    """The global scale of compressed-tensors. It is fp64 where no fp32 has the factor for its reciprocal."""
    if (factors == factors.flatten()[0]).all():
        factors = factors.flatten()[:1]
    narrow = factors.reciprocal()
    return narrow if torch.equal(narrow.reciprocal(), factors) else factors.double().reciprocal()


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    """On the CPU. safetensors takes no two views of one tensor."""
    return tensor.to("cpu", copy=True).contiguous()
