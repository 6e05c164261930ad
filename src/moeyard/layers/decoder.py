"""A decoder layer, made of the blocks."""

from collections.abc import Callable
from typing import Any

import torch

from moeyard.layers.attention import MLABlock
from moeyard.layers.mlp import MLPBlock
from moeyard.layers.moe import MoEBlock
from moeyard.layers.norm import check_residual, rms_norm
from moeyard.layers.spec import check_out_format
from moeyard.matmul.api import Activations
from moeyard.runtime.checks import check_tensor


class DecoderLayer(torch.nn.Module):
    """Attention and a feed-forward block, and then the norm with which the next layer begins.

    So `next_norm` is the weight of that layer's input norm, or in the last layer the model's final one. It
    has the feed-forward block's `eps`, and `out_format` quantizes its result. `all_reduce` returns the sum of
    a block's result over the ranks of tensor parallelism, and may work in place.
    """

    next_norm: torch.Tensor

    def __init__(
        self,
        attention: MLABlock,
        feed_forward: MoEBlock | MLPBlock,
        next_norm: torch.Tensor,
        *,
        out_format: str | None = None,
        all_reduce: Callable[[torch.Tensor], torch.Tensor] | None = None,
    ) -> None:
        super().__init__()
        if not isinstance(attention, MLABlock):
            raise TypeError(f"attention is a {type(attention).__name__}; expected an MLABlock")
        if not isinstance(feed_forward, MoEBlock | MLPBlock):
            raise TypeError(
                f"feed_forward is a {type(feed_forward).__name__}; expected an MoEBlock or MLPBlock"
            )
        if all_reduce is not None and not callable(all_reduce):
            raise TypeError(f"all_reduce is a {type(all_reduce).__name__}; expected a function")
        held = attention.description()
        hidden, dtype, device = held.output.shape[0], held.latent_norm.dtype, held.output.device
        for name, norm in (("feed_forward's norm", feed_forward.norm), ("next_norm", next_norm)):
            check_tensor(name, norm, shape=(hidden,), dtypes=[dtype], device=device)
        check_out_format(out_format, hidden)
        self.attention, self.feed_forward = attention, feed_forward
        self.register_buffer("next_norm", next_norm.detach())
        self.out_format, self.all_reduce = out_format, all_reduce

    def forward(
        self, x: Activations, residual: torch.Tensor, *cache: Any, **options: Any
    ) -> tuple[Any, torch.Tensor]:
        """`x` is the norm of `residual`, and the two results are those of the next layer.

        The other arguments are those of `MLABlock.forward`: kv, positions, slots, block_table and seq_lens.
        """
        # Checked here too, since attention writes to the cache before anything reads the residual.
        check_residual(residual, getattr(x, "shape", None), self.next_norm.dtype)
        attended, block = self.attention(x, *cache, **options), self.feed_forward
        if self.all_reduce is None:
            return block(attended, residual, next_norm=self.next_norm, out_format=self.out_format)
        y, residual = block(self.all_reduce(attended), residual)
        return rms_norm(
            self.all_reduce(y),
            self.next_norm,
            eps=block.eps,
            residual=residual,
            out_format=self.out_format,
            backend=block.backend,
        )
