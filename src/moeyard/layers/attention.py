"""The MLA block: from normed hidden states to the output projection."""

from typing import Any, NamedTuple

import torch

from moeyard.attention.cache.layouts import TensorOrPair
from moeyard.attention.decode.api import mla_decode
from moeyard.formats.numbers import FORMATS, format_named
from moeyard.formats.tensor import QuantizedTensor, values_of
from moeyard.layers.block import Block, check_matrix
from moeyard.layers.by_head import MOST_HEADS, gemm_by_head
from moeyard.layers.norm import check_weight, rms_norm
from moeyard.layers.prepare import mla_prepare
from moeyard.layers.rope import check_table
from moeyard.layers.spec import checked_eps
from moeyard.matmul.api import Activations, gemm
from moeyard.matmul.weight import PackedWeight, Weight
from moeyard.moe.arguments import check_taken
from moeyard.moe.holder import WeightHolder
from moeyard.quant.api import quantize
from moeyard.runtime.checks import check_choice, check_int, check_number, check_shape, check_tensor
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Plan
from moeyard.runtime.settings import BACKENDS

# With so few, widening block fp8 takes longer than reading twice the bytes.
_MOST_16_BIT_HEADS = 16


class Attention(NamedTuple):
    """A block's weights and options, which `MLABlock` describes."""

    down: PackedWeight
    query_norm: torch.Tensor | None
    query_up: PackedWeight | None
    latent_norm: torch.Tensor
    key_up: torch.Tensor  # [heads, latent, nope]
    value_up: torch.Tensor  # [heads, value, latent]
    output: PackedWeight
    rope_table: torch.Tensor
    softmax_scale: float
    interleaved: bool
    eps: float
    activation_format: str | None
    batch_invariant: bool
    backend: str | None
    # With these, `key_up` and `value_up` are block fp8. All four are integers, so no cast rounds them.
    key_scales: torch.Tensor | None = None
    value_scales: torch.Tensor | None = None


@op(
    "layers",
    empty_results=lambda block, x, **_: block.latent_norm.new_empty(x.shape),
    writes=("kv",),
    device_of="block",
    hints=mla_decode.record.hints,  # type: ignore[attr-defined]
    samples=imported_on_use("moeyard.layers.samples:mla_block_samples"),
    compare=imported_on_use("moeyard.layers.samples:compare_blocks"),
)
def mla_block(
    plan: Plan,
    block: Attention,
    x: Activations,
    kv: TensorOrPair,
    positions: torch.Tensor,
    slots: torch.Tensor,
    block_table: torch.Tensor,
    seq_lens: torch.Tensor,
    *,
    kv_scale: torch.Tensor | None = None,
    qo_indptr: torch.Tensor | None = None,
    max_queries: int | None = None,
    expected_context: int | None = None,
) -> torch.Tensor:
    """A call of a block. `MLABlock.forward` describes the arguments."""
    (heads, latent_width, nope), rope_width = block.key_up.shape, block.rope_table.shape[1]
    dtype, format, backend = block.latent_norm.dtype, block.activation_format, block.backend
    plan.has_final_weights = True
    x = _checked_input(plan, block, x)
    if kv_scale is not None and check_tensor("kv_scale", kv_scale).numel() != 1:
        raise ValueError(f"kv_scale has {kv_scale.numel()} values; expected 1")
    options: dict[str, Any] = {"backend": backend, "batch_invariant": block.batch_invariant}

    projected = plan.add(gemm, x, block.down, out_dtype=dtype, **options)
    widths = projected.shape[1] - latent_width - rope_width, latent_width, rope_width
    q, latent, rope = projected.split_with_sizes(widths, dim=1)
    if block.query_norm is not None and block.query_up is not None:
        q = plan.add(rms_norm, q, block.query_norm, eps=block.eps, out_format=format, backend=backend)
        q = plan.add(gemm, q, block.query_up, out_dtype=dtype, **options)
    q = plan.add(
        mla_prepare,
        kv,
        q.unflatten(1, (heads, nope + rope_width)),
        latent,
        rope,
        positions,
        slots,
        key_up=_head_weight(block.key_up, block.key_scales),
        norm_weight=block.latent_norm,
        rope_table=block.rope_table,
        interleaved=block.interleaved,
        eps=block.eps,
        kv_scale=kv_scale,
        backend=backend,
    )
    attended, _ = plan.add(
        mla_decode,
        q,
        kv,
        block_table,
        seq_lens,
        softmax_scale=block.softmax_scale,
        latent_dim=latent_width,
        kv_scale=kv_scale,
        qo_indptr=qo_indptr,
        max_queries=max_queries,
        expected_context=expected_context,
        **options,
    )
    value_up = _head_weight(block.value_up, block.value_scales)
    values = plan.add(gemm_by_head, attended, value_up, out_format=format, backend=backend)
    return plan.add(gemm, values, block.output, out_dtype=dtype, **options)


def _head_weight(data: torch.Tensor, scales: torch.Tensor | None) -> Weight:
    return data if scales is None else QuantizedTensor(data, scales.view(torch.float32), "fp8_block")


