"""Reads from vLLM's quantization config how a layer's weight is stored, and whether we run that."""

from collections.abc import Callable
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.config.quantization import layer_target_spec_scope, user_activation_override
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.quantization.utils import quant_utils as keys

from moeyard.formats.numbers import FORMATS, HALF_FORMATS, variants_of
from moeyard.integrations.vllm.serving import Declined, Serving, decline_if
from moeyard.integrations.vllm.storage import Scheme

NOT_QUANTIZED = "the weights are not quantized"
_FORMATS = {
    keys.kMxfp4Static: "mxfp4",
    keys.kMxfp8Static: "mxfp8",
    keys.kFp8StaticChannelSym: "fp8_row",
    keys.kFp8Static128BlockSym: "fp8_block",
}
_ACTIVATIONS = {
    keys.kFp8DynamicTokenSym: "fp8_row",
    keys.kFp8Dynamic128Sym: "fp8_group",
    keys.kFp8DynamicTensorSym: "fp8_tensor",
}
# With these scale rules, our quantizer gives the values that vLLM's own would.
_ONLINE_RULES = {"mxfp4": "even", "mxfp8": "rceil", "fp8_row": "floor", "fp8_block": "floor"}
_FP8_BLOCK = [FORMATS["fp8_block"].block_rows, FORMATS["fp8_block"].block]
_MODELOPT_NVFP4 = Scheme("nvfp4", "other", global_scale_name="weight_scale_2", input_scale_name="input_scale")
_MODELOPT = {
    "NVFP4": _MODELOPT_NVFP4,
    "W4A16_NVFP4": _MODELOPT_NVFP4._replace(activations=None),  # older exports have input scales too
    "FP8": Scheme("fp8_row", "fp8_tensor", is_per_tensor=True, input_scale_name="input_scale"),
    "FP8_PER_CHANNEL_PER_TOKEN": Scheme("fp8_row", "fp8_row"),
}
_MODELOPT_PLAIN_LAYERS = ("vision_tower", "vision_model", "vit_large_projector")  # unless it lists each layer
# How compressed-tensors may store each format. Its "dense" has the values unrounded.
_FP8_STORAGE = ("mxfp8-quantized", "float-quantized", "naive-quantized")
_STORAGE = {
    "mxfp4": ("mxfp4-pack-quantized",),
    "nvfp4": ("nvfp4-pack-quantized",),
    "int4": ("pack-quantized",),
}
# These loaders bring weights as vLLM's own kernels hold them, not as a checkpoint does.
_KERNEL_LOADERS = ("ipc_cache", "modelexpress", "runai_streamer_sharded", "sharded_state", "tensorizer")
# These send whole layers through the loaders. Others may patch the parameters, which we have packed.
_LAYERWISE_TRANSFERS = ("ipc", "nccl", "nccl_m2n", "sharded_rdt")


def scheme_of(serving: Serving, config: Any, layer: Any, name: str) -> Scheme:
    stored, wanted = (None, None) if config is None else _stored_and_wanted(serving, config, layer, name)
    is_linear = isinstance(layer, LinearBase)
    decline_if(
        {
            NOT_QUANTIZED: is_linear and not (stored or wanted),
            f"we do not run it in {layer.params_dtype}": layer.params_dtype not in HALF_FORMATS,
        }
    )
    scheme = stored or wanted or Scheme(HALF_FORMATS[layer.params_dtype], None)
    columns = layer.input_size if is_linear else layer.moe_config.hidden_dim
    decline_if(
        {
            "the weights are quantized a second time": stored and wanted,
            f"rows of {columns} values end inside a block": stored and columns % scheme.record.column_step,
            # Its loader converts tensors only for layers with vLLM's own method for 16 bits.
            "the model runs transformers' code": not (stored or wanted)
            and serving.config.model_config.using_transformers_backend(),
        }
    )
    check_weights_can_be_packed(serving.config)
    return scheme._replace(batch_invariant=envs.VLLM_BATCH_INVARIANT)


def check_weights_can_be_packed(engine: Any) -> None:
    """Declines where the engine's config lets something else read or write a layer's parameters."""
    loader, offload = engine.load_config.load_format, engine.offload_config
    transfer = engine.weight_transfer_config and engine.weight_transfer_config.backend
    decline_if(
        {
            f"the load format is {loader}": loader in _KERNEL_LOADERS,
            f"weights are updated by {transfer}": transfer not in (None, *_LAYERWISE_TRANSFERS),
            "LoRA is on": engine.lora_config,
            "weights are offloaded": offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "VLLM_RELOAD_MODE is direct": envs.VLLM_RELOAD_MODE == "direct",
            "a monokernel reads the weights": engine.kernel_config.monokernel,
        }
    )


