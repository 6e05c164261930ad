"""One rank of test_processes.py: ranks_in_processes.py SCENARIO RANK WORLD STORE BACKEND..."""

import contextlib
import dataclasses
import os
import random
import sys
import time
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import moeyard as my
from moeyard.ep import peers
from moeyard.runtime.backends import BackendError
from moeyard.testing import ep as ep_testing
from moeyard.testing import ep_shim, interpreter
from moeyard.testing.ep_ranks import random_batch, whole_round

DEVICE = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
TIMEOUT = 2.0


def config_for(backend, **options):
    experts = 3 * dist.get_world_size()
    return my.EPConfig(hidden=96, num_experts=experts, top_k=3, max_tokens=10, backend=backend, **options)


def checked_round(ep, seed):
    sizes = random.Random(seed).choices(range(11), k=ep.world)
    batches = [random_batch(ep.config, size, DEVICE, 10 * seed + rank) for rank, size in enumerate(sizes)]
    expected = ep_testing.reference_transcripts(ep.config, batches, DEVICE)[ep.rank]["out"]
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
        start = time.monotonic()
        with pytest.raises(my.PeerTimeout) as caught:
            whole_round(ep, batch)
            ep.check()
        assert caught.value.ranks == (1,)
        assert time.monotonic() - start < 2 * TIMEOUT
        ep.close()
    config = dataclasses.replace(config_for(backends[-1]), num_experts=6)
    with my.ExpertParallel(config, survivors, device=DEVICE) as ep:
        checked_round(ep, 0)
    dist.barrier(survivors)


def main(scenario, rank, world, store, *backends):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=int(rank), world_size=int(world))
    with ep_shim.native_on_cpu() if DEVICE.type == "cpu" else contextlib.nullcontext():
        interpreter.install()
        if scenario == "rounds":
            rounds(backends)
        else:
            lose_rank_1(backends, lambda: time.sleep(2 * TIMEOUT if scenario == "idle" else 0))


if __name__ == "__main__":
    main(*sys.argv[1:])
