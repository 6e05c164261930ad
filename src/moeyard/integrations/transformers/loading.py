"""`load`: a model built empty, and then filled from its checkpoint one tensor at a time."""

import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
import transformers

from moeyard.checkpoints.experts import (
    WEIGHT_FORMATS,
    ExpertWeights,
    StoredLayer,
    interleaved,
    other_names,
    read_other,
    stored_layers,
)
from moeyard.checkpoints.families import language_config
from moeyard.checkpoints.files import CONFIG, Checkpoint, CheckpointError, read_json
from moeyard.checkpoints.hub import open_checkpoint
from moeyard.checkpoints.matrices import RoundingError, ScaledFp8, data_name, values_of
from moeyard.ep.api import ExpertParallel
from moeyard.ep.config import EPConfig
from moeyard.formats.tensor import QuantizedTensor
from moeyard.integrations.transformers.attention import PagedAttention
from moeyard.integrations.transformers.modules import PackedExperts, PackedLinear, Sharding
from moeyard.integrations.transformers.patching import check_options, experts_modules, mla_modules
from moeyard.moe.layer import MoE
from moeyard.runtime.checks import HALF_DTYPES, check_choice
from moeyard.runtime.device import resolve_device

TOKENS_PER_DISPATCH = 256
GENERATION_CONFIG = "generation_config.json"

Progress = Callable[[int, int], object]


def load(
    id_or_folder: str | os.PathLike[str],
    *,
    experts: str | None = None,
    group: dist.ProcessGroup | None = None,
    kv_cache: str | None = None,
    device: torch.device | str | None = None,
    dtype: torch.dtype = torch.bfloat16,
    batch_invariant: bool = False,
    progress: Progress | None = None,
) -> Any:
    """A patched causal language model, from safetensors alone. No code of the checkpoint's is run.

    MX weights are packed bit for bit. Other experts are rounded only if `experts` names a format: without
    it 16-bit ones stay with transformers, and block-scaled fp8 is refused. With `group` this rank holds
    only its share of the experts; loading and every forward pass are then collective.
    `batch_invariant` is passed to each `MoE`, whose rows then do not depend on the other ranks' batches.
    """
    check_choice("dtype", dtype, HALF_DTYPES)
    checkpoint = open_checkpoint(id_or_folder)
    check_options(checkpoint.family, experts, kv_cache)
    loader = _Loader(checkpoint, _empty_model(checkpoint, dtype), experts, resolve_device(device), dtype)
    attentions = mla_modules(loader.model, checkpoint.family)
    with torch.no_grad():
        loader.fill(group, progress or (lambda done, total: None))
    for module in attentions:
        module.forward = PagedAttention(module, kv_cache)
    for module in loader.model.modules():
        if isinstance(module, MoE):
            module.batch_invariant = batch_invariant
    if loader.conversion.squared_norm:
        warnings.warn(
            f"quantized experts were converted to {experts}, "
            f"with a relative L2 error of {loader.conversion.relative:.2%}",
            stacklevel=2,
        )
    return loader.model.eval().requires_grad_(False)


def _empty_model(checkpoint: Checkpoint, dtype: torch.dtype) -> Any:
    settings = dict(language_config(checkpoint.config))
    for key in ("quantization_config", "auto_map"):
        settings.pop(key, None)
    path = checkpoint.folder / CONFIG
    try:
        config = transformers.AutoConfig.for_model(**settings)
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=False
            )
        if (path := checkpoint.folder / GENERATION_CONFIG).exists():
            model.generation_config = transformers.GenerationConfig.from_dict(read_json(path))
    except CheckpointError:
        raise
    except Exception as error:  # a bad value may fail anywhere in transformers
        cause = " ".join(str(error).split())
        if isinstance(error, KeyError):  # which gives only the name that it looked up
            keys = [key for key, value in settings.items() if (value,) == error.args]
            cause = f"it does not know the {keys[0] if keys else 'name'} {cause}"
        raise CheckpointError(path, f"transformers refuses it: {cause}") from error
    model.config.name_or_path = model.name_or_path = str(checkpoint.folder)
    return model


