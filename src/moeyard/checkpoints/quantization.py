"""What a config's quantization settings ask for, and whether we run it. No file is read here.

Each method's reader takes the settings that it knows. Whatever is left over is reported as not applied.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from moeyard.checkpoints.encodings import ENCODINGS, FP8_BLOCK
from moeyard.formats.numbers import FORMATS, MX_BLOCK

E5M2_FORMAT = "mxfp8-e5m2-quantized"  # compressed-tensors has no name for it, and so refuses ours

_NVFP4_BLOCK = 16
_MODELOPT_FORMATS = {
    "fp8": "fp8_tensor",
    "fp8_per_channel_per_token": "fp8_row",
    "fp8_pb_wo": "fp8_block",
    "w4a16_nvfp4": "nvfp4",
}
_QUARK_NVFP4 = "nvfp4 as Quark stores it"
# They list the layers that are quantized, which the tensors show too.
_LAYER_LISTS = ("modules_to_not_convert", "modules_to_convert", "ignored_layers", "ignore", "exclude")
# Quark's algorithms that change the stored weights only.
_OFFLINE_ALGORITHMS = ("awq", "gptq", "gptaq", "qronos", "smooth", "smoothquant", "autosmoothquant")


@dataclass(frozen=True)
class Quantization:
    formats: frozenset[str] = frozenset()  # of the weights, named as in ENCODINGS
    refusal: str | None = None  # why we cannot run these weights
    unapplied: tuple[str, ...] = ()  # settings that quantize activations or the cache, and unknown ones
    int4_groups: frozenset[int] = frozenset()  # the elements that share a scale; 0 for a whole row


def quantization_of(settings: Mapping[str, Any] | None) -> Quantization:
    """Judges the `quantization_config` of a model's config. It never raises."""
    if not settings:
        return Quantization()
    unapplied: list[str] = []
    try:
        with _Section(settings, "", unapplied) as section:
            found = [_readable(format).partition("/") for format in _formats_of(section)]
    except _Refused as refusal:
        return Quantization(refusal=str(refusal))
    groups = frozenset(int(group) for _, _, group in found if group)
    return Quantization(frozenset(name for name, _, _ in found), None, tuple(unapplied), groups)


class _Refused(Exception):
    pass


class _Section:
    """One JSON object of the settings. On leaving it, the keys that were not taken count as unapplied."""

    def __init__(self, content: object, path: str, unapplied: list[str]) -> None:
        if not isinstance(content, Mapping):
            raise _Refused(f"{path[:-1] or 'quantization_config'} is {content!r:.60}; expected an object")
        self._left, self._path, self._unapplied = dict(content), path, unapplied

    def __enter__(self) -> "_Section":
        return self

    def __exit__(self, *exception: object) -> None:
        self._unapplied += [f"{self._path}{key}" for key, value in self._left.items() if value]

    def take(self, key: str, default: Any = None) -> Any:
        value = self._left.pop(key, None)
        return default if value is None else value

    def skip(self, *keys: str) -> None:
        """For settings that change no value, or that the tensors show."""
        for key in keys:
            self.take(key)

    def refuse(self, key: str, meaning: str) -> None:
        if self.take(key):
            raise _Refused(f"{meaning} ({self._path}{key}), which is not supported")

    def expect(self, key: str, *accepted: object) -> None:
        if (value := self.take(key)) not in (None, *accepted):
            raise _Refused(f"{self._path}{key} is {value!r:.60}; expected {' or '.join(map(repr, accepted))}")

    def section(self, key: str) -> "_Section":
        return _Section(self.take(key) or {}, f"{self._path}{key}.", self._unapplied)

    @property
    def left(self) -> list[str]:
        return list(self._left)

    def holds(self, key: str, kind: type) -> bool:
        return isinstance(self._left.get(key), kind) and bool(self._left[key])


def _readable(format: str) -> str:
    """We read INT4 only in the packing of compressed-tensors, whose reader gives it as "int4/GROUP"."""
    known = dict.fromkeys(encoding.name for encoding in ENCODINGS if encoding.record)
    if format == "int4":
        raise _Refused("its weights are int4, but not in the pack-quantized format of compressed-tensors")
    if format not in known and not re.fullmatch(r"int4/\d+", format):
        raise _Refused(f"its weights are {format}; expected one of {', '.join(known)}")
    return format


