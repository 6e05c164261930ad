"""vLLM's CPU worker, with plain torch for the layers that stay with vLLM."""

import torch
import torch.nn.functional as F
from vllm import _cpu_ops, _custom_ops
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers import utils as layer_utils
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as unquantized
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase
from vllm.v1.attention.backends import cpu_attn
from vllm.v1.worker import cpu_worker


class PlainTorchWorker(cpu_worker.CPUWorker):
    def __init__(self, *args, **kwargs):
        cpu_worker.get_worker_memory_nodes = lambda _: [0]  # all ranks share one NUMA node
        CpuCommunicator._all_group_ranks_share_shm_group_name = lambda _: False  # so gloo serves
        layer_utils.check_cpu_sgl_kernel = lambda *_: False
        for ops in (_cpu_ops, _custom_ops):
            ops.mla_decode_kvcache_cpu, ops.topk_softmax = mla_decode, topk_softmax
            ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
        cpu_attn.CPUAttentionBackendImpl.do_kv_cache_update = append_keys
        cpu_attn.CPUAttentionBackendImpl.forward = attend
        experts = unquantized.UnquantizedFusedMoEMethod
        experts.__init__ = lambda self, moe: (
            torch.nn.Module.__init__(self) or FusedMoEMethodBase.__init__(self, moe)
        )
        experts.maybe_roundup_sizes = FusedMoEMethodBase.maybe_roundup_sizes
        experts.process_weights_after_loading = experts.get_fused_moe_quant_config = lambda *_: None
        experts.is_monolithic, experts.apply = False, run_experts
        super().__init__(*args, **kwargs)
        if self.model_config.hf_config.model_type in ("deepseek_v32", "glm_moe_dsa"):
            use_cuda_sparse_model()


def use_cuda_sparse_model():
    """The class that serves on a GPU. Its own kernels are Triton's, and so can be interpreted."""
    from vllm import ModelRegistry
    from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM

    from moeyard.runtime import triton_hooks

    triton_hooks._is_ours = lambda _: True  # they too need the interpreter's bf16 and fp8 mended
    triton_hooks.install()
    for architecture in ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM"):
        ModelRegistry.register_model(architecture, DeepseekV32ForCausalLM)


def topk_softmax(weights, ids, _, logits, renormalize=False, *__, **___):
    scores, chosen = logits.float().softmax(-1).topk(ids.shape[1])
    ids.copy_(chosen)
    weights.copy_(scores / scores.sum(-1, keepdim=True) if renormalize else scores)


def run_experts(self, layer, x, topk_weights, topk_ids, *_, **__):
    ids = topk_ids.long()
    assert (ids >= 0).all(), "Marlin's and CUTLASS's experts, among others, take no padding rows"
    if layer.expert_map is not None:
        ids = layer.expert_map[ids]
    total = torch.zeros(x.shape)
    for expert in range(len(layer.w2_weight)):
        tokens, slots = torch.where(ids == expert)
        gate, up = F.linear(x[tokens].float(), layer.w13_weight[expert].float()).chunk(2, -1)
        y = F.linear(F.silu(gate) * up, layer.w2_weight[expert].float())
        total.index_add_(0, tokens, y * topk_weights[tokens, slots, None])
    return total.to(x.dtype)


def mla_decode(out, q, cache, scale, table, lengths):
    for request, length in enumerate(lengths.tolist()):
        keys = cache[table[request].long()].flatten(0, 1)[:length].float()
        out[request] = (q[request].float() @ keys.T * scale).softmax(-1) @ keys[:, : out.shape[-1]]


def append_keys(self, layer, key, value, cache, slots):
    """The cache is [pages, heads, page size, a key and then a value]."""
    used = (slots >= 0).nonzero()[:, 0]
    cache[slots[used] // cache.shape[2], :, slots[used] % cache.shape[2]] = torch.cat((key, value), -1)[used]


def attend(self, layer, query, key, value, cache, step, output, *_, **__):
    if step is None:
        return output.zero_()
    starts = step.query_start_loc.tolist()
    for request, length in enumerate(step.seq_lens.tolist()):
        own = slice(starts[request], starts[request + 1])
        pages = step.block_table[request, : -(-length // cache.shape[2])].long()
        rows = cache[pages].transpose(0, 1).flatten(1, 2)[:, :length].float()
        keys, values = rows.repeat_interleave(self.num_heads // len(rows), 0).chunk(2, -1)
        scores = query[own].transpose(0, 1).float() @ keys.mT * self.scale
        age = torch.arange(length - scores.shape[1], length)[:, None] - torch.arange(length)
        scores.masked_fill_((age < 0) | (age >= (layer.sliding_window or length)), -torch.inf)
        total = scores.logsumexp(-1, keepdim=True)
        if self.sinks is not None:
            total = total.logaddexp(self.sinks.float()[:, None, None])
        output[own] = ((scores - total).exp() @ values).transpose(0, 1)
    return output