@dataclass
class _Loader:
    checkpoint: Checkpoint
    model: Any
    format: str | None
    device: torch.device
    dtype: torch.dtype
    conversion: RoundingError = field(default_factory=RoundingError)

    def fill(self, group: dist.ProcessGroup | None, progress: Progress) -> None:
        modules = experts_modules(self.model, self.checkpoint.family)
        layers = stored_layers(self.checkpoint)
        sources = {name: self._source_of(name, module, layers) for name, module in modules.items()}
        sharding = (
            None if group is None or not modules else self._sharding(group, next(iter(modules.values())))
        )
        self._fill_others(tuple(f"{name}." for name in modules))
        for done, (name, module) in enumerate(modules.items()):
            progress(done, len(modules))
            self._fill_experts(name, module, sources[name], sharding, is_first=done == 0)
        # Its frequencies are computed from the config, and are in no checkpoint.
        body = self.model.base_model
        body.rotary_emb = type(body.rotary_emb)(config=self.model.config).to(self.device)

    def _source_of(self, name: str, module: Any, layers: dict[int, StoredLayer]) -> StoredLayer:
        number = int(re.findall(r"\d+", name)[0])
        stored = layers[number].experts if number in layers else 0
        if stored != module.num_experts:
            cause = f"layer {number} has {stored} experts, but {CONFIG} says {module.num_experts}"
            raise CheckpointError(self.checkpoint.folder, cause)
        return layers[number]

    def _sharding(self, group: dist.ProcessGroup, module: Any) -> Sharding:
        config = EPConfig(
            hidden=self.model.config.hidden_size,
            num_experts=module.num_experts,
            top_k=self.model.config.num_experts_per_tok,
            max_tokens=TOKENS_PER_DISPATCH,
            dtype=self.dtype,
            layout="sorted",  # combine then rounds as one rank's weighted sum does
        )
        return Sharding(ExpertParallel(config, group, device=self.device), group)

    def _fill_experts(
        self, name: str, module: Any, source: StoredLayer, sharding: Sharding | None, *, is_first: bool
    ) -> None:
        rank, world = (0, 1) if sharding is None else (sharding.ep.rank, sharding.ep.world)
        own = range(rank * source.experts // world, (rank + 1) * source.experts // world)
        stored = source.stored_format(own.start)
        format = self.format or (stored if stored in WEIGHT_FORMATS else None)
        if format is None and (stored != "float" or sharding is not None):
            raise self._needs_a_format(
                "fp8 experts without MX scales" if stored == "fp8" else "16-bit experts to shard"
            )
        weights = source.read_stack(own, format, self.device, None if stored == "float" else self.conversion)
        down = module.down_proj.mT if self.checkpoint.family.transposed else module.down_proj
        if weights.down.shape[1:] != down.shape[1:]:
            sizes = f"{list(weights.down.shape[1:])}, but {CONFIG} says {list(down.shape[1:])}"
            raise CheckpointError(self.checkpoint.folder, f"the experts of {source.block} are {sizes}")
        if weights.down_bias is None and hasattr(module, "down_proj_bias"):
            raise self.checkpoint.fault(f"{source.block}.experts.down_proj_bias", "is missing")
        if format is None:
            self._fill_plain_experts(module, weights)
        else:
            packed = PackedExperts(module, weights, self.checkpoint.family, sharding, is_first=is_first)
            self.model.set_submodule(name, packed)

    def _fill_plain_experts(self, module: Any, weights: ExpertWeights) -> None:
        family = self.checkpoint.family
        for name, value in (
            ("gate_up_proj", weights.gate_up),
            ("down_proj", weights.down),
            ("gate_up_proj_bias", weights.gate_up_bias),
            ("down_proj_bias", weights.down_bias),
        ):
            if isinstance(value, torch.Tensor):
                if family.interleaved and name.startswith("gate_up"):
                    value = interleaved(value)
                value = value.mT if family.transposed and value.dim() == 3 else value
                setattr(module, name, torch.nn.Parameter(value.to(self.dtype).contiguous()))

    def _fill_others(self, experts_prefixes: tuple[str, ...]) -> None:
        stored_names = {self._own_name(name): name for name in other_names(self.checkpoint)}
        tied = self.model.config.tie_word_embeddings and "lm_head.weight" not in stored_names
        wanted = {
            name: empty
            for name, empty in self.model.state_dict().items()
            if not name.startswith(experts_prefixes) and not (tied and name == "lm_head.weight")
        }
        for name in wanted:
            if name not in stored_names:
                raise self.checkpoint.fault(name, "is missing")
        for name, empty in wanted.items():
            self._fill_one(name, stored_names[name], empty)
        if tied:
            self.model.lm_head.weight = self.model.get_input_embeddings().weight
        # Layers past the last one predict further tokens, which transformers does not do.
        within = tuple(f"model.layers.{number}." for number in range(self.model.config.num_hidden_layers))
        unused = [name for name in stored_names if name.startswith(within) and name not in wanted]
        if unused := [name for name in unused if not name.endswith(".inv_freq")]:
            warnings.warn(
                f"the model has no place for {len(unused)} tensors, such as {unused[0]!r}", stacklevel=4
            )

    def _fill_one(self, name: str, stored_name: str, empty: torch.Tensor) -> None:
        value = read_other(self.checkpoint, stored_name)
        if isinstance(value, ScaledFp8):
            if self.format is None:
                raise self._needs_a_format("fp8 weights without MX scales")
            value = value.dequantize()
        if value.shape != empty.shape:
            cause = f"holds shape {list(value.shape)}, but {CONFIG} needs {list(empty.shape)}"
            raise self.checkpoint.fault(
                data_name(self.checkpoint, stored_name.removesuffix(".weight")), cause
            )
        path, _, attribute = name.rpartition(".")
        owner = self.model.get_submodule(path)
        # Decoding takes kv_b_proj apart, so it alone of the linear layers must be plain.
        if (
            isinstance(value, QuantizedTensor)
            and type(owner) is torch.nn.Linear
            and not path.endswith("kv_b_proj")
        ):
            self.model.set_submodule(path, PackedLinear(owner, value.to(self.device)))
            return
        value = values_of(value).to(self.device, self._dtype_of(name, empty))
        is_parameter = isinstance(getattr(owner, attribute), torch.nn.Parameter)
        setattr(owner, attribute, torch.nn.Parameter(value) if is_parameter else value)

    def _dtype_of(self, name: str, empty: torch.Tensor) -> torch.dtype:
        """As from_pretrained would have it."""
        kept = list(self.model._keep_in_fp32_modules_strict or ())
        if self.dtype == torch.float16:
            kept += self.model._keep_in_fp32_modules or ()
        return torch.float32 if any(part in name for part in kept) else empty.dtype

    def _own_name(self, stored_name: str) -> str:
        name = stored_name.replace("language_model.", "", 1)
        for old, new in self.checkpoint.family.renames:
            name = name.replace(old, new)
        return name

    def _needs_a_format(self, what: str) -> CheckpointError:
        cause = f"it has {what}, converted only on request; name a format for the experts, such as mxfp8"
        return CheckpointError(self.checkpoint.folder, cause)
