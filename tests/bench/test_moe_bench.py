import pytest
import torch

from moeyard.bench import moe
from moeyard.testing.accuracy import worst_row_error
from moeyard.testing.moe import Experts, random_routing

CPU = torch.device("cpu")


def test_every_measurement_is_checked_and_has_its_peer():
    results = list(moe.measure(CPU, None, quick=False))
    assert len(results) == 8 and all(result.passed and result.time_us > 0 for result in results)
    assert all(
        "transformers bf16" in result.peers_us for result in results if result.group.startswith("bf16")
    )


@pytest.mark.parametrize("model", moe.CPU_MODELS, ids=lambda model: model.name)
def test_the_peer_computes_the_same_function(model):
    experts = Experts.random(model.experts, model.hidden, model.inner, CPU, model.activation)
    x, (ids, weights) = torch.randn(5, model.hidden).bfloat16(), random_routing(5, model.experts, 2, CPU)
    out = moe._transformers_experts(model, experts)(x, ids.long(), weights)
    assert worst_row_error(out, experts.exact(x, ids, weights)) < 2e-2