def _formats_of(settings: _Section) -> Iterator[str]:
    for key in ("transform_config", "rotation_config", "spinquant_config", "hadamard_config"):
        settings.refuse(key, "its weights are rotated")
    settings.skip(*_LAYER_LISTS, "version", "packed_modules_mapping")
    implied = "modelopt" if settings.holds("quant_algo", str) else None
    method = settings.take("quant_method", implied)
    if not isinstance(method, str) or method.lower() not in _METHODS:
        raise _Refused(f"its quant_method is {method!r:.60}; expected one of {', '.join(_METHODS)}")
    return _METHODS[method.lower()](settings)


def _format_name(element: str, block: object, *, e8m0: bool = True) -> str:
    """`block` is what shares a scale: "tensor", "row", so many elements of a row, or [rows, columns]."""
    element = element.removesuffix(".0")  # some writers give the bits as 4.0
    if isinstance(block, list | tuple) and len(block) == 2:
        block = block[1] if block[0] == 1 else (*block,)
    if element in ("fp4", "fp8") and block == MX_BLOCK and e8m0:
        return f"mx{element}"
    if (element, block) == ("fp4", _NVFP4_BLOCK):
        return "nvfp4"
    if element == "fp8" and block in ("tensor", "row"):
        return f"fp8_{block}"
    if (element, block) == ("fp8", (FP8_BLOCK, FP8_BLOCK)):
        return "fp8_block"
    if (element, block) == ("fp8", FP8_BLOCK):
        return "fp8_group"
    return element if element.startswith(("int", "uint")) else f"{element} in blocks of {block}"


def _gpt_oss(settings: _Section) -> Iterator[str]:
    settings.skip("dequantize")
    yield "mxfp4"


def _deepseek(settings: _Section, usual_block: object = "tensor") -> Iterator[str]:
    settings.skip("dequantize", "fmt", "scale_fmt")
    yield _format_name("fp8", settings.take("weight_block_size", usual_block))
    if (experts := settings.take("expert_dtype", "fp8")) != "fp8":
        yield _format_name(str(experts), MX_BLOCK)


def _fbgemm(settings: _Section) -> Iterator[str]:
    yield "fp8_row"


def _modelopt(settings: _Section) -> Iterator[str]:
    settings.skip("producer", "config_groups", "exclude_modules", "group_size")
    algorithm = str(settings.take("quant_algo")).lower()
    if algorithm == "mixed_precision":
        with settings.section("quantized_layers") as layers:
            for name in layers.left:
                with layers.section(name) as layer:
                    yield from _modelopt(layer)
    else:
        yield _MODELOPT_FORMATS.get(algorithm, algorithm)
    settings.refuse("pre_quant_scale", "its activations need a scale for each channel")
    settings.refuse("has_zero_point", "its weights are asymmetric")


def _auto_round(settings: _Section) -> Iterator[str]:
    settings.skip("sym", "packing_format", "autoround_version")
    kind, bits = str(settings.take("data_type", "int")), settings.take("bits")
    element = f"{'fp' if 'fp' in kind else 'int'}{bits}"
    yield _format_name(element, settings.take("group_size"), e8m0=kind.startswith("mx"))


def _compressed_tensors(settings: _Section) -> Iterator[str]:
    with settings.section("sparsity_config") as sparsity:
        sparsity.expect("format", "dense")
        sparsity.skip(*sparsity.left)
    settings.refuse("moe_sparsity_config", "its experts are pruned")
    settings.skip("quantization_status", "global_compression_ratio")
    packing = settings.take("format")
    with settings.section("config_groups") as groups:
        for name in groups.left:
            if groups.holds(name, list):  # the name is that of a preset, and the list has its layers
                groups.skip(name)
                yield from _preset_formats(str(name), packing)
                continue
            with groups.section(name) as group:
                group.skip("targets")
                own_packing = group.take("format", packing)
                with group.section("weights") as weights:
                    if weights.left:
                        yield _compressed_weights(weights, own_packing)
                    weights.expect("symmetric", True)
                    weights.expect("actorder", False, "weight", "static")
                    weights.refuse("sub_block_structure", "its scales have two levels")


def _preset_formats(preset: str, packing: object) -> list[str]:
    names = {"fp8": "fp8_tensor", "fp8_dynamic": "fp8_row", "mxfp4xfp8": "mxfp4"}
    names |= dict.fromkeys(("w4", "w4a8", "w4afp8"), _packed_int4(128, packing))
    names |= {"w8": "int8", "w8a8": "int8"}
    name = preset.lower().removesuffix("a16")  # which tells of the activations
    return [] if name == "unquantized" else [names.get(name, name)]


