"""An `out` that overlaps an input gives the right result, and one that overlaps itself is refused."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import moeyard as my
from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.moe.samples import random_mxfp4
from moeyard.runtime.aliasing import OutGuard
from moeyard.runtime.checks import repeats_elements
from moeyard.runtime.device import H100
from moeyard.runtime.plan import Plan
from moeyard.runtime.trees import tensors_in

MEMORY = torch.arange(512, dtype=torch.int16)  # each element holds its own position
axes = st.lists(st.tuples(st.integers(1, 4), st.integers(0, 24)), min_size=1, max_size=3)
views = st.builds(
    lambda axes, start: MEMORY.as_strided(*zip(*axes, strict=True), start), axes, st.integers(0, 99)
)


def collides(out, other):
    plan = Plan(H100)
    stand_ins = plan.stand_ins((out, other))
    plan.copy(*stand_ins)
    return OutGuard(plan, stand_ins[0]).collides([out.data_ptr(), other.data_ptr()])


@given(views, views)
def test_every_shared_element_is_seen(out, other):
    assert collides(out, other) or set(out.flatten().tolist()).isdisjoint(other.flatten().tolist())


@given(views)
def test_every_repeated_element_is_seen(view):
    assert repeats_elements(view) or len(view.unique()) == view.numel()


def test_neighbours_and_halves_of_rows_need_no_copy():
    rows = MEMORY.view(4, 8, 16)
    assert not collides(rows[:2], rows[2:]) and not collides(rows[:, :3], rows[:, 3:])
    assert not collides(rows[..., 10:], rows[..., :10]) and collides(rows[..., 9:], rows[..., :10])


@pytest.mark.parametrize("shift", [0, 1])
def test_a_product_over_its_own_input(device, backend, shift):
    memory = torch.randn(161, 256, device=device).bfloat16()
    w, a, out = my.pack_weight(random_mxfp4((256, 256), device)), memory[:160], memory[shift:][:160]
    expected = my.gemm(a, w, backend=backend)
    assert my.gemm(a, w, out=out, backend=backend) is out and torch.equal(out, expected)


def test_rows_that_no_expert_has_keep_their_values(device, backend):
    a, counts = torch.randn(2, 5, 64, device=device).bfloat16(), torch.tensor([2, 5], device=device)
    w = my.pack_weight(random_mxfp4((2, 64, 64), device))
    expected = my.grouped_gemm(a, w, counts=counts, out=a.clone(), backend=backend)
    assert torch.equal(my.grouped_gemm(a, w, counts=counts, out=a, backend=backend), expected)


def test_attention_over_its_own_queries(device, backend):
    inputs = Inputs(Shape((70, 130, 3)), device)
    expected, expected_lse = inputs.run(backend=backend)
    out, lse = inputs.run(backend=backend, out=inputs.q[..., :512])
    assert out.data_ptr() == inputs.q.data_ptr()
    assert torch.equal(out, expected) and torch.equal(lse, expected_lse)


@pytest.mark.parametrize(
    ("name", "place"),
    [
        ("sparse_mla", lambda q, out: q[..., :512]),
        ("index_scores", lambda q, out: q.flatten(1).view(torch.float32)[:, : out.shape[1]]),
        ("index_top_k", lambda q, out: q.flatten(1).view(torch.int32)[:, : out.shape[1]]),
        ("top_k", lambda scores, out: scores.view(torch.int32)[:, : out.shape[1]]),
    ],
)
def test_a_sparse_op_over_its_first_argument(device, calls, backend, name, place):
    call = calls[name](device)
    expected = tensors_in(call(backend=backend))[0]
    out = place(call.args[0], expected)
    assert tensors_in(call(out=out, backend=backend))[0] is out and torch.equal(out, expected)


def test_a_layer_writes_over_its_tokens_without_a_copy(device, calls, monkeypatch):
    call = calls["moe with everything"](device)
    expected = call()
    monkeypatch.setattr("moeyard.runtime.memo.Memo._run_apart", None)
    assert torch.equal(call(out=call.args[0]), expected)


@pytest.mark.parametrize(
    "name", ["gemm", "mla_decode", "sparse_mla", "index_scores", "index_top_k", "top_k", "moe"]
)
def test_rows_that_overlap_are_refused(device, calls, name):
    call = calls[name](device)
    out = tensors_in(call())[0]
    strides = (out.stride(0) // 2, *out.stride()[1:])
    with pytest.raises(ValueError, match=r"out has strides .* not overlap"):
        call(out=out.as_strided(out.shape, strides))
