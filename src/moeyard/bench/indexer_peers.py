"""Other libraries' index scores and top-k. None of these is a dependency.

DeepGEMM's plan is made once a step, so it is not timed. Nor is gathering its prefill keys from their pages.
"""

import importlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch

from moeyard.attention.cache.layouts import FP8
from moeyard.attention.indexer.accuracy import Call
from moeyard.attention.indexer.arguments import WIDTH
from moeyard.bench.gemm_peers import is_installed
from moeyard.bench.timing import Calls
from moeyard.runtime.device import device_info

MOST_PAGED_QUERIES = 2  # of a request, in DeepGEMM
_VLLM_KS, _VLLM_COOPERATIVE_ROWS, _VLLM_WORKSPACE_BYTES = (512, 1024, 2048), 64, 1 << 20

Peers = Iterator[tuple[str, Callable[[], Calls]]]  # each one's name, and what sets it up


def score_peers(call: Call, caches: Sequence[torch.Tensor]) -> Peers:
    if device_info(call["q"].device).arch != "sm_90" or not is_installed("deep_gemm"):
        return
    if len(call["q"]) <= MOST_PAGED_QUERIES * len(call["seq_lens"]):
        yield "DeepGEMM", partial(_deep_gemm_paged, call, caches)
    elif len(call["seq_lens"]) == 1:
        yield "DeepGEMM", partial(_deep_gemm_prefill, call)


def top_k_peers(copies: Sequence[torch.Tensor], k: int, lengths: torch.Tensor) -> Peers:
    yield "torch.topk", lambda: [partial(_torch_top_k, scores, k) for scores in copies]
    if device_info(lengths.device).arch == "sm_90" and k in _VLLM_KS and is_installed("vllm"):
        yield "vLLM", partial(_vllm_decode, copies, k, lengths)
        if len(lengths) > _VLLM_COOPERATIVE_ROWS:  # so many rows may be a prefill, and the quicker one counts
            yield "vLLM", partial(_vllm_prefill, copies, k, lengths)


def as_tensor(result: object) -> torch.Tensor:
    """DeepGEMM may return tensors of TVM's."""
    return result if isinstance(result, torch.Tensor) else torch.from_dlpack(result)


def _visible_keys(call: Call) -> torch.Tensor:
    """[batch, queries]"""
    seq_lens = call["seq_lens"]
    queries = len(call["q"]) // len(seq_lens)
    return seq_lens[:, None] + torch.arange(1 - queries, 1, dtype=torch.int32, device=seq_lens.device)


def _deep_gemm_paged(call: Call, caches: Sequence[torch.Tensor]) -> Calls:
    import deep_gemm

    ends, table, page_size = _visible_keys(call), call["block_table"], call["cache"].shape[1]
    plan = as_tensor(deep_gemm.get_paged_mqa_logits_metadata(ends, page_size, deep_gemm.get_num_sms()))
    logits = partial(deep_gemm.fp8_paged_mqa_logits, call["q"].unflatten(0, ends.shape))
    rest = call["weights"], ends, table, plan, table.shape[1] * page_size, False
    return [partial(logits, cache[:, :, None], *rest) for cache in caches]


def _deep_gemm_prefill(call: Call) -> Calls:
    import deep_gemm

    ends, context = _visible_keys(call)[0], int(call["seq_lens"])
    pages = call["cache"][call["block_table"][0]]
    codes, scales = (part.flatten() for part in pages.flatten(1).split(pages.shape[1] * WIDTH, dim=1))
    keys = codes.view(FP8).view(-1, WIDTH)[:context], scales.view(torch.float32)[:context]
    arguments = call["q"], keys, call["weights"], torch.zeros_like(ends), ends, False
    return [partial(deep_gemm.fp8_mqa_logits, *arguments)]


def _torch_top_k(scores: torch.Tensor, k: int) -> torch.Tensor:
    return scores.topk(k, sorted=False).indices


def _vllm_decode(copies: Sequence[torch.Tensor], k: int, lengths: torch.Tensor) -> Calls:
    """The kernel that vLLM chooses for decode."""
    importlib.import_module("vllm._C_stable_libtorch")
    (rows, context), kernels = copies[0].shape, torch.ops._C
    kernel = kernels.cooperative_topk if rows <= _VLLM_COOPERATIVE_ROWS else kernels.persistent_topk
    workspace = lengths.new_zeros(_VLLM_WORKSPACE_BYTES, dtype=torch.uint8)

    def call(scores: torch.Tensor) -> torch.Tensor:
        kernel(scores, lengths, out := lengths.new_empty(rows, k), workspace, k, context)
        return out

    return [partial(call, scores) for scores in copies]


def _vllm_prefill(copies: Sequence[torch.Tensor], k: int, lengths: torch.Tensor) -> Calls:
    importlib.import_module("vllm._C_stable_libtorch")
    rows, starts = len(lengths), torch.zeros_like(lengths)

    def call(scores: torch.Tensor) -> torch.Tensor:
        out = lengths.new_empty(rows, k)
        torch.ops._C.top_k_per_row_prefill(scores, starts, lengths, out, rows, *scores.stride(), k)
        return out

    return [partial(call, scores) for scores in copies]