def _stored_and_wanted(
    serving: Serving, config: Any, layer: Any, name: str
) -> tuple[Scheme | None, Scheme | None]:
    """The checkpoint's quantization, and the one that the user asks for."""
    online = config if config.get_name() == "online" else config.online_quantization_config
    if online is not None:
        online.packed_modules_mapping = config.packed_modules_mapping
    stored = None
    if online is not config:
        if (read := _READERS.get(config.get_name())) is None:
            raise Declined(f"we do not run {config.get_name()} checkpoints")
        if stored := read(config, layer, name):
            stored = _with_users_activations(stored, serving, online, layer, name)
    return stored, None if online is None else _online(online, layer, name)


def _with_users_activations(stored: Scheme, serving: Serving, online: Any, layer: Any, name: str) -> Scheme:
    """`--quantization-config` can name other activations than the checkpoint does."""
    target = None
    if online is not None and online.args.targets is not None:
        target = online._resolve_targets_quant_method_metadata(name, type(layer))
    with layer_target_spec_scope(target and target[3]):
        key, is_named = user_activation_override(
            "linear" if isinstance(layer, LinearBase) else "moe", serving.config
        )
    return stored._replace(activations=_allowed_activations(key)) if is_named else stored


def _online(online: Any, layer: Any, name: str) -> Scheme | None:
    if (resolved := online.resolve_quant_method_cls(type(layer), name)) is None:
        return None
    source, text, pattern, spec, _ = resolved
    online.quantized_layers[name] = (source.value, text, pattern)  # vLLM logs these
    decline_if({"the inputs are rotated": spec.hadamard_size})
    scheme = _from_keys(spec.weight, spec.activation)
    return scheme._replace(online_rule=_ONLINE_RULES[scheme.format])


def _gpt_oss(config: Any, layer: Any, name: str) -> Scheme | None:
    return None if isinstance(layer, LinearBase) else Scheme("mxfp4", None)


def _fp8(config: Any, layer: Any, name: str) -> Scheme | None:
    """DeepSeek's own naming."""
    mode = config.ignored_layers_match_mode
    if keys.is_layer_skipped(name, config.ignored_layers, config.packed_modules_mapping, match_mode=mode):
        return None
    if not isinstance(layer, LinearBase):
        if config.store_dtype == "mxfp4":
            return Scheme("mxfp4", "other")
        decline_if({"VLLM_FP8_MOE_REQUANT is set": envs.VLLM_FP8_MOE_REQUANT == "mxfp4"})
    if (block := config.weight_block_size) is not None:
        model = get_current_vllm_config().model_config.hf_text_config
        has_own_blocks = getattr(model, "attention_projection_layout", None) == "fused_qkv"  # MiMo-V2
        decline_if(
            {
                f"we do not run fp8 blocks of {list(block)}": list(block) != _FP8_BLOCK,
                "the model cuts the blocks in its own way": has_own_blocks and name.endswith("qkv_proj"),
            }
        )
        return Scheme("fp8_block", "fp8_group", scale_name="weight_scale_inv")
    input_scale = "input_scale" if config.activation_scheme == "static" else None
    return Scheme("fp8_row", "fp8_tensor", is_per_tensor=True, input_scale_name=input_scale)


def _deepseek_v4(config: Any, layer: Any, name: str) -> Scheme | None:
    scheme = _fp8(config, layer, name)
    if scheme is None or isinstance(layer, LinearBase) or config.expert_dtype != "fp4":
        return scheme
    return _MODELOPT_NVFP4 if config.moe_quant_algo == "NVFP4" else Scheme("mxfp4", "other")


def _modelopt(config: Any, layer: Any, name: str) -> Scheme | None:
    if config.is_layer_excluded(name) or any(part in name for part in _MODELOPT_PLAIN_LAYERS):
        return None
    return _modelopt_scheme(config.quant_method, config, getattr(config, "weight_scale_encoding", None))


def _modelopt_mixed(config: Any, layer: Any, name: str) -> Scheme | None:
    if config.is_layer_excluded(name) or (algorithm := config._resolve_quant_algo(name)) is None:
        return None
    encoding = config._resolve_layer_field(name, "weight_scale_encoding")
    return _modelopt_scheme(algorithm, config.nvfp4_config, encoding)


def _modelopt_scheme(algorithm: str, config: Any, scale_encoding: str | None) -> Scheme:
    if (scheme := _MODELOPT.get(algorithm)) is None:
        raise Declined(f"we do not run ModelOpt's {algorithm}")
    if scheme.record.block and config.group_size != scheme.record.block:
        raise Declined(f"we do not run {scheme.format} in groups of {config.group_size}")
    decline_if({f"the scales are encoded as {scale_encoding}": scale_encoding})
    return scheme


