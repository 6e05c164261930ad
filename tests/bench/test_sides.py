import contextlib
import sys
import types
from collections import Counter
from itertools import permutations

import pytest
import torch

from moeyard.bench import mla, mla_peers, timing
from moeyard.bench.sides import Side, compare, library_side
from moeyard.tune.workloads import brief_time_us

CPU = torch.device("cpu")


@pytest.fixture
def replayed(monkeypatch):
    """Stands in for a GPU. Gives a maker of sides, and the list of what was replayed, by its time."""
    replayed, gpu = [], types.SimpleNamespace(now_us=0, captured=[])

    class Graph:
        def capture_begin(self):
            gpu.captured = self.calls_us = []

        def capture_end(self):
            gpu.captured = []

        def replay(self):
            gpu.now_us += sum(self.calls_us)
            replayed.append(self.calls_us[0])

    class Event:
        def __init__(self, enable_timing):
            self.synchronize = lambda: None

        def record(self):
            self.at_us = gpu.now_us

        def elapsed_time(self, later):
            return (later.at_us - self.at_us) / 1e3

    def side(name, us, result=0.0):
        return Side(name, [lambda: gpu.captured.append(us) or result], error_of=abs)

    idle = dict.fromkeys(("device", "stream", "synchronize", "empty_cache"), contextlib.nullcontext)
    for name, stand_in in (idle | {"CUDAGraph": Graph, "Event": Event}).items():
        monkeypatch.setattr(torch.cuda, name, stand_in)
    monkeypatch.setattr(timing, "_capture_stream", str)
    return side, replayed


def test_the_sides_take_turns(replayed):
    side, order = replayed
    found = compare("group", "shape", side("native", 10), [side("Peer", 30)], 1, torch.device("cuda"))
    assert order == ([30] * timing.REPLAYS_IN_TURN + [10] * timing.REPLAYS_IN_TURN) * timing.TURNS
    assert (found.time_us, found.peers_us, found.passed) == (
        pytest.approx(10),
        {"Peer": pytest.approx(30)},
        True,
    )


def test_each_side_follows_both_others_equally_often(replayed):
    side, order = replayed
    found = compare(
        "group", "shape", side("native", 10), [side("A", 20), side("B", 30)], 1, torch.device("cuda")
    )
    turns = order[:: timing.REPLAYS_IN_TURN]
    followers = Counter(zip(turns, [*turns[1:], turns[0]], strict=True))
    assert followers == dict.fromkeys(permutations((10, 20, 30), 2), timing.TURNS // 2)
    assert (found.time_us, found.peers_us) == (pytest.approx(10), pytest.approx({"A": 20, "B": 30}))


@pytest.mark.parametrize("error", [0.5, float("nan")])
def test_a_wrong_peer_gets_no_time_and_a_namesake_its_fastest(error, replayed):
    side, _ = replayed
    peers = [side("Wrong", 1, error), side("Twice", 20), side("Twice", 40)]
    found = compare("group", "shape", side("native", 10), peers, 1, torch.device("cuda"))
    assert (found.peers_us, list(found.wrong_peers)) == ({"Twice": pytest.approx(20)}, ["Wrong"])
    assert not found.passed


@pytest.mark.parametrize(("call_us", "replays"), [(10, 1 + 15), (200, 1 + 5), (900, 1 + 3)])
def test_the_tuner_replays_a_long_graph_less(call_us, replays, replayed):
    side, order = replayed
    assert brief_time_us(side("native", call_us).calls, torch.device("cuda")) == pytest.approx(call_us)
    assert len(order) == replays


def test_a_step_in_the_clock_favours_no_rival():
    slow, fast = [26, 39], [20, 30]
    first, second = timing.typical_times([slow, slow, [26, 30], fast, fast])
    assert second / first == pytest.approx(1.5) and 20 <= first <= 26


def test_a_library_that_refuses_a_shape_is_left_out():
    with pytest.warns(RuntimeWarning, match="Peer is left out.*ZeroDivisionError"):
        assert library_side("Peer", lambda: [lambda: 1 / 0], abs) == []


@pytest.mark.parametrize("ignores_rope", [False, True])
def test_flash_attention_is_given_the_same_problem(ignores_rope, monkeypatch):
    """Against a stand-in that computes what FlashAttention-3 documents, over whole pages as it does."""
    plans = []

    def attend(
        q, k, v, q_v, cu_seqlens_q, seqused_k, block_table, softmax_scale, scheduler_metadata, **options
    ):
        assert scheduler_metadata == 1 and options["causal"] and options["fa_version"] == 3
        outs = []
        for tokens, length, pages in zip(cu_seqlens_q.unfold(0, 2, 1), seqused_k, block_table, strict=True):
            keys, values = (each[pages.long()].flatten(0, 2).float() for each in (k, v))
            own = slice(*tokens.tolist())
            logits = q_v[own].float() @ values.T + (not ignores_rope) * q[own].float() @ keys.T
            ends = length - torch.arange(len(logits)).flip(0)
            hidden = torch.arange(len(keys)) >= ends[:, None, None]
            outs.append((softmax_scale * logits).masked_fill(hidden, -torch.inf).softmax(-1) @ values)
        return torch.cat(outs)

    library = types.SimpleNamespace(
        get_scheduler_metadata=lambda **sizes: plans.append(sizes) or len(plans),
        flash_attn_varlen_func=attend,
    )
    monkeypatch.setitem(sys.modules, "vllm", types.SimpleNamespace(vllm_flash_attn=library))
    monkeypatch.setattr(mla_peers, "is_installed", "vllm".__eq__)
    monkeypatch.setattr(mla_peers, "_is_hopper", lambda device: True)
    bench = mla._Bench(CPU, None, mla.standard_shape(1, 1, 1, 1, "bf16"))
    found = bench.against_peers("group", mla.standard_shape(3, 2, 4, 100, "bf16"))
    assert list(found.wrong_peers if ignores_rope else found.peers_us) == ["FlashAttention-3"]
    assert [(plan["headdim"], plan["headdim_v"], plan["num_splits"]) for plan in plans] == [(64, 512, 32)]
    assert bench.against_peers("group", mla.standard_shape(3, 2, 4, 100, "fp8")).peers_us == {}
