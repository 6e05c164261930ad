"""Every backend gives the bits of the torch backend."""

import ctypes
import dataclasses

import ep_shim
import pytest
import torch
from ep_rounds import round_in_halves
from hypothesis import given, settings
from hypothesis import strategies as st

import moeyard as my
from moeyard.ep import connect, samples
from moeyard.ep.ranks import combine_in_halves, dispatch_in_halves, run_experts

FP8 = torch.float8_e4m3fn
FORMATS = ["mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_row", "fp8_group"]
SCATTER = {"combine_mode": "scatter"}


def test_verify_passes(backend, device):
    checks = list(samples.checks(device, backend))
    assert len(checks) >= 4
    assert [check for check in checks if not check.passed] == []


@pytest.mark.parametrize(
    "options",
    [
        {"layout": "sorted", "dtype": torch.float32, "dispatch_format": "mxfp8_e5m2"},
        {"layout": "experts", "dtype": torch.float16, "combine_dtype": torch.float32, **SCATTER},
        {"combine_wire": "fp8", "dispatch_format": "fp8_row", "max_sms": 1, **SCATTER},
    ],
    ids=["sorted", "experts", "tokens"],
)
def test_options(kernels, make_ranks, make_batches, assert_like_torch, options):
    ranks = make_ranks(kernels, **options)
    for seed, sizes in enumerate([(10, 10, 10), (0, 3, 9)]):
        assert_like_torch(ranks, make_batches(ranks, sizes, seed))


@pytest.mark.parametrize(
    "options",
    [{"hidden": 2880}, {"hidden": 1280, "layout": "experts"}, {"hidden": 48, "dtype": torch.float32}],
    ids=["a partial last group", "whole groups", "one short group"],
)
def test_fp8_groups(backend, make_ranks, make_batches, options):
    ranks = make_ranks(backend, 1, dispatch_format="fp8_group", **options)
    (batch,) = batches = make_batches(ranks, (5,))
    batch.ids[:] = 0
    batch.x[1, -1], batch.x[2, :40], batch.x[3] = torch.nan, 1000 * batch.x[2, :40], 0
    (got,), expected = dispatch_in_halves(ranks, batches), my.quantize(batch.x, "fp8_group", backend="torch")
    for actual, wanted in ((got.tokens.data, expected.data), (got.tokens.scales, expected.scales)):
        assert torch.equal(actual.flatten(0, -2)[:5].view(torch.uint8), wanted.view(torch.uint8))


@pytest.mark.parametrize("world", range(1, 9))
def test_world_sizes(kernels, make_ranks, make_batches, assert_like_torch, world):
    ranks = make_ranks(kernels, world)
    assert_like_torch(ranks, make_batches(ranks, (2, 9, 0)))


@pytest.mark.parametrize("layout", ["tokens", "sorted"])
def test_many_tiles_of_rows_of_2880(kernels, make_ranks, make_batches, assert_like_torch, layout):
    tokens = 200 if kernels == "native" else 20
    ranks = make_ranks(kernels, 2, hidden=2880, top_k=4, max_tokens=tokens, layout=layout, max_sms=2)
    assert_like_torch(ranks, make_batches(ranks, (tokens, tokens - 3)))


@pytest.mark.parametrize("options", samples.CASES[:3:2], ids=["tokens", "sorted"])
def test_one_token_and_one_choice(kernels, make_ranks, make_batches, assert_like_torch, options):
    ranks = make_ranks(kernels, max_tokens=1, top_k=1, **options)
    assert_like_torch(ranks, make_batches(ranks, (1, 0, 1)))


def test_the_largest_top_k(native, make_ranks, make_batches, assert_like_torch):
    ranks = make_ranks(native, 2, top_k=32, num_experts=1024, layout="sorted", combine_dtype=FP8)
    assert_like_torch(ranks, make_batches(ranks))


@pytest.mark.parametrize(
    "options", [*samples.CASES[1:3], samples.CASES[4]], ids=["experts", "sorted", "groups"]
)
def test_waves_of_64(native, device, make_ranks, make_batches, assert_like_torch, options):
    if device.type != "cpu":
        pytest.skip("the shim runs on a CPU")
    with ep_shim.native_on_cpu(wave=64):
        ranks = make_ranks(native, hidden=1120, max_tokens=140, **options)
        assert_like_torch(ranks, make_batches(ranks, (140, 1, 7)))


