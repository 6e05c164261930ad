import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import moeyard as my
from moeyard.moe.samples import DEEPSEEK_V3_ROUTING, DEEPSEEK_V4_ROUTING, ROUTE_LIMIT, by_expert, exact_route
from moeyard.runtime.accuracy import worst_row_error


@pytest.mark.parametrize(
    ("experts", "top_k", "biased", "options"),
    [
        (32, 8, False, {}),
        (5, 5, False, {"normalize": False}),
        (256, 8, True, DEEPSEEK_V3_ROUTING),
        (160, 6, False, {"groups": 8, "top_groups": 3, "normalize": False, "scale": 16.0}),
        (384, 8, True, {"scoring": "sigmoid"}),
        (384, 6, True, DEEPSEEK_V4_ROUTING),
        (60, 4, True, {"scoring": "sqrtsoftplus", "groups": 6, "top_groups": 2}),
        (1024, 32, True, {"scoring": "sigmoid", "groups": 32, "top_groups": 5}),
    ],
)
def test_matches_the_oracle(device, backend, experts, top_k, biased, options):
    logits = torch.randn(6, experts + 3, device=device)[:, 3:]
    options = options | {"bias": torch.randn(experts, device=device) - 1 if biased else None}
    ids, weights = my.route(logits, top_k, backend=backend, **options)
    assert (ids.dtype, weights.dtype) == (torch.int32, torch.float32)
    expected = exact_route(logits, top_k, **options)
    assert worst_row_error(by_expert(ids, weights, experts), expected) < ROUTE_LIMIT


@settings(max_examples=8)
@given(data=st.data(), groups=st.integers(1, 7), size=st.integers(2, 40), sigmoid=st.booleans())
def test_any_grouping(device, backend, data, groups, size, sigmoid):
    top_groups = data.draw(st.integers(1, groups))
    top_k = data.draw(st.integers(1, min(9, size * top_groups)))
    dtype = data.draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32]))
    logits = torch.randn(3, groups * size, device=device).to(dtype)
    options = {"scoring": "sigmoid" if sigmoid else "softmax", "groups": groups, "top_groups": top_groups}
    chosen = by_expert(*my.route(logits, top_k, backend=backend, **options), groups * size)
    assert worst_row_error(chosen, exact_route(logits, top_k, **options)) < ROUTE_LIMIT


def test_best_comes_first_and_ties_go_to_the_lower_id(device, backend):
    logits = torch.zeros(1, 70, device=device)
    logits[0, [66, 40, 2]] = torch.tensor([2.0, 1.0, 1.0], device=device)
    assert my.route(logits, 5, backend=backend)[0].tolist() == [[66, 2, 40, 0, 1]]


@pytest.mark.parametrize("options", [{}, DEEPSEEK_V3_ROUTING, DEEPSEEK_V4_ROUTING])
def test_bad_logits_stay_in_their_row_and_give_valid_ids(device, backend, options):
    logits = torch.randn(4, 256, device=device)
    logits[0, 77], logits[1], logits[2, 3:] = torch.nan, -torch.inf, -torch.inf
    ids, weights = my.route(logits, 8, backend=backend, **options)
    assert all(len(set(row)) == 8 and set(row) <= set(range(256)) for row in ids.tolist())
    assert weights[0].isnan().all()
    expected = exact_route(logits[2:], 8, **options)
    assert worst_row_error(by_expert(ids, weights, 256)[2:], expected) < ROUTE_LIMIT


@pytest.mark.parametrize("hashed", [False, True])
def test_deepseek_v4_as_in_transformers(device, backend, hashed):
    v4 = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")
    config = v4.DeepseekV4Config(hidden_size=16, vocab_size=50)
    router = (v4.DeepseekV4HashRouter if hashed else v4.DeepseekV4TopKRouter)(config).to(device)
    router.requires_grad_(False).weight.normal_()
    x, tokens = torch.randn(7, 16, device=device), torch.randint(50, (7,), device=device)
    if hashed:
        options = {"ids": router.tid2eid.random_(router.num_experts)[tokens]}
    else:
        options = {"bias": router.e_score_correction_bias.normal_()}
    logits, their_weights, their_ids = router(x, tokens) if hashed else router(x)
    options |= {"scoring": config.scoring_func, "scale": config.routed_scaling_factor}
    ours = by_expert(*my.route(logits, router.top_k, backend=backend, **options), router.num_experts)
    assert worst_row_error(ours, by_expert(their_ids, their_weights, router.num_experts)) < ROUTE_LIMIT


def test_sqrtsoftplus_of_large_and_small_logits(device, backend):
    logits = torch.tensor([[-60.0, -18, -16, -9, -1e-3, 0, 19, 21, 200, 1e30]], device=device).T
    options = {"scoring": "sqrtsoftplus", "normalize": False}
    weights = my.route(logits, 1, backend=backend, **options)[1]
    assert worst_row_error(weights, exact_route(logits, 1, **options)) < ROUTE_LIMIT


@pytest.mark.parametrize("scoring", ["softmax", "sqrtsoftplus"])
def test_given_ids_keep_their_order_and_bad_ones_are_skipped(device, backend, scoring):
    logits = torch.randn(4, 70, device=device)
    logits[3, 5] = torch.nan
    given = [[69, 0, 69], [70, 33, -5], [2**32 + 1, 2**30, -(2**63)], [5, -1, 6]]
    given = torch.tensor(given, device=device).T.contiguous().T
    ids, weights = my.route(logits, 3, scoring=scoring, ids=given, backend=backend)
    assert ids.tolist() == [[69, 0, 69], [-1, 33, -1], [-1, -1, -1], [5, -1, 6]]
    assert not weights[ids < 0].any() and weights[3, 0].isnan()
    expected = exact_route(logits[:2], 3, scoring=scoring, ids=given)
    assert worst_row_error(by_expert(ids, weights, 70)[:2], expected) < ROUTE_LIMIT


def test_no_tokens(device, backend):
    ids, weights = my.route(torch.empty(0, 8, device=device), 2, backend=backend)
    assert ids.shape == weights.shape == (0, 2)


@pytest.mark.parametrize(
    ("shape", "top_k", "options", "message"),
    [
        ((8,), 2, {}, "logits has shape"),
        ((1, 1025), 2, {}, "1025 experts"),
        ((1, 8), 9, {}, "top_k is 9; expected 1 to 8"),
        ((1, 8), 5, {"groups": 4, "top_groups": 2}, "top_k is 5; expected 1 to 4"),
        ((1, 8), 2, {"groups": 3}, "divisor"),
        ((1, 8), 2, {"scoring": "tanh"}, "scoring is 'tanh'"),
        ((1, 8), 2, {"scoring": "sigmoid", "groups": 8, "top_groups": 2}, "at least two"),
        ((1, 8), 2, {"bias": torch.zeros(7)}, "bias has shape"),
        ((1, 8), 3, {"ids": torch.tensor([[0, 1]])}, "ids has shape"),
        ((1, 8), 2, {"ids": torch.tensor([[0, 1]]), "bias": torch.zeros(8)}, "bias came with ids"),
        (
            (1, 8),
            2,
            {"ids": torch.tensor([[0, 1]]), "groups": 2, "top_groups": 1},
            "top_groups came with ids",
        ),
    ],
)
def test_refusals(shape, top_k, options, message):
    with pytest.raises(ValueError, match=message):
        my.route(torch.zeros(shape), top_k, **options)


def test_a_scale_that_is_no_number_is_named():
    with pytest.raises(TypeError, match="scale is a NoneType"):
        my.route(torch.zeros(2, 8), 2, scale=None)
