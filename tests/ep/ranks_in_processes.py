"""One rank of test_processes.py: ranks_in_processes.py SCENARIO RANK WORLD STORE BACKEND..."""

import contextlib
import dataclasses
import gc
import itertools
import os
import random
import sys
import time
import warnings
import weakref
from unittest import mock

import ep_shim
import pytest
import torch
import torch.distributed as dist
from ep_rounds import AMBIENT_STATES, whole_round

import moeyard as my
from moeyard.ep import cuda_ipc, peers, samples
from moeyard.ep.ranks import dispatch_whole, forked, on_streams, random_batch, run_experts
from moeyard.runtime.backends import BackendError

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TIMEOUT = 2.0


def config_for(backend, **options):
    experts = 3 * dist.get_world_size()
    return my.EPConfig(hidden=96, num_experts=experts, top_k=3, max_tokens=10, backend=backend, **options)


def checked_round(ep, seed):
    sizes = random.Random(seed).choices(range(11), k=ep.world)
    batches = [random_batch(ep.config, size, DEVICE, 10 * seed + rank) for rank, size in enumerate(sizes)]
    expected = samples.reference_transcripts(ep.config, batches, DEVICE)[ep.rank]["out"]
    assert torch.equal(whole_round(ep, batches[ep.rank]), expected)


def rounds(backends):
    for backend in backends:
        for layout in ("tokens", "sorted"):
            with my.ExpertParallel(config_for(backend, layout=layout), device=DEVICE) as ep:
                assert ep.backend == backend
                for seed in range(3):
                    time.sleep(random.random() / 50)
                    checked_round(ep, seed)
                ep.check()

    rank, config = dist.get_rank(), config_for(backends[-1])
    with pytest.raises(ValueError, match="max_tokens is 10 on rank 0 but 11 on rank 1"):
        my.ExpertParallel(dataclasses.replace(config, max_tokens=10 + rank), device=DEVICE)
    with (
        mock.patch.dict(os.environ, MOEYARD_BACKEND="triton" if rank else "torch"),
        pytest.raises(ValueError, match="backend is 'torch' on rank 0 but 'triton' on rank 1"),
    ):
        my.ExpertParallel(config_for(None), device=DEVICE)

    far_apart = mock.patch.object(peers, "machine_name", lambda: str(rank))
    no_access = (
        mock.patch.object(peers, "_open", side_effect=OSError("no access")) if rank else mock.MagicMock()
    )
    for obstacle, reason in ((far_apart, "several machines"), (no_access, "no access")):
        with obstacle, warnings.catch_warnings(action="ignore"):
            with pytest.raises(BackendError, match=reason):
                my.ExpertParallel(config, device=DEVICE)
            with my.ExpertParallel(config_for(None), device=DEVICE) as ep:
                assert ep.backend == "torch"
                checked_round(ep, 0)
    dist.barrier()


def lose_rank_1(backends, leave):
    ops = [my.ExpertParallel(config_for(backend, timeout=TIMEOUT), device=DEVICE) for backend in backends]
    survivors = dist.new_group([0, 2])
    batch = random_batch(ops[0].config, 5, DEVICE, 0)
    whole_round(my.ExpertParallel.local(config_for("torch"), 1, DEVICE)[0], batch)  # loads torch's kernels
    dist.barrier()
    if dist.get_rank() == 1:
        leave()
        os._exit(0)
    for ep in ops:
        dist.barrier(survivors)
        with pytest.raises(my.PeerTimeout) as caught:
            whole_round(ep, batch)
            ep.check()
        assert caught.value.ranks == (1,)
        ep.close()
    config = dataclasses.replace(config_for(backends[-1]), num_experts=6)
    with my.ExpertParallel(config, survivors, device=DEVICE) as ep:
        checked_round(ep, 0)
    dist.barrier(survivors)


def late(backends):
    """Rank 1 comes while the others are still asking who is missing."""
    (backend,) = backends
    ep = my.ExpertParallel(config_for(backend, timeout=TIMEOUT), device=DEVICE)
    batch = random_batch(ep.config, 5, DEVICE, 0)
    whole_round(ep, batch)
    time.sleep((0, 1.25 * TIMEOUT, 0.2 * TIMEOUT)[ep.rank])
    for _ in range(2):
        with pytest.raises(my.PeerTimeout) as caught:
            whole_round(ep, batch)
        assert caught.value.ranks == (1,)


