"""Builds each rank's engine: agrees on a config and a backend, and finds the peers."""

import dataclasses
import uuid
from typing import Any

import torch
import torch.distributed as dist

from moeyard.ep.batch import Engine
from moeyard.ep.config import EPConfig, Problem
from moeyard.ep.exchange import GroupExchange, LocalExchange, Mailboxes
from moeyard.ep.reference import TorchEngine
from moeyard.runtime.backends import choose_backend


def local_engines(problem: Problem, device: torch.device) -> tuple[str, list[Engine]]:
    backend = choose_backend(
        "ep", problem.config.backend, device, lambda name: "its kernels are not built yet"
    )
    boxes, timeout = Mailboxes(problem.world), problem.config.timeout
    ranks = range(problem.world)
    return backend, [TorchEngine(problem, r, LocalExchange(boxes, r, timeout), device) for r in ranks]


def group_engine(config: EPConfig, group: dist.ProcessGroup, device: torch.device) -> tuple[str, Engine]:
    problem = Problem(config, group.size())
    backend = choose_backend("ep", config.backend, device, lambda name: "its kernels are not built yet")
    everyone: list[Any] = [None] * problem.world
    dist.all_gather_object(everyone, (dataclasses.asdict(config), uuid.uuid4().hex), group)
    if any(each[0] != everyone[0][0] for each in everyone):
        raise ValueError("the ranks have different configs")
    exchange = GroupExchange(group, device, config.timeout, everyone[0][1])
    return backend, TorchEngine(problem, group.rank(), exchange, device)
