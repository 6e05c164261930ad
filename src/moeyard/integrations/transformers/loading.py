"""`load`: a model built empty, and then filled from its checkpoint one tensor at a time."""

import functools
import os
import re
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist

from moeyard.checkpoints.contents import some_of
from moeyard.checkpoints.experts import ExpertWeights, StoredLayer
from moeyard.checkpoints.files import Checkpoint
from moeyard.checkpoints.hub import open_checkpoint
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.checkpoints.matrices import StoredTensor
from moeyard.checkpoints.rounding import MX_FORMATS, Rounding, RoundingError, size_step, values_of
from moeyard.ep.api import ExpertParallel
from moeyard.ep.config import EPConfig
from moeyard.formats.numbers import HALF_FORMATS, Format
from moeyard.integrations.transformers import building
from moeyard.integrations.transformers.ambient import default_modes
from moeyard.integrations.transformers.attention import PagedAttention
from moeyard.integrations.transformers.interface import Layout, activations_of, check_unchanged, sizes_of
from moeyard.integrations.transformers.matching import Match, match
from moeyard.integrations.transformers.modules import (
    AbsorbedLinear,
    ExpandingLinear,
    GroupedLinear,
    PackedExperts,
    PackedLinear,
    Sharding,
)
from moeyard.integrations.transformers.patching import (
    check_activations,
    check_cache,
    check_options,
    check_sizes,
    mla_modules,
)
from moeyard.integrations.transformers.saving import teach_to_save
from moeyard.integrations.transformers.sparse_patching import replace_forwards, sparse_forwards
from moeyard.runtime.checks import HALF_DTYPES, check_choice
from moeyard.runtime.device import resolve_device

TOKENS_PER_DISPATCH = 256

Progress = Callable[[int, int], object]


@default_modes()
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
    rule: str | None = None,
    activation_format: str | None = None,
    multimodal: bool = False,
    indexer: str | None = "fp8",
) -> Any:
    """A patched causal language model, from safetensors alone. No code of the checkpoint's is run.

    Quantized weights are packed bit for bit, and 16-bit experts stay with transformers, unless `experts`
    names a format for the experts. `rule` is that of `quantize`, for an MX format. `activation_format`
    quantizes what goes into each packed weight. `multimodal` keeps the model around the language model.
    With `group` this rank holds only its share of the experts; loading and every forward pass are then
    collective. `batch_invariant` is passed to each `MoE`, whose rows then do not depend on the other
    ranks' batches. `indexer` is that of `patch`.
    """
    check_choice("dtype", dtype, HALF_DTYPES)
    rounding, where = check_options(experts, rule, kv_cache, activation_format), resolve_device(device)
    can_build = functools.partial(building.empty_model, dtype=dtype, multimodal=multimodal)
    checkpoint = open_checkpoint(id_or_folder, can_build)
    check_cache(checkpoint.family, kv_cache)
    matched = match(checkpoint, dtype, multimodal=multimodal)
    model = matched.model
    model.generation_config = building.generation_config_of(checkpoint)
    attentions = mla_modules(model, checkpoint.family)
    forwards = sparse_forwards(model, checkpoint.family, kv_cache, indexer)
    for sentence in matched.contents.unapplied:
        warnings.warn(sentence, stacklevel=3)
    if matched.unused:
        warnings.warn(f"the model has no place for these tensors: {some_of(matched.unused)}", stacklevel=3)
    loader = _Loader(checkpoint, model, rounding, activation_format, batch_invariant, where, dtype)
    with torch.no_grad():
        loader.fill(matched, group, progress or (lambda done, total: None))
    for module in attentions:
        module.forward = PagedAttention(module, kv_cache)
    replace_forwards(forwards)
    teach_to_save(model)
    if loader.widened:
        warnings.warn(f"these weights were rounded to {dtype}: {some_of(loader.widened)}", stacklevel=3)
    if loader.conversion.squared_norm:
        warnings.warn(
            f"quantized experts were converted to {experts}, "
            f"with a relative L2 error of {loader.conversion.relative:.2%}",
            stacklevel=3,
        )
    return model.eval().requires_grad_(False)


