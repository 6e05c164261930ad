"""The shapes and formats that a user writes on a command line, to time or to tune."""

import os
from typing import Any

import torch

from moeyard.attention.registry import HALF
from moeyard.formats.numbers import ALL_FORMATS, MX_BLOCK, check_pair, formats_for
from moeyard.matmul.api import MAX_ROWS
from moeyard.matmul.samples import ACTIVATION_FORMATS
from moeyard.matmul.weight import MAX_EXPERTS, MAX_K, MAX_N
from moeyard.runtime.checks import check_choice, check_int

_MOST_CONTEXT, _MOST_BATCH = 1 << 30, 1 << 20


def parse_sizes(text: str) -> list[int]:
    """Empty unless `text` is whole numbers between commas."""
    try:
        return [int(part) for part in text.split(",")]
    except ValueError:
        return []


def positive_sizes(text: str, form: str) -> list[int]:
    """`form` names them, as in "ROWS,COLUMNS"."""
    sizes = parse_sizes(text)
    if len(sizes) != len(form.split(",")) or min(sizes) < 1:
        raise ValueError(f"the shape is {text!r}; expected {form}, all positive")
    return sizes


def gemm_sizes(text: str, capacity: int = 0) -> list[int]:
    """M, N, K, and the experts if there are any. `capacity` is the rows that each has room for."""
    sizes = parse_sizes(text)
    if len(sizes) not in (3, 4) or min(sizes) < 1 or sizes[2] % MX_BLOCK:
        raise ValueError(
            f"the shape is {text!r}; expected M,N,K or M,N,K,EXPERTS, "
            f"all positive, with K a multiple of {MX_BLOCK}"
        )
    rows, n, k, experts = (*sizes, 1)[:4]
    if n > MAX_N or k > MAX_K or experts > MAX_EXPERTS or experts * max(rows, capacity) > MAX_ROWS:
        raise ValueError(
            f"the shape is {text!r}; the limits are N {MAX_N}, K {MAX_K}, {MAX_EXPERTS} experts "
            f"and {MAX_ROWS} rows in all"
        )
    return sizes


def check_gemm_formats(a_format: str, w_format: str) -> None:
    check_choice("--activation-format", a_format, ACTIVATION_FORMATS)
    check_choice("--weight-format", w_format, formats_for("weights"))
    check_pair(a_format, ALL_FORMATS[w_format], "--activation-format")


def decode_sizes(text: str) -> tuple[int, int, int, int]:
    batch, queries, heads, context = positive_sizes(text, "BATCH,QUERIES,HEADS,CONTEXT")
    if context < queries:
        raise ValueError(f"the shape is {text!r}; expected a context that includes the queries")
    if batch > _MOST_BATCH or context > _MOST_CONTEXT:
        raise ValueError(f"the shape is {text!r}; the limits are batch 2^20 and context 2^30")
    return batch, queries, heads, context


def decode_options(
    q_format: str = "bf16", kv_format: str = "bf16", page_size: int = 64, widths: str = "512,64"
) -> dict[str, Any]:
    check_choice("--q-format", q_format, (*HALF, "fp8"))
    check_choice("--kv-cache", kv_format, (*HALF, "fp8", "fp8_656"))
    check_int("--page-size", page_size, least=1, most=_MOST_CONTEXT)
    sizes = parse_sizes(widths)
    if len(sizes) != 2 or sizes[0] < 1 or sizes[1] < 0:
        raise ValueError(f"--widths is {widths!r}; expected LATENT,ROPE")
    if kv_format == "fp8_656" and sizes != [512, 64]:
        raise ValueError(f"--widths is {widths!r}; an fp8_656 cache has 512,64")
    latent, rope = sizes
    return {
        "q_format": q_format,
        "kv_format": kv_format,
        "page_size": page_size,
        "latent": latent,
        "rope": rope,
    }


def check_fits(text: str, least_bytes: int, device: torch.device) -> None:
    """Refuses a shape before anything is allocated: a CPU that runs out of memory kills the process."""
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
    else:
        memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if least_bytes > memory:
        raise ValueError(
            f"the shape is {text!r}, whose data and reference need at least {least_bytes >> 30} GiB; "
            f"{device} has {memory >> 30}"
        )