def swapped(backends):
    """Each rank takes its halves of two batches in an order of its own. Steps are the calls of a round."""
    orders = ["01010101", "01101010", "00110110"]
    for backend in backends:
        with my.ExpertParallel(config_for(backend, in_flight=2), device=DEVICE) as ep:
            batches = [
                [random_batch(ep.config, 5, DEVICE, 3 * i + r) for r in range(ep.world)] for i in (0, 1)
            ]
            steps = [checked_halves(ep, each) for each in batches]
            for index in orders[ep.rank]:
                next(steps[int(index)], None)
            assert [each.gi_frame for each in steps] == [None, None]

    ops = [my.ExpertParallel(config_for("torch", in_flight=2), device=DEVICE) for _ in range(3)]
    rank, batch = ops[0].rank, random_batch(ops[0].config, 5, DEVICE, 0)
    with pytest.raises(ValueError, match=f"{'rank 0, rank 2' if rank == 1 else 'rank 1'} waited on another"):
        whole_round(ops[rank == 1], batch)
    arrived = [ops[2].dispatch(batch.x, batch.ids, batch.weights) for _ in range(2)]
    for _ in range(2):
        with pytest.raises(ValueError, match="waited for another batch"):
            ops[2].combine(arrived[rank == 1].tokens, arrived[rank == 1].handle)


def checked_halves(ep, batches):
    expected = samples.reference_transcripts(ep.config, batches, DEVICE)[ep.rank]["out"]
    handle = ep.dispatch_send(*vars(batches[ep.rank]).values())
    yield
    got = ep.dispatch_recv(handle)
    yield
    ep.combine_send(run_experts(ep, got), handle)
    yield
    assert torch.equal(ep.combine_recv(handle), expected)


def ambient(backends):
    for backend, state in itertools.product(backends, AMBIENT_STATES.values()):
        config = config_for(backend)
        batches = [random_batch(config, 5, DEVICE, rank) for rank in range(dist.get_world_size())]
        expected = samples.reference_transcripts(config, batches, DEVICE)[dist.get_rank()]["out"]
        with state(DEVICE):
            ep = my.ExpertParallel(config, device=DEVICE)
            got = dispatch_whole(ep, batches[ep.rank])
        y = run_experts(ep, got)
        with state(DEVICE), ep:
            out = ep.combine(y, got.handle)
        assert torch.equal(out, expected)


def shared_gpu(backends):
    """Two ops that each ask for most of the GPU, on two streams, reached in opposite order."""
    (backend,) = backends
    shape = {"hidden": 1024, "num_experts": 8, "top_k": 4, "max_tokens": 256}
    config, rank = my.EPConfig(**shape, backend=backend, timeout=5), dist.get_rank()
    batches = [[random_batch(config, 256, DEVICE, 2 * op + r) for r in (0, 1)] for op in (0, 1)]
    expected = [samples.reference_transcripts(config, each, DEVICE)[rank]["out"] for each in batches]
    reserved = torch.cuda.memory_allocated()
    ops = [my.ExpertParallel(config, device=DEVICE) for _ in batches]
    assert torch.cuda.memory_allocated() - reserved < my.ExpertParallel.arena_bytes(config, 2)
    streams, order = [torch.cuda.Stream() for _ in ops], (rank, 1 - rank)
    for op in (0, 1):
        assert torch.equal(whole_round(ops[op], batches[op][rank]), expected[op])  # which loads the kernels

    arrived = [ep.dispatch(*vars(each[rank]).values()) for ep, each in zip(ops, batches, strict=True)]
    ys, handles = list(map(run_experts, ops, arrived)), [got.handle for got in arrived]
    del arrived  # whose views would keep the arenas
    with forked(streams):
        outs = on_streams(streams, lambda op: ops[op].combine(ys[op], handles[op]), order)
    for op, out in zip(order, outs, strict=True):
        ops[op].check()
        assert torch.equal(out, expected[op])
        ops[op].close()
    dist.barrier()
    cuda_ipc.release_unused()
    assert cuda_ipc._unused == []


def main(scenario, rank, world, store, *backends):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=int(world))
    with ep_shim.native_on_cpu() if DEVICE.type == "cpu" else contextlib.nullcontext():
        if scenario in ("dead", "idle"):
            lose_rank_1(backends, lambda: time.sleep(2 * TIMEOUT if scenario == "idle" else 0))
        else:
            globals()[scenario](backends)
    # A thread of gloo that frees a tensor while Python exits aborts the process. They end with their group,
    # which caught errors still hold in cycles.
    group = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    gc.collect()
    assert group() is None


if __name__ == "__main__":
    main(*sys.argv[1:])