@settings(max_examples=4)
@given(data=st.data())
def test_any_ids(kernels, device, make_ranks, make_batches, assert_like_torch, data):
    ranks = make_ranks(kernels, **data.draw(st.sampled_from([{}, {"layout": "sorted"}])))
    batches = make_batches(ranks, data.draw(st.tuples(*[st.integers(0, 10)] * 3)))
    for batch in batches:
        ids = data.draw(st.lists(st.integers(-2, 9), min_size=batch.ids.numel(), max_size=batch.ids.numel()))
        dtype = data.draw(st.sampled_from([torch.int32, torch.int64]))
        batch.ids = torch.tensor(ids, dtype=dtype, device=device).view(batch.ids.shape)
    assert_like_torch(ranks, batches)


@pytest.mark.parametrize("layout", ["tokens", "sorted"])
def test_one_op_carries_any_quantized_tensor(kernels, make_ranks, make_batches, assert_like_torch, layout):
    ranks = make_ranks(kernels, layout=layout)
    for format in FORMATS:
        batches = make_batches(ranks, (9, 0, 2))
        for batch in batches:
            batch.x = my.quantize(batch.x, format, backend="torch")
        batch.x = my.QuantizedTensor(
            batch.x.data, batch.x.scales.repeat(1, 3)[:, -batch.x.scales.shape[1] :], format
        )
        assert_like_torch(ranks, batches)


def test_strided_arguments(backend, make_ranks, make_batches, expected_outs):
    ranks = make_ranks(backend)
    batches = make_batches(ranks)
    expected = expected_outs(ranks, batches)

    def inset(rows, margin):
        return torch.nn.functional.pad(rows, (margin, margin), value=77)[:, margin:-margin]

    for batch, margin in zip(batches, (8, 1, 3), strict=True):  # only the first keeps rows aligned
        batch.x, batch.ids, batch.weights = (
            inset(each, margin) for each in (batch.x, batch.ids, batch.weights)
        )
    arrived = dispatch_in_halves(ranks, batches)
    ys = list(map(inset, map(run_experts, ranks, arrived), (8, 1, 3)))
    assert torch.equal(torch.cat(combine_in_halves(ranks, ys, arrived)), expected)


def test_the_fp8_wire_saturates_and_keeps_nan(backend, device, make_ranks, make_batches):
    (ep,) = ranks = make_ranks(backend, 1, combine_wire="fp8", hidden=4096, max_tokens=16)
    every_bf16 = torch.arange(-(2**15), 2**15, device=device).short().view(torch.bfloat16).view(16, 4096)
    arrived = dispatch_in_halves(ranks, make_batches(ranks, (16,)))
    (out,) = combine_in_halves(ranks, [ep.combine_buffer(arrived[0].handle).copy_(every_bf16)], arrived)
    expected = every_bf16.clamp(-448, 448).to(FP8).bfloat16()
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("layout", ["tokens", "sorted"])
def test_combine_from_the_buffer(backend, make_ranks, make_batches, expected_outs, layout):
    ranks = make_ranks(backend, layout=layout)
    batches = make_batches(ranks)
    arrived = dispatch_in_halves(ranks, batches)
    ys = [
        ep.combine_buffer(got.handle).copy_(run_experts(ep, got))
        for ep, got in zip(ranks, arrived, strict=True)
    ]
    assert torch.equal(torch.cat(combine_in_halves(ranks, ys, arrived)), expected_outs(ranks, batches))


def write_rows(addresses, rows):
    """What a GEMM's epilogue would do."""
    size = rows.shape[1] * rows.element_size()
    for address, row in zip(addresses.tolist(), rows, strict=True):
        if address and rows.is_cuda:
            from moeyard.runtime.cpp.driver import checked, cu

            checked(cu.cuMemcpyDtoD(address, row.data_ptr(), size))
        elif address:
            ctypes.memmove(address, row.data_ptr(), size)


