import math

import pytest
import torch

import moeyard as my
from moeyard.attention.cache.samples import dequantize_584
from moeyard.attention.sparse.inputs import Inputs, Shape, attend
from moeyard.attention.sparse.samples import compare_sparse_mla
from moeyard.bench import sparse as bench
from moeyard.verify import sweep

CACHES = ["bf16", "fp8_656", "fp8_584"]


def assert_close(result, expected):
    assert [each for each in compare_sparse_mla(result, expected) if not each.size <= each.limit] == []


def test_the_samples_pass(device, backend):
    """They have -1 at the start, middle and end, lists of nothing else, and NaN in all other slots."""
    checks = list(sweep.checks("sparse_mla", device, backend))
    assert len(checks) >= 16 and [check for check in checks if not check.passed] == []


def test_the_inputs_hold_what_breaks_other_libraries():
    given = Inputs(Shape(3, 1, (70,)), torch.device("cpu")).arguments
    rows, indices = given["kv"].flatten(0, 1), given["indices"]
    masked = (indices < 0) | (indices >= len(rows))
    assert masked[0, [0, 35, 69]].all() and masked[2].all() and (indices == -1).any()
    assert (~rows.isnan().any(dim=1)).nonzero()[:, 0].tolist() == indices[~masked].unique().tolist()
    assert rows[0].isnan().all()


@pytest.mark.parametrize("splits", [1, 3])
def test_sinks_of_any_size_apply_once(device, backend, splits):
    inputs = Inputs(Shape(3, 4, (64, 100), sinks=True), device)
    inputs.arguments["sinks"][:3] = torch.tensor([-math.inf, 1e4, math.inf])
    out, lse = inputs.run(backend=backend, config=f"splits={splits}")
    plain = inputs.run(backend=backend, config=f"splits={splits}", sinks=None)
    assert torch.equal(lse, plain[1]) and torch.equal(out[:, 0], plain[0][:, 0]) and (out[:, 1:3] == 0).all()
    inputs.arguments["sinks"][2] = 1e4  # the oracle cannot subtract infinities
    assert_close((out, lse), inputs.expected())


def test_merged_lists_with_a_sink_are_one_softmax(device, backend):
    inputs = Inputs(Shape(3, 4, (30, 20), sinks=True), device)
    given = inputs.arguments
    states = [
        my.sparse_mla(
            given["q"], given[f"{each}kv"], given[f"{each}indices"], softmax_scale=given["softmax_scale"]
        )
        for each in ("", "extra_")
    ]
    merged = my.merge_states(*zip(*states, strict=True), sinks=given["sinks"], backend=backend)
    assert_close(merged, inputs.expected())


def test_bad_int64_values_on_the_device_are_masked(device, backend):
    kv, q = (torch.randn(*shape, 576, device=device).bfloat16() for shape in ((4, 2), (3, 2)))
    huge = 1 << 32  # whose low half would be in range
    table = torch.tensor([[3, -1, huge + 1, 4, 0]], device=device)
    indices = torch.tensor([[1, 2, 4, 6, huge, -huge, 10, 9, 1]] * 3, device=device)
    result = my.sparse_mla(
        *(q, kv, indices),
        softmax_scale=0.05,
        lengths=torch.tensor([huge, -1, 9], device=device),
        block_table=table,
        request_ids=torch.tensor([0, 0, huge], device=device),
        backend=backend,
    )
    seen = kv[[3, 0, 3], [1, 1, 1]]  # a repeated index counts twice
    expected = [attend(q[token], seen[:count], 0.05, None, 512) for token, count in enumerate((3, 0, 0))]
    assert_close(result, [*map(torch.stack, zip(*expected, strict=True))])


def test_without_request_ids_requests_have_equally_many_tokens(device, backend):
    inputs = Inputs(Shape(4, 2, (9,), tables=True, holes=False), device)
    inputs.arguments["kv"].nan_to_num_(1)
    ids = torch.tensor([0, 0, 1, 1], device=device)
    assert_close(inputs.run(request_ids=None, backend=backend), inputs.run(request_ids=ids, backend="torch"))