def _quark(config: Any, layer: Any, name: str) -> Scheme | None:
    weight, activations, _ = config.get_quant_method_target(name, type(layer))
    if weight is None:
        return None
    decline_if(
        {
            "the inputs are rotated": config._input_rotation_size(name),
            "a scale covers several rows": config._scale_block_rows(name, type(layer)) != 1,
            "we do not run Quark's fp8": _FORMATS.get(weight) in ("fp8_row", "fp8_block"),
        }
    )
    return _from_keys(weight, activations)


def _compressed_tensors(config: Any, layer: Any, name: str) -> Scheme | None:
    decline_if({"the checkpoint has transforms": config.transform_config})
    names = [name]
    if not isinstance(layer, LinearBase):
        config._add_fused_moe_to_target_scheme_map()
        projections = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
        names = [f"{name}.0.{projection}" for projection in projections]
    stored, *others = (config.get_scheme_dict(layer, each) for each in names)
    decline_if({"an expert's matrices differ in format": any(other != stored for other in others)})
    if not stored or (weight := stored.get("weights")) is None:
        return None
    decline_if({"the outputs are quantized": stored.get("output_activations")})
    scheme, inputs = _compressed_weights(config, weight), stored.get("input_activations")
    storage, format = stored["format"], scheme.record.name
    decline_if(
        {
            f"we do not read {format} stored as {storage}": storage not in _STORAGE.get(format, _FP8_STORAGE),
            "we do not run int4 with quantized activations": format == "int4" and inputs,
        }
    )
    if not inputs:
        return scheme
    scheme = scheme._replace(activations=_compressed_activations(inputs))
    if format == "nvfp4" and config._is_nvfp4_format(inputs):
        return scheme._replace(input_scale_name="input_global_scale")
    if inputs.dynamic is True:
        return scheme
    if (format, scheme.activations) != ("fp8_row", "fp8_tensor"):
        raise Declined("the activations have stored scales")
    return scheme._replace(input_scale_name="input_scale")


def _compressed_weights(config: Any, weight: Any) -> Scheme:
    packed = Scheme("mxfp4", None, data_name="weight_packed")
    if config._is_mxfp4(weight) and weight.scale_dtype in (None, torch.uint8):
        return packed
    if config._is_mxfp8(weight):
        return Scheme("mxfp8", None)
    if config._is_nvfp4_format(weight):
        return packed._replace(
            format="nvfp4", global_scale_name="weight_global_scale", global_scale_divides=True
        )
    if _is_fp8(weight, "channel") or _is_fp8(weight, "tensor"):
        return Scheme("fp8_row", None, is_per_tensor=weight.strategy == "tensor")
    if _is_fp8(weight, "block"):
        block = list(weight.block_structure)
        decline_if({f"we do not run fp8 blocks of {block}": block != _FP8_BLOCK})
        return Scheme("fp8_block", None)
    if (weight.type, weight.num_bits, weight.strategy) == ("int", 4, "group"):
        return packed._replace(format=_int4_key(weight))
    raise Declined(f"we do not run {weight.type}{weight.num_bits} weights with {weight.strategy} scales")


def _int4_key(weight: Any) -> str:
    """The scales have the dtype in which the model was saved, whatever the engine runs in."""
    decline_if(
        {
            "we do not run int4 with zero points": not weight.symmetric,
            "we do not run int4 with reordered groups": weight.actorder == "group",
        }
    )
    model = get_current_vllm_config().model_config
    dtype = weight.scale_dtype or model.hf_text_config.dtype or model.hf_config.dtype or model.dtype
    for each in variants_of("int4"):
        if (each.scale_dtype, each.block) == (dtype, weight.group_size):
            return each.key
    raise Declined(f"we do not run int4 with {dtype} scales for groups of {weight.group_size}")


def _compressed_activations(inputs: Any) -> str:
    if _is_fp8(inputs, "group") and inputs.group_size == FORMATS["fp8_group"].block:
        return "fp8_group"
    return "fp8_row" if _is_fp8(inputs, "token") else "fp8_tensor" if _is_fp8(inputs, "tensor") else "other"


def _is_fp8(arguments: Any, strategy: str) -> bool:
    found = arguments.type, arguments.num_bits, arguments.strategy, arguments.symmetric
    return found == ("float", 8, strategy, True)


def _from_keys(weight: Any, activations: Any) -> Scheme:
    decline_if({f"we do not run weights in {weight}": weight not in _FORMATS})
    return Scheme(_FORMATS[weight], _allowed_activations(activations))


def _allowed_activations(key: Any) -> str | None:
    if key is None:
        return None
    decline_if({"the activations have stored scales": key.scale.static})
    return _ACTIVATIONS.get(key, "other")


_READERS: dict[str, Callable[[Any, Any, str], Scheme | None]] = {
    "gpt_oss_mxfp4": _gpt_oss,
    "compressed-tensors": _compressed_tensors,
    "quark": _quark,
    "fp8": _fp8,
    "deepseek_v4_fp8": _deepseek_v4,
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "modelopt_mixed": _modelopt_mixed,
}
