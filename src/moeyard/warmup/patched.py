"""The calls of a transformers model after `patch` or `load`. A test holds them to those that it makes."""

import contextlib
import dataclasses
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch

from moeyard import gemm, mla_append, mla_decode
from moeyard.checkpoints.contents import contents_of
from moeyard.checkpoints.files import Checkpoint
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.checkpoints.rounding import MX_FORMATS as WEIGHT_FORMATS
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.plan import Plan
from moeyard.warmup.kernels import Call
from moeyard.warmup.model import ModelName
from moeyard.warmup.stand_ins import empty, packed
from moeyard.warmup.workload import Workload

_PAGE = 64
_PAGE_UNDER_A_MASK = 1


class Linear(NamedTuple):
    """A linear layer that stays quantized."""

    format: str
    shape: tuple[int, ...]
    has_bias: bool


@dataclass(frozen=True)
class PatchedModel:
    served: Workload  # of which the token counts, the dtype, the cache's format and the ranks apply
    expert_formats: tuple[str, ...]
    linears: tuple[Linear, ...]

    @classmethod
    def of(cls, name: ModelName, served: Workload) -> "PatchedModel":
        """A folder's headers, if it has weights, tell what `load` keeps quantized."""
        formats, linears = [served.weight_format, *served.model.stored_formats], []
        if isinstance(name, str | os.PathLike) and (folder := Path(name).expanduser()).is_dir():
            with contextlib.suppress(CheckpointError):  # `load` reports that, and no kernel depends on it
                contents = contents_of(Checkpoint(folder))
                formats += [layer.stored_format() for layer in contents.layers.values()]
                linears = [
                    Linear(
                        stored.format, stored.shape, f"{path.removesuffix('weight')}bias" in contents.others
                    )
                    for path, stored in contents.others.items()
                    if stored.format in WEIGHT_FORMATS and not path.endswith("kv_b_proj.weight")
                ]
        packable = (format for format in dict.fromkeys(formats) if format in WEIGHT_FORMATS)
        return cls(served, tuple(packable), tuple(dict.fromkeys(linears)))

    @property
    def steps(self) -> tuple[int, ...]:
        return self.served.steps

    def calls(self, tokens: int) -> list[Call]:
        served = self.served
        # Its own modules route, and hold the shared expert. Some families round the routing weights.
        model = dataclasses.replace(served.model, shared_inner=0)
        layer = functools.partial(
            dataclasses.replace, served, model=model, index_dtype=torch.int64, activation_format=None
        )
        calls: list[Call] = [
            functools.partial(layer(weight_format=format).add_layer, tokens=tokens, weights_dtype=dtype)
            for format in self.expert_formats
            for dtype in (torch.float32, served.dtype)
        ]
        if tokens:
            calls += [functools.partial(self._linear, tokens, linear) for linear in self.linears]
        if tokens and model.heads:
            calls.append(functools.partial(self._append, tokens))
            for page_size in (_PAGE, _PAGE_UNDER_A_MASK):
                calls += [
                    functools.partial(self._decode, tokens, each, page_size) for each in served.contexts
                ]
        return calls

    def _linear(self, tokens: int, linear: Linear, plan: Plan) -> None:
        (n, k), dtype = linear.shape, self.served.dtype
        weight = packed(linear.format, linear.shape, plan.info.arch)
        bias = empty(n, dtype=dtype) if linear.has_bias else None
        plan.add(gemm, empty(tokens, k, dtype=dtype), weight, bias=bias, out_dtype=dtype)

    def _append(self, tokens: int, plan: Plan) -> None:
        model, dtype = self.served.model, self.served.dtype
        latent, rope = (empty(tokens, width, dtype=dtype) for width in (model.latent, model.rope))
        plan.add(mla_append, self._pages(2, _PAGE), latent, rope, empty(tokens, dtype=torch.int64))

    def _decode(self, batch: int, context: int, page_size: int, plan: Plan) -> None:
        model, pages = self.served.model, ceil_div(context, page_size)
        plan.add(
            mla_decode,
            empty(batch, model.heads, model.latent + model.rope, dtype=self.served.dtype),
            self._pages(2, page_size),
            empty(batch, pages, dtype=torch.int64),
            empty(batch, dtype=torch.int64),
            softmax_scale=1.0,
            latent_dim=model.latent,
            expected_context=context,
        )

    def _pages(self, count: int, page_size: int) -> torch.Tensor:
        served = self.served
        dtype = torch.float8_e4m3fn if served.kv_cache == "fp8" else served.dtype
        return empty(count, page_size, served.model.latent + served.model.rope, dtype=dtype)