@dataclass
class _Loader:
    checkpoint: Checkpoint
    model: Any
    rounding: Rounding | None
    activation_format: str | None
    batch_invariant: bool
    device: torch.device
    dtype: torch.dtype
    conversion: RoundingError = field(default_factory=RoundingError)
    widened: list[str] = field(default_factory=list)  # quantized tensors whose values may have changed

    def fill(self, matched: Match, group: dist.ProcessGroup | None, progress: Progress) -> None:
        # Whatever can be refused is refused before the first weight is read.
        modules = {name: self.model.get_submodule(name) for name in matched.experts}
        roundings = {
            name: self._rounding_for(modules[name], source, is_sharded=group is not None)
            for name, source in matched.experts.items()
        }
        packed = {
            name: modules[name]
            for name, source in matched.experts.items()
            if self._check_packable(name, modules[name], source, roundings[name])
        }
        activations = activations_of(packed)
        linears = {
            name: kind
            for name, stored in matched.tensors.items()
            if name not in matched.tied.values() and (kind := self._packed_class(name, stored))
        }
        if self.activation_format is not None and not (packed or linears):
            raise self._needs_a_format("no quantized weights for activation_format to go with")
        if self.batch_invariant and modules and not packed:
            warnings.warn(
                "batch_invariant is not applied, since the experts stay with transformers", stacklevel=4
            )
        sharding = (
            None if group is None or not modules else self._sharding(group, next(iter(modules.values())))
        )

        building.compute_buffers(self.model, self.device)
        self._fill_plain_tensors(matched, linears)
        building.narrow_fp32_norms(self.model, self.dtype)
        for name, kind in linears.items():
            path = name.removesuffix(".weight")
            options = () if kind is AbsorbedLinear else (self.activation_format,)
            weight = matched.tensors[name].read().to(self.device)
            self.model.set_submodule(path, kind(self.model.get_submodule(path), weight, *options))
        for done, (name, source) in enumerate(matched.experts.items()):
            progress(done, len(modules))
            weights = self._own_experts(source, roundings[name], sharding)
            if name in packed:
                experts = PackedExperts(
                    modules[name],
                    weights,
                    activations[name],
                    sharding,
                    is_first=done == 0,
                    activation_format=self.activation_format,
                    batch_invariant=self.batch_invariant,
                )
                self.model.set_submodule(name, experts)
            else:
                for key, value in Layout.of(modules[name]).tensors(weights).items():
                    self._assign(f"{name}.{key}", value)

    def _rounding_for(self, module: Any, source: StoredLayer, *, is_sharded: bool) -> Rounding | None:
        """None keeps the experts as stored."""
        if self.rounding is not None or source.stored_records() is not None:
            return self.rounding
        if (stored := source.stored_format()) != "float":
            raise self._needs_a_format(f"{stored} experts in {source.block}, converted only on request")
        needs_our_layer = is_sharded or (source.has_biases and not module.has_bias)
        return Rounding(HALF_FORMATS[self.dtype]) if needs_our_layer else None

    def _check_packable(self, name: str, module: Any, source: StoredLayer, rounding: Rounding | None) -> bool:
        """False for experts that stay with transformers."""
        records: tuple[Format, ...] = (
            (source.stored_records() or ()) if rounding is None else (rounding.record,)
        )
        for record in records:
            check_unchanged(name, module)
            check_sizes(name, module, record)
            check_activations(self.activation_format, record)
        return bool(records)

    def _packed_class(self, name: str, stored: StoredTensor) -> Any:
        """The module that keeps this weight as stored, or None if it must be plain."""
        path, _, attribute = name.rpartition(".")
        record, owner = stored.record, self.model.get_submodule(path)
        if record is None or attribute != "weight" or stored.shape[-1] % size_step(record):
            return None
        if self._is_kept_in_fp32(name, torch.float16) or self._is_widened_on_request(stored):
            return None
        if type(owner) is torch.nn.Linear and path.endswith(".kv_b_proj"):
            if self.checkpoint.family.caches_latents:
                # 16 bits hold an MX format's values, so one copy will do.
                return None if record.name in MX_FORMATS else AbsorbedLinear
            kind: Any = ExpandingLinear
        elif type(owner) is torch.nn.Linear:
            kind = PackedLinear
        elif type(owner).__name__ == "DeepseekV4GroupedLinear":
            kind = GroupedLinear
        else:
            return None
        check_activations(self.activation_format, record)
        return kind

    def _is_widened_on_request(self, stored: StoredTensor) -> bool:
        """Asked for MX experts, an fp8 checkpoint gives the model that `moeyard quantize` would write."""
        wants_mx = self.rounding is not None and self.rounding.format in MX_FORMATS
        return wants_mx and stored.format.startswith("fp8_")

    def _fill_plain_tensors(self, matched: Match, packed: dict[str, Any]) -> None:
        for name, stored in matched.tensors.items():
            if name not in packed:
                self._assign(name, self._read_plain(stored))
        for conversion in matched.conversions:
            for name, value in conversion.run(self._read_plain).items():
                self._assign(name, value)
        for name, source in matched.tied.items():
            path, _, attribute = name.rpartition(".")
            setattr(self.model.get_submodule(path), attribute, self.model.get_parameter_or_buffer(source))

    def _read_plain(self, stored: StoredTensor) -> torch.Tensor:
        if stored.format not in ("float", *MX_FORMATS) and not self._is_widened_on_request(stored):
            self.widened.append(stored.parts[0])
        return values_of(stored.read())

    def _assign(self, name: str, value: torch.Tensor) -> None:
        path, _, attribute = name.rpartition(".")
        owner = self.model.get_submodule(path)
        empty = getattr(owner, attribute)
        dtype = torch.float32 if self._is_kept_in_fp32(name, self.dtype) else empty.dtype
        value = value.to(self.device, dtype).contiguous()
        is_parameter = isinstance(empty, torch.nn.Parameter)
        setattr(owner, attribute, torch.nn.Parameter(value, requires_grad=False) if is_parameter else value)

    def _is_kept_in_fp32(self, name: str, dtype: torch.dtype) -> bool:
        """As from_pretrained would have it, for a model of that dtype."""
        kept = list(self.model._keep_in_fp32_modules_strict or ())
        if dtype == torch.float16:
            kept += self.model._keep_in_fp32_modules or ()
        return any(re.search(part.replace("*", ".*"), name) for part in kept)

    def _sharding(self, group: dist.ProcessGroup, module: Any) -> Sharding:
        experts, hidden, _ = sizes_of(module)
        config = EPConfig(
            hidden=hidden,
            num_experts=experts,
            top_k=building.top_k_of(self.model),
            max_tokens=TOKENS_PER_DISPATCH,
            dtype=self.dtype,
            layout="sorted",  # combine then rounds as one rank's weighted sum does
        )
        return Sharding(ExpertParallel(config, group, device=self.device), group)

    def _own_experts(
        self, source: StoredLayer, rounding: Rounding | None, sharding: Sharding | None
    ) -> ExpertWeights:
        rank, world = (0, 1) if sharding is None else (sharding.ep.rank, sharding.ep.world)
        own = range(rank * source.experts // world, (rank + 1) * source.experts // world)
        error = None if source.stored_format() == "float" else self.conversion
        return source.read_stack(own, rounding, self.device, error)

    def _needs_a_format(self, what: str) -> CheckpointError:
        cause = f"it has {what}; name a format for the experts, such as mxfp8"
        return CheckpointError(self.checkpoint.folder, cause)