def absorbed(kv_up: Weight, heads: int, nope: int, dtype: torch.dtype) -> dict[str, Any]:
    """The fields of an `Attention` that come from `kv_up`."""

    def parts(matrix: torch.Tensor, key_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
        by_head = matrix.unflatten(0, (heads, -1))
        return by_head[:, :key_rows].transpose(1, 2), by_head[:, key_rows:]

    names, step = ("key_up", "value_up", "key_scales", "value_scales"), FORMATS["fp8_block"].block_rows
    has_whole_blocks = nope % step == kv_up.shape[0] // heads % step == 0  # in each head's two parts
    may_stay_fp8 = has_whole_blocks and heads > _MOST_16_BIT_HEADS
    if isinstance(kv_up, QuantizedTensor) and kv_up.format == "fp8_block" and may_stay_fp8:
        codes, scales = kv_up.data.view(torch.uint8), kv_up.scales.view(torch.int32)
        return dict(zip(names, (*parts(codes, nope), *parts(scales, nope // step)), strict=True))
    return dict(zip(names, (*parts(values_of(kv_up, dtype), nope), None, None), strict=True))


def _checked_input(plan: Plan, block: Attention, x: Activations) -> Activations:
    shape = "tokens", block.down.shape[1]
    if isinstance(x, QuantizedTensor):
        check_shape("x", x.shape, shape)
        check_taken("x's format", x.format, {"down": block.down})
        return x
    check_tensor("x", x, shape=shape, dtypes=[block.latent_norm.dtype])
    if block.activation_format is None:
        return x
    return plan.add(quantize, x, block.activation_format, backend=block.backend)


class MLABlock(Block):
    """Multi-head latent attention over a paged cache, with its projections. docs/layers.md has the weights.

    `down` is the query's projection above the latent's and the key's RoPE part. With `query_norm` and
    `query_up`, its first rows give a query latent instead. `kv_up` is [heads * (nope + value), latent], not
    packed: quantized, or in the dtype that the norms' weights and the activations share. `activation_format`
    quantizes what goes into each packed weight.
    """

    op = staticmethod(mla_block)

    def __init__(
        self,
        down: PackedWeight,
        kv_up: Weight,
        output: PackedWeight,
        *,
        heads: int,
        latent_norm: torch.Tensor,
        rope_table: torch.Tensor,
        softmax_scale: float,
        query_norm: torch.Tensor | None = None,
        query_up: PackedWeight | None = None,
        interleaved: bool = True,
        eps: float = 1e-6,
        activation_format: str | None = None,
        batch_invariant: bool = False,
        backend: str | None = None,
    ) -> None:
        super().__init__()
        check_int("heads", heads, least=1, most=MOST_HEADS)
        latent, rope = len(check_weight("latent_norm", latent_norm)), check_table(rope_table).shape[1]
        dtypes, device = [latent_norm.dtype], latent_norm.device
        check_tensor("rope_table", rope_table, device=device)
        if isinstance(kv_up, QuantizedTensor):
            check_tensor("kv_up", kv_up.data, device=device)
        else:
            check_tensor("kv_up", kv_up, dtypes=dtypes, device=device)
        check_shape("kv_up", kv_up.shape, ("heads * (nope + value)", latent))
        hidden, all_values = check_matrix("output", output, ("hidden", "heads * value"), device)
        rows = kv_up.shape[0]
        if all_values % heads or rows % heads or rows <= all_values:
            raise ValueError(
                f"kv_up has {rows} rows and output has {all_values} columns; "
                f"expected heads * (nope + value) and heads * value, for {heads} heads"
            )
        nope = (rows - all_values) // heads
        packed, query_width = {"down": down, "output": output}, heads * (nope + rope)
        if (query_norm is None) != (query_up is None):
            raise ValueError("only one of query_norm and query_up came; expected both or neither")
        if query_norm is not None and query_up is not None:
            check_tensor("query_norm", query_norm, shape=("query latent",), dtypes=dtypes, device=device)
            check_matrix("query_up", query_up, (query_width, len(query_norm)), device)
            packed["query_up"], query_width = query_up, len(query_norm)
        check_matrix("down", down, (query_width + latent + rope, hidden), device)
        if activation_format is not None:
            format_named(activation_format, "activation_format", "activations")
            check_taken("activation_format", activation_format, packed)
        check_choice("backend", backend, (None, *BACKENDS))

        self.down, self.output = WeightHolder(down), WeightHolder(output)
        self.query_up = None if query_up is None else WeightHolder(query_up)
        by_head = absorbed(kv_up, heads, nope, latent_norm.dtype)
        self.hold(query_norm=query_norm, latent_norm=latent_norm, **by_head)
        self.hold(rope_table=rope_table, persistent=False)
        self.softmax_scale = check_number("softmax_scale", softmax_scale)
        self.interleaved, self.eps = bool(interleaved), checked_eps(eps)
        self.activation_format, self.batch_invariant, self.backend = (
            activation_format,
            batch_invariant,
            backend,
        )

    def forward(
        self,
        x: Activations,
        kv: TensorOrPair,
        positions: torch.Tensor,
        slots: torch.Tensor,
        block_table: torch.Tensor,
        seq_lens: torch.Tensor,
        **options: Any,
    ) -> torch.Tensor:
        """Appends the normed tokens `x` [tokens, hidden] to `kv`, and returns their attention.

        `positions` and `slots` are those of `mla_prepare`, and the rest those of `mla_decode`. Of its
        options, this takes `qo_indptr`, `max_queries`, `expected_context` and a `kv_scale` of one value.
        """
        return mla_block(self.description(), x, kv, positions, slots, block_table, seq_lens, **options)

    def description(self) -> Attention:
        held: dict[str, Any] = self._buffers
        return Attention(
            self.down.packed,
            held["query_norm"],
            None if self.query_up is None else self.query_up.packed,
            held["latent_norm"],
            held["key_up"],
            held["value_up"],
            self.output.packed,
            held["rope_table"],
            self.softmax_scale,
            self.interleaved,
            self.eps,
            self.activation_format,
            self.batch_invariant,
            self.backend,
            held["key_scales"],
            held["value_scales"],
        )