def _packed_int4(block: object, packing: object) -> str:
    if packing not in (None, "pack-quantized"):
        return f"int4 stored as {packing}"
    if block == "row" or (isinstance(block, int) and block > 0 and block % FORMATS["int4"].column_step == 0):
        return f"int4/{0 if block == 'row' else block}"
    return f"int4 in blocks of {block}"


def _compressed_weights(weights: _Section, packing: object) -> str:
    kind = weights.take("type", "int")
    element = f"{'fp' if kind == 'float' else kind}{weights.take('num_bits', 8)}"
    block = weights.take("block_structure") or weights.take("group_size")
    strategy = weights.take("strategy")
    if strategy in ("tensor", "channel") or block in (None, -1):
        block = "row" if strategy == "channel" or block == -1 else "tensor"
    e8m0 = weights.take("scale_dtype", "torch.uint8") in ("torch.uint8", "torch.float8_e8m0fnu")
    weights.skip("group_size", "dynamic", "observer", "observer_kwargs", "zp_dtype")
    name = _format_name(element, block, e8m0=e8m0)
    if name == "int4":
        return _packed_int4(block, packing)
    return f"{name}_e5m2" if packing == E5M2_FORMAT else name


def _quark(settings: _Section) -> Iterator[str]:
    for key in ("algo_config", "pre_quant_opt_config"):
        steps = settings.take(key) or []
        for step in steps if isinstance(steps, list) else [steps]:
            _check_algorithm(key, step)
    with settings.section("export") as export:
        export.expect("weight_format", "real_quantized")
        export.skip("pack_method", "kv_cache_group", "min_kv_scale")  # for integers, and for the cache
        export.refuse("weight_merge_groups", "its matrices are merged")
    settings.skip(
        "quant_mode", "log_severity_level", "keep_prequantized_layers", "sync_moe_expert_input_amax"
    )
    yield from _quark_layer(settings, "global_quant_config")
    for key in ("layer_quant_config", "layer_type_quant_config"):
        with settings.section(key) as layers:
            for pattern in layers.left:
                yield from _quark_layer(layers, pattern)


def _check_algorithm(key: str, step: Any) -> None:
    name = step.get("name") if isinstance(step, Mapping) else step
    if name in ("rotation", "quarot"):
        raise _Refused(f"its weights are rotated ({key}), which is not supported")
    if name not in _OFFLINE_ALGORITHMS:
        raise _Refused(f"{key} has the algorithm {name!r:.60}; expected {', '.join(_OFFLINE_ALGORITHMS)}")


def _quark_layer(owner: _Section, key: str) -> Iterator[str]:
    with owner.section(key) as layer:
        layer.skip("target_device")
        layer.refuse("bias", "its biases are quantized")
        if layer.holds("weight", list):  # two stages, in which the second quantizes the first one's scales
            stages = layer.take("weight")
            is_fp4 = isinstance(stages[0], Mapping) and stages[0].get("dtype") == "fp4"
            yield _QUARK_NVFP4 if is_fp4 else "quantized in several stages"
        with layer.section("weight") as weight:
            if (dtype := weight.take("dtype")) not in (None, "bfloat16", "float16"):
                yield _quark_weight(weight, str(dtype))
            weight.skip("is_dynamic", "symmetric", "scale_type", "observer_cls", "max_input_numel")
            weight.skip("round_method", "scale_calculation_mode", "enable_buffer_reuse")


def _quark_weight(weight: _Section, dtype: str) -> str:
    element = str(weight.take("mx_element_dtype", dtype))
    scheme, axis = weight.take("qscheme"), weight.take("ch_axis")
    block = weight.take("block_size") or weight.take("group_size")
    if scheme in ("per_tensor", "per_channel"):
        block = "tensor" if scheme == "per_tensor" else "row" if axis in (None, 0) else "a column"
    elif scheme == "per_group" and axis not in (None, -1, 1):
        block = f"{block} rows"
    e8m0 = weight.take("scale_format", "e8m0") == "e8m0"
    name = _format_name("fp8" if element.startswith("fp8_") else element, block, e8m0=e8m0)
    if name == "nvfp4":
        return _QUARK_NVFP4
    return "mxfp8_e5m2" if (name, element) == ("mxfp8", "fp8_e5m2") else name


_METHODS: dict[str, Callable[[_Section], Iterator[str]]] = {
    "auto-round": _auto_round,
    "compressed-tensors": _compressed_tensors,
    "fbgemm_fp8": _fbgemm,
    "fp8": _deepseek,
    "modelopt": _modelopt,
    "mxfp4": _gpt_oss,
    "mxfp8": lambda settings: _deepseek(settings, MX_BLOCK),
    "quark": _quark,
}
