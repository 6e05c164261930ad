"""The indexer's refusals, scratch memory, samples and benchmark."""

import json

import pytest
import torch
from typer.testing import CliRunner

import moeyard as my
from moeyard.attention.indexer.inputs import Shape, random_call
from moeyard.cli.main import app
from moeyard.runtime.device import H100
from moeyard.runtime.ops import OPS
from moeyard.runtime.plan import Plan
from moeyard.verify import sweep

CPU = torch.device("cpu")
NAMES = ["index_append", "index_scores", "index_top_k", "top_k"]


def bytes_of(*shape):
    return torch.zeros(shape, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"q": torch.zeros(2, 64, 128)}, "q has dtype torch.float32"),
        ({"q": torch.zeros(2, 64, 64).half()}, r"q has shape \[2, 64, 64\]"),
        ({"weights": torch.zeros(2, 32)}, r"weights has shape \[2, 32\]; expected \[2, 64\]"),
        ({"cache": bytes_of(3, 64, 128)}, r"expected \[pages, page_size, 132\]"),
        ({"cache": bytes_of(3, 64, 136)[..., :132]}, "expected dense pages"),
        ({"cache": bytes_of(3, 133)[:, None, :132]}, "4-byte boundary"),
        ({"block_table": torch.zeros(3, 2).int()}, "block_table has shape"),
        ({"block_table": torch.zeros(2, 16385).int()}, "unless max_context is less"),
        ({"seq_lens": torch.zeros(2)}, "seq_lens has dtype"),
        ({"qo_indptr": torch.arange(3)}, "qo_indptr needs max_queries"),
        ({"lengths": torch.arange(3)}, "lengths has shape"),
        ({"k": 4097}, "k is 4097; expected 0 to 4096"),
        ({"out": torch.zeros(2, 8).int()[:, ::2]}, "expected dense rows"),
    ],
)
def test_bad_arguments_are_named(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        my.index_top_k(**random_call(Shape((9, 9)), CPU) | {"k": 4} | changes)


@pytest.mark.parametrize(
    ("scores", "message"),
    [
        (torch.zeros(1, 9).half(), "scores has dtype"),
        (torch.zeros(1).expand(1, 2**20 + 1), "the limit is 1048576"),
    ],
)
def test_top_k_refuses_other_scores(scores, message):
    with pytest.raises((TypeError, ValueError), match=message):
        my.top_k(scores, 2)


def test_only_torch_takes_more_than_64_heads():
    call = random_call(Shape((9,), 65), CPU)
    assert my.index_top_k(**call, k=2, backend="torch").shape == (1, 2)
    with pytest.raises(my.BackendError, match="up to 64 heads, not 65"):
        Plan(H100).add(my.index_scores, **call, backend="triton")


@pytest.mark.parametrize("backend", ["triton", "native"])
@pytest.mark.parametrize(("context", "k"), [(163840, 2048), (163840, 4096), (16448, 4096), (1 << 20, 4096)])
def test_a_long_prefill_needs_under_256_mib(backend, context, k):
    call = random_call(Shape((9,)), CPU) | {
        "q": torch.empty(8192, 64, 128, dtype=torch.float8_e4m3fn),
        "weights": torch.empty(8192, 64),
        "block_table": torch.empty(1, context // 64, dtype=torch.int32),
    }
    plan = Plan(H100)
    result = plan.add(my.index_top_k, **plan.stand_ins(call), k=k, backend=backend)
    assert plan.scratch_bytes(result) < 256 << 20


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.hopper)])
def test_the_kernels_pass_every_sample(device, backend, name):
    checks = list(sweep.checks(name, device, backend))
    assert len(checks) >= len(list(OPS[name].samples(device))) and all(check.passed for check in checks)


def bench(line, device):
    command = ["bench", "indexer", *line.split(), "--json", "--device", device]
    result = CliRunner().invoke(app, command, catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return {group["name"]: group["shapes"] for group in json.loads(result.stdout)["groups"]}


def test_the_benchmark_checks_what_it_times():
    groups = bench("--quick", "cpu") | bench("1,5,16,70", "cpu")
    assert list(groups) == [
        "Index scores, paged",
        "Top-k, random scores",
        "Top-k, crowded scores",
        "Index scores, prefill",
    ]
    assert list(groups["Top-k, crowded scores"][0]["peers_us"]) == ["torch.topk"]


@pytest.mark.parametrize(
    ("line", "message"),
    [("1,2", "ROWS,CONTEXT,K"), ("1,8,9", "at most CONTEXT"), ("999999,1,64,999999", "GiB")],
)
def test_the_benchmark_refuses_a_bad_shape(line, message):
    with pytest.raises(ValueError, match=message):
        bench(line, "cpu")
