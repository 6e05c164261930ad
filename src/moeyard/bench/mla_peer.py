"""FlashMLA, called with its own best defaults and its plan made beforehand."""

from collections.abc import Callable

import torch

from moeyard.testing.mla_inputs import Inputs

NAME = "FlashMLA"


def flash_mla_call(inputs: Inputs) -> Callable[[torch.Tensor], object] | None:
    """A function of the cache, or None if FlashMLA is not installed or cannot run these inputs."""
    shape = inputs.shape
    if inputs.device.type != "cuda" or torch.cuda.get_device_capability(inputs.device) != (9, 0):
        return None
    try:
        import flash_mla
    except ImportError:
        return None
    q = inputs.q_rows.unflatten(0, (len(shape.lengths), -1))
    plan, _ = flash_mla.get_mla_metadata()
    options: dict[str, object] = {
        "softmax_scale": inputs.softmax_scale,
        "causal": shape.causal,
        "use_legacy": True,
    }
    if shape.cache == "fp8":
        plan.tile_scheduler_metadata, plan.num_splits = flash_mla.get_mla_decoding_metadata(
            inputs.seq_lens, q.shape[1] * shape.heads, 1, shape.heads, True, None, True
        )
        one = torch.ones(1, device=inputs.device)
        options |= {"is_fp8_kvcache": True, "descale_q": one, "descale_k": one}

    def call(pages: torch.Tensor) -> object:
        return flash_mla.flash_mla_with_kvcache(
            q, pages[:, :, None], inputs.block_table, inputs.seq_lens, shape.widths[0], plan, **options
        )

    return call