@pytest.mark.parametrize("empty", ["tokens", "k", "pages"])
def test_empty_is_legal(device, backend, empty):
    tokens, k, pages = (0 if name == empty else 2 for name in ("tokens", "k", "pages"))
    q, kv = (torch.ones(count, 4, 576, dtype=torch.bfloat16, device=device) for count in (tokens, pages))
    indices = torch.zeros(tokens, k, dtype=torch.int32, device=device)
    out, lse = my.sparse_mla(q, kv, indices, softmax_scale=1, backend=backend)
    assert out.shape == (tokens, 4, 512) and (out == 0).all() and (lse == -math.inf).all()


def test_a_batch_invariant_token_ignores_the_others(device, backend):
    inputs = Inputs(Shape(3, 8, (130,), "fp8_656"), device)
    inputs.arguments["q"][0] = math.nan
    alone = {name: inputs.arguments[name][1:2] for name in ("q", "indices")}
    together, single = (inputs.run(**each, batch_invariant=True, backend=backend) for each in ({}, alone))
    assert all(torch.equal(a[1:2], b) for a, b in zip(together, single, strict=True))


def test_appended_planar_rows_of_very_different_sizes(device, backend):
    sizes = torch.tensor([1e-6, 0, 1, 30, 1e-3, 1, 4], device=device).repeat_interleave(64)
    latent, rope = torch.randn(6, 448, device=device) * sizes, torch.randn(6, 64, device=device).bfloat16()
    latent[1] *= 1e-5  # so that its 16-bit columns are its largest
    slots = torch.tensor([5, -1, 0, 3, 6, 2], device=device).roll(2)
    memory = torch.full((2, 3, 1728), 255, dtype=torch.uint8, device=device)
    kv, reference = memory[:, :, : 2 * 584].unflatten(2, (2, 584))
    my.mla_append(kv, latent, rope, slots, backend=backend)
    my.mla_append(reference, latent, rope, slots, backend="torch")
    assert torch.equal(memory[0], memory[1]) and (memory[:, :, 2 * 584 :] == 255).all()

    kept = (slots >= 0) & (slots < 6)
    keys = dequantize_584(kv).flatten(0, 1)[slots[kept]]
    groups, wanted = keys[:, :448].unflatten(1, (7, 64)), latent[kept].unflatten(1, (7, 64))
    assert ((groups - wanted).norm(dim=2) <= 0.04 * wanted.norm(dim=2)).all()
    assert torch.equal(keys[:, 448:], rope[kept].double())
    q = torch.randn(1, 4, 512, device=device).bfloat16()
    result = my.sparse_mla(q, kv, slots[None], softmax_scale=0.01, backend=backend)
    assert_close(result, [each[None] for each in attend(q[0], keys, 0.01, None, 512)])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"indices": torch.zeros(3, 4, dtype=torch.int32)}, r"indices has shape \[3, 4\]; expected \[2, k\]"),
        ({"sinks": torch.zeros(4).half()}, "sinks has dtype"),
        ({"extra_lengths": torch.zeros(2, dtype=torch.int32)}, "need extra_kv"),
        ({"extra_kv": torch.zeros(1, 1, 576).bfloat16()}, "extra_indices is a NoneType"),
        ({"extra_kv": torch.zeros(1, 1, 576), "extra_indices": torch.zeros(2, 1).int()}, "kv's format, bf16"),
        ({"kv": torch.zeros(1, 2, 584, dtype=torch.uint8)}, r"584-byte pages need 512 \+ 0"),
        ({"request_ids": torch.zeros(2, dtype=torch.int32)}, "expected block_table too"),
        ({"block_table": torch.zeros(3, 1, dtype=torch.int32)}, "a multiple of the batch, 3"),
        ({"kv_scale": torch.ones(2)}, "kv_scale has 2 values"),
        ({"kv": torch.zeros(1, 1, 576).bfloat16().expand(1 << 20, 1 << 11, 576)}, "slots; the limit is"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Inputs(Shape(2, 4, (4,)), torch.device("cpu")).run(**changes)


def test_the_benchmark_checks_all_that_it_times(device):
    own = bench.measure_shapes(["2,4,64,64"], device, "triton", "fp8_584", ["splits=2"])
    measurements = [*bench.measure(torch.device("cpu"), None, quick=False), *own]
    assert all(each.passed and each.time_us > 0 for each in measurements)
    assert "splits=2" in measurements[-1].peers_us


@pytest.mark.hopper
@pytest.mark.parametrize("splits", [1, 4])
@pytest.mark.parametrize(
    ("cache", "rows"), [(cache, rows) for cache in CACHES for rows in (16, 32, 64)] + [("fp8_584", 48)]
)
def test_each_tile_of_heads_on_hopper(device, cache, rows, splits):
    inputs = Inputs(Shape(70, 100, (128, 380), cache, lengths=True, sinks=True), device)
    assert_close(inputs.run(backend="native", config=f"rows={rows},splits={splits}"), inputs.expected())


@pytest.mark.hopper
@pytest.mark.parametrize("rows", [16, 64])
@pytest.mark.parametrize("cache", [*CACHES, "fp8"])
def test_each_triton_tile_on_hopper(device, cache, rows):
    inputs = Inputs(Shape(9, 100, (130, 380), cache, lengths=True, sinks=True, tables=True), device)
    assert_close(inputs.run(backend="triton", config=f"rows={rows},splits=1"), inputs.expected())


@pytest.mark.parametrize(
    "shape",
    [
        Shape(3, 3, (70,), widths=(20, 0)),
        Shape(3, 3, (70,), "fp8", widths=(320, 128)),
        Shape(3, 3, (70,), "fp16"),
        Shape(3, 3, (70,), "fp8_656", "fp16"),
    ],
    ids=str,
)
def test_widths_and_types_that_only_triton_takes(device, shape):
    inputs = Inputs(shape, device)
    assert_close(inputs.run(backend="triton"), inputs.expected())


def test_triton_takes_planar_pages_at_any_even_stride(device):
    inputs = Inputs(Shape(3, 3, (70,), "fp8_584", page_sizes=(2, 2)), device)
    kv = inputs.arguments["kv"]
    moved = kv.new_empty(len(kv), 2 * 584 + 2)[:, 2:].unflatten(1, (2, 584)).copy_(kv)
    assert_close(inputs.run(kv=moved, backend="triton"), inputs.expected())


@pytest.mark.gpu
@pytest.mark.parametrize("cache", CACHES)
def test_a_cache_past_4_gib(device, backend, cache):
    inputs = Inputs(Shape(3, 16, (100,), cache), device)
    kv, indices = inputs.arguments["kv"], inputs.arguments["indices"]
    skipped = (5 << 30) // (kv.stride(0) * kv.element_size())
    large = torch.empty_strided(
        (skipped + len(kv), *kv.shape[1:]), kv.stride(), dtype=kv.dtype, device=device
    )
    large[skipped:] = kv
    moved = torch.where(indices < 0, indices, indices + skipped * kv.shape[1])
    assert_close(inputs.run(kv=large, indices=moved, backend=backend), inputs.expected())


@pytest.mark.gpu
def test_a_graph_replays_with_new_indices_and_lengths(device, backend):
    if backend == "torch":
        pytest.skip("it reads the lists on the host")
    first, second = (
        Inputs(Shape(5, 16, (128, 380), "fp8_584", lengths=True), device, seed) for seed in (0, 1)
    )
    first.run(backend=backend)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = first.run(backend=backend)
    for name, value in second.arguments.items():
        if isinstance(value, torch.Tensor):
            first.arguments[name].copy_(value)
    graph.replay()
    assert_close(result, second.expected())