@pytest.mark.parametrize("layout", ["tokens", "experts", "sorted"])
def test_rows_scattered_by_the_caller(kernels, device, make_ranks, make_batches, layout):
    ranks = make_ranks(kernels, layout=layout, **SCATTER)
    for seed, return_weights in enumerate([True, False]):
        batches = make_batches(ranks, (10 - 6 * seed, 1, 7), seed)
        expected = samples.reference_transcripts(ranks[0].config, batches, device)
        arrived = dispatch_in_halves(ranks, batches)
        for ep, got in zip(ranks, arrived, strict=True):
            targets, y = ep.scatter_targets(got.handle), run_experts(ep, got)
            assert torch.equal(targets == 0, y[..., 0].isnan())
            write_rows(targets.flatten(), y.flatten(0, -2))
        results = combine_in_halves(ranks, [None] * 3, arrived, scattered=True, return_weights=return_weights)
        for result, record in zip(results, expected.values(), strict=True):
            assert torch.equal(result[0] if return_weights else result, record["out"])
            assert not return_weights or torch.equal(result[1], record["out_weights"])


def test_returned_weights_are_those_that_the_experts_left(backend, make_ranks, make_batches):
    ranks = make_ranks(backend)
    batches = make_batches(ranks)
    arrived = dispatch_in_halves(ranks, batches)
    ys = list(map(run_experts, ranks, arrived))
    for ep, got in zip(ranks, arrived, strict=True):
        got.topk_weights.masked_fill_(got.topk_ids // 3 != ep.rank, 0)
    for batch, (_, weights) in zip(
        batches, combine_in_halves(ranks, ys, arrived, return_weights=True), strict=True
    ):
        assert torch.equal(weights, batch.weights)


def test_two_batches_in_flight(backend, make_ranks, make_batches, expected_outs):
    ranks = make_ranks(backend, in_flight=2)
    first, second, third = (make_batches(ranks, seed=seed) for seed in range(3))
    waiting, arrived = dispatch_in_halves(ranks, first), dispatch_in_halves(ranks, second)
    outs = combine_in_halves(ranks, list(map(run_experts, ranks, arrived)), arrived)
    assert torch.equal(torch.cat(outs), expected_outs(ranks, second))
    assert torch.equal(torch.cat(round_in_halves(ranks, third)), expected_outs(ranks, third))
    outs = combine_in_halves(ranks, list(map(run_experts, ranks, waiting)), waiting)
    assert torch.equal(torch.cat(outs), expected_outs(ranks, first))


def test_a_handle_owns_its_routing_and_replays_it(backend, make_ranks, make_batches, expected_outs):
    ranks = make_ranks(backend, layout="sorted")
    batches = make_batches(ranks)
    expected = expected_outs(ranks, batches)
    arrived = dispatch_in_halves(ranks, batches)
    for batch in batches:
        batch.ids.zero_(), batch.weights.fill_(torch.nan)
    assert torch.equal(
        torch.cat(combine_in_halves(ranks, list(map(run_experts, ranks, arrived)), arrived)), expected
    )

    handles = [
        ep.dispatch_send(2 * b.x, handle=got.handle)
        for ep, b, got in zip(ranks, batches, arrived, strict=True)
    ]
    arrived = [ep.dispatch_recv(handle) for ep, handle in zip(ranks, handles, strict=True)]
    outs = combine_in_halves(ranks, list(map(run_experts, ranks, arrived)), arrived)
    assert torch.equal(torch.cat(outs), 2 * expected)


def test_the_driver_does_what_a_leg_does_not(
    kernels, monkeypatch, make_ranks, make_batches, assert_like_torch
):
    legs = connect.legs_of(kernels)
    idle = legs._replace(
        dispatch=dataclasses.replace(legs.dispatch, resets_counters=False),
        combine=dataclasses.replace(legs.combine, resets_counters=False, stages=False),
    )
    monkeypatch.setattr(connect, "legs_of", lambda backend: idle)
    ranks = make_ranks(kernels)
    for seed in range(2):
        assert_like_torch(ranks, make_batches(ranks, seed=seed))
