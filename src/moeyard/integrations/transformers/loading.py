"""`load`: a model built empty, and then filled from its checkpoint one tensor at a time."""

import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from moeyard.checkpoints.contents import contents_of, some_of
from moeyard.checkpoints.experts import ExpertWeights, StoredLayer, interleaved
from moeyard.checkpoints.files import Checkpoint
from moeyard.checkpoints.hub import open_checkpoint
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.checkpoints.matrices import StoredTensor
from moeyard.checkpoints.rounding import MX_FORMATS, Rounding, RoundingError, values_of
from moeyard.ep.api import ExpertParallel
from moeyard.ep.config import EPConfig
from moeyard.formats.tensor import QuantizedTensor
from moeyard.integrations.transformers.attention import PagedAttention
from moeyard.integrations.transformers.matching import HEAD, Match, generation_config_of, match
from moeyard.integrations.transformers.modules import PackedExperts, PackedLinear, Sharding
from moeyard.integrations.transformers.patching import check_can_pack, check_options, mla_modules
from moeyard.integrations.transformers.saving import teach_to_save
from moeyard.moe.layer import MoE
from moeyard.runtime.checks import HALF_DTYPES, check_choice
from moeyard.runtime.device import resolve_device

TOKENS_PER_DISPATCH = 256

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
    where, checkpoint = resolve_device(device), open_checkpoint(id_or_folder)
    check_options(checkpoint.family, experts, kv_cache)
    contents = contents_of(checkpoint)
    matched = match(checkpoint, contents, dtype)
    model, loader = matched.model, _Loader(checkpoint, matched.model, experts, where, dtype)
    model.generation_config = generation_config_of(checkpoint)
    attentions = mla_modules(model, checkpoint.family)
    for sentence in contents.unapplied:
        warnings.warn(sentence, stacklevel=2)
    if matched.unused:
        warnings.warn(f"the model has no place for these tensors: {some_of(matched.unused)}", stacklevel=2)
    with torch.no_grad():
        loader.fill(matched, group, progress or (lambda done, total: None))
    for module in attentions:
        module.forward = PagedAttention(module, kv_cache)
    for module in model.modules():
        if isinstance(module, MoE):
            module.batch_invariant = batch_invariant
    teach_to_save(model)
    if loader.conversion.squared_norm:
        warnings.warn(
            f"quantized experts were converted to {experts}, "
            f"with a relative L2 error of {loader.conversion.relative:.2%}",
            stacklevel=2,
        )
    return model.eval().requires_grad_(False)


@dataclass
class _Loader:
    checkpoint: Checkpoint
    model: Any
    format: str | None
    device: torch.device
    dtype: torch.dtype
    conversion: RoundingError = field(default_factory=RoundingError)

    def fill(self, matched: Match, group: dist.ProcessGroup | None, progress: Progress) -> None:
        modules = {name: self.model.get_submodule(name) for name in matched.experts}
        formats = {
            name: self._format_for(name, modules[name], source, is_sharded=group is not None)
            for name, source in matched.experts.items()
        }
        sharding = (
            None if group is None or not modules else self._sharding(group, next(iter(modules.values())))
        )
        for name, stored in matched.tensors.items():
            self._fill_one(name, stored)
        if HEAD not in matched.tensors:
            self.model.lm_head.weight = self.model.get_input_embeddings().weight
        for done, (name, source) in enumerate(matched.experts.items()):
            progress(done, len(modules))
            weights = self._own_experts(source, formats[name], sharding)
            if formats[name] is None:
                self._fill_plain_experts(modules[name], weights)
            else:
                family, is_first = self.checkpoint.family, done == 0
                packed = PackedExperts(modules[name], weights, family, sharding, is_first=is_first)
                self.model.set_submodule(name, packed)
        # Its frequencies are computed from the config, and are in no checkpoint.
        body = self.model.base_model
        body.rotary_emb = type(body.rotary_emb)(config=self.model.config).to(self.device)

    def _format_for(self, name: str, module: Any, source: StoredLayer, *, is_sharded: bool) -> str | None:
        """None leaves the experts with transformers."""
        stored = source.stored_format()
        if format := self.format or (stored if stored in MX_FORMATS else None):
            check_can_pack(name, module, self.model.config, self.checkpoint.family)
        elif stored != "float":
            raise self._needs_a_format(f"{stored} experts in {source.block}")
        elif is_sharded:
            raise self._needs_a_format("16-bit experts to shard")
        elif source.has_biases and not hasattr(module, "down_proj_bias"):
            raise self._needs_a_format("experts with biases, for which transformers has no place")
        return format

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

    def _own_experts(
        self, source: StoredLayer, format: str | None, sharding: Sharding | None
    ) -> ExpertWeights:
        rank, world = (0, 1) if sharding is None else (sharding.ep.rank, sharding.ep.world)
        own = range(rank * source.experts // world, (rank + 1) * source.experts // world)
        error = None if source.stored_format() == "float" else self.conversion
        return source.read_stack(own, Rounding(format) if format else None, self.device, error)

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

    def _fill_one(self, name: str, stored: StoredTensor) -> None:
        value = stored.read()
        if stored.format not in ("float", *MX_FORMATS):
            if self.format is None:
                raise self._needs_a_format(f"{stored.format} weights")
            value = values_of(value)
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
        empty = getattr(owner, attribute)
        value = values_of(value).to(self.device, self._dtype_of(name, empty))
        setattr(
            owner, attribute, torch.nn.Parameter(value) if isinstance(empty, torch.nn.Parameter) else value
        )

    def _dtype_of(self, name: str, empty: torch.Tensor) -> torch.dtype:
        """As from_pretrained would have it."""
        kept = list(self.model._keep_in_fp32_modules_strict or ())
        if self.dtype == torch.float16:
            kept += self.model._keep_in_fp32_modules or ()
        return torch.float32 if any(part in name for part in kept) else empty.dtype

    def _needs_a_format(self, what: str) -> CheckpointError:
        cause = f"it has {what}, converted only on request; name a format for the experts, such as mxfp8"
        return CheckpointError(self.checkpoint.folder, cause)
