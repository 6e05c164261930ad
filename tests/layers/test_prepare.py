import pytest
import torch
from layer_checks import amid_nan, same_bits
from transformers import DeepseekV3Config
from transformers.models.deepseek_v3.modeling_deepseek_v3 import DeepseekV3RotaryEmbedding

import moeyard as my
from moeyard.layers.native import head_product
from moeyard.layers.samples import judge_prepared
from moeyard.layers.synthetic import empty_cache, random_norm, random_rows, random_weight
from moeyard.runtime import memo

PAGES, PAGE_SIZE, POSITIONS = 7, 3, 50


def call_of(device, kind="bf16", tokens=5, widths=(512, 64), nope=128, dtype=torch.bfloat16, **changes):
    latent, rope = widths
    return {
        "kv": empty_cache(kind, PAGES, PAGE_SIZE, latent + rope, device),
        "q": amid_nan(random_rows(tokens, 2, nope + rope, device=device, dtype=dtype)),
        "latent": amid_nan(random_rows(tokens, latent, device=device, dtype=dtype)),
        "rope": amid_nan(random_rows(tokens, rope, device=device, dtype=dtype)),
        "positions": torch.randint(POSITIONS, (tokens,), device=device),
        "slots": torch.randperm(PAGES * PAGE_SIZE, device=device)[:tokens].int(),
        "key_up": random_rows(2, latent, nope, device=device, dtype=dtype) / 8,
        "norm_weight": random_norm(latent, device, dtype),
        "rope_table": my.rope_table(POSITIONS, rope, device=device),
        "interleaved": True,
    } | changes


@pytest.mark.parametrize(
    "traits",
    [
        {"tokens": 18},
        {"kind": "fp16", "widths": (256, 32), "nope": 192, "dtype": torch.float16, "interleaved": False},
    ],
    ids=["deepseek", "fp16 in halves"],
)
def test_each_part_is_that_of_float64(device, backend, traits):
    call = call_of(device, **traits)
    errors = list(judge_prepared(call, my.mla_prepare(**call, backend=backend)))
    assert len(errors) == 4 and [error for error in errors if not error.size <= error.limit] == []


@pytest.mark.parametrize(
    ("kind", "rope", "split"),
    [("bf16", 64, True), ("bf16", 0, False), ("fp8", 64, False), ("fp8_656", 64, False)],
)
def test_the_fused_kernel_has_the_bits_of_its_parts(device, native, kind, rope, split):
    call = call_of(device, kind, widths=(512, rope), kv_scale=0.01 + torch.rand(5, device=device))
    call["slots"][1], call["slots"][3] = -1, PAGES * PAGE_SIZE
    call["rope_table"] = call["rope_table"].bfloat16()  # whose products are exact, however they are fused
    caches = [call["kv"], call["kv"].clone()]
    fused_kv, parts_kv = (my.unpack_rope_split2(cache) if split else cache for cache in caches)
    queries = my.mla_prepare(**call | {"kv": fused_kv}, backend=native)

    turned = call | {"kv": empty_cache("bf16", 1, 5, 512 + rope, device), "kv_scale": None}
    turned_queries = my.mla_prepare(**turned | {"slots": torch.arange(5, device=device)}, backend="torch")
    latent = my.rms_norm(call["latent"], call["norm_weight"], backend=native)
    my.mla_append(
        parts_kv, latent, turned["kv"][0, :, 512:], call["slots"], kv_scale=call["kv_scale"], backend="torch"
    )
    absorbed = my.gemm_by_head(call["q"][..., :128], call["key_up"], backend=native).view(5, 2, 512)
    assert same_bits(*caches) and caches[0].view(torch.uint8).any()
    assert same_bits(queries, torch.cat((absorbed, turned_queries[..., 512:]), dim=2))


def test_a_key_up_in_block_fp8_gives_the_bits_of_its_rounded_values(device, backend):
    call = call_of(device)
    if backend == "triton":  # which may order the sums otherwise, so each gets one term
        call["q"][..., 1:128] = 0
    stored = my.quantize(call["key_up"], "fp8_block")
    forms = stored, stored.dequantize(torch.bfloat16)
    assert same_bits(*(my.mla_prepare(**call | {"key_up": each}, backend=backend) for each in forms))


@pytest.mark.parametrize("stored", ["bf16", "fp8_block"])
def test_a_block_that_takes_several_tiles_gives_the_same_bits(device, native, monkeypatch, stored):
    call = call_of(device, tokens=20, key_up=random_weight(stored, 2, 512, 128, device=device))
    spread = my.mla_prepare(**call, backend=native)
    monkeypatch.setattr(head_product, "_WARPS_PER_SM", 0)
    memo.forget()
    assert same_bits(my.mla_prepare(**call, backend=native), spread)


def test_padding_rows_and_bad_positions_stay_in_their_rows(device, backend):
    call = call_of(device)
    call["slots"][1:4] = -1
    clean_kv = call["kv"].clone()
    clean = my.mla_prepare(**call | {"kv": clean_kv}, backend=backend)
    call["q"][1] = call["latent"][1] = call["rope"][1] = torch.nan
    call["positions"][2], call["positions"][3] = -1, 1 << 40
    queries = my.mla_prepare(**call, backend=backend)
    assert same_bits(call["kv"], clean_kv) and same_bits(queries[::4], clean[::4])
    assert queries[1:4, :, 512:].isnan().all()
    assert my.mla_prepare(**call_of(device, tokens=0), backend=backend).shape == (0, 2, 576)


@pytest.mark.parametrize("factor", [None, 40.0])
def test_the_table_is_that_of_transformers(factor):
    yarn = {"rope_type": "yarn", "factor": factor, "original_max_position_embeddings": 4096}
    parameters = (yarn if factor else {"rope_type": "default"}) | {"rope_theta": 5e4}
    module = DeepseekV3RotaryEmbedding(
        DeepseekV3Config(rope_parameters=parameters, max_position_embeddings=163840)
    )
    cos, sin = module(torch.ones(()), torch.arange(2000)[None])
    options = {"factor": factor, "original_length": 4096, "attention_factor": module.attention_scaling}
    table = my.rope_table(2000, 64, theta=5e4, device="cpu", **options if factor else {})
    # Its angles are fp32, whose last place at 2000 is 1e-4.
    torch.testing.assert_close(table, torch.cat((cos[0, :, :32], sin[0, :, :32]), dim=1), atol=3e-4, rtol=0)


def test_a_wrong_argument_is_named():
    call = call_of(torch.device("cpu"))
    for change, message in (
        ({"q": call["q"][..., 1:]}, r"q has shape \[5, 2, 191\]; expected \[tokens, 2, 192\]"),
        ({"kv": call["kv"][..., :-8]}, r"kv has rows of 512 latent \+ 56 RoPE values"),
        ({"positions": call["positions"][1:]}, "positions has shape"),
        ({"rope_table": call["rope_table"][:0]}, "expected some rows"),
    ):
        with pytest.raises(ValueError, match=message):
            my.mla_prepare(**call | change)
    for options, message in (({"factor": 4}, "also needs original_length"), ({"theta": 0}, "theta is 0")):
        with pytest.raises(ValueError, match=message):
            my.rope_table(8, 64, **options)
