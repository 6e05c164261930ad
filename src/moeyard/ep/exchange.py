"""How the torch backend moves bytes: through mailboxes in one process, or `all_to_all` between many."""

import collections
import contextlib
import datetime
import threading
import time
from typing import Any, Protocol

import torch
import torch.distributed as dist

from moeyard.ep.errors import PeerTimeout

Channel = tuple[str, int]  # a leg and a slot
_ROLL_CALL_ENDS = 1.6  # timeouts after the exchange began
_ROLL_CALL_PAUSE = 0.02


class Exchange(Protocol):
    def post(self, channel: Channel, messages: list[torch.Tensor]) -> None:
        """Takes one vector of bytes for each rank, and never waits."""

    def collect(self, channel: Channel) -> list[torch.Tensor]:
        """The vector that each rank posted for this one."""


class Mailboxes:
    """What the ranks of one process share. They may take turns on one thread or have one each."""

    def __init__(self, world: int) -> None:
        self.world = world
        self.changed = threading.Condition()
        self.queues: dict[tuple[Channel, int, int], collections.deque[torch.Tensor]]
        self.queues = collections.defaultdict(collections.deque)


class LocalExchange:
    def __init__(self, mailboxes: Mailboxes, rank: int, timeout: float) -> None:
        self._mailboxes, self._rank, self._timeout = mailboxes, rank, timeout

    def post(self, channel: Channel, messages: list[torch.Tensor]) -> None:
        if messages[0].is_cuda:
            torch.cuda.current_stream(messages[0].device).synchronize()  # readers may be on other streams
        with self._mailboxes.changed:
            for target, message in enumerate(messages):
                self._mailboxes.queues[channel, self._rank, target].append(message)
            self._mailboxes.changed.notify_all()

    def collect(self, channel: Channel) -> list[torch.Tensor]:
        boxes = self._mailboxes
        with boxes.changed:
            queues = [boxes.queues[channel, source, self._rank] for source in range(boxes.world)]
            if not boxes.changed.wait_for(lambda: all(queues), self._timeout):
                raise PeerTimeout([source for source, queue in enumerate(queues) if not queue], self._timeout)
            messages = [queue.popleft() for queue in queues]
        if messages[0].is_cuda:
            for message in messages:
                message.record_stream(torch.cuda.current_stream(message.device))
        return messages


class GroupExchange:
    """`name` tells this op from others on the group, and is the same on all its ranks."""

    def __init__(self, group: dist.ProcessGroup, device: torch.device, timeout: float, name: str) -> None:
        self._group: Any = group
        self._device, self._timeout, self._name = device, timeout, name
        self._wire_device = device if "nccl" in dist.get_backend(group) else torch.device("cpu")
        self._posted: dict[Channel, list[torch.Tensor]] = {}

    def post(self, channel: Channel, messages: list[torch.Tensor]) -> None:
        self._posted[channel] = messages

    def collect(self, channel: Channel) -> list[torch.Tensor]:
        messages = self._posted.pop(channel)
        sent_sizes = [len(message) for message in messages]
        ones = [1] * len(messages)
        sizes = self._all_to_all(torch.tensor(sent_sizes), ones, ones).tolist()
        return list(self._all_to_all(torch.cat(messages), sent_sizes, sizes).to(self._device).split(sizes))

    def _all_to_all(self, sent: torch.Tensor, sent_sizes: list[int], sizes: list[int]) -> torch.Tensor:
        sent = sent.to(self._wire_device)
        received = sent.new_empty(sum(sizes))
        options = dist.AllToAllOptions()
        options.timeout = datetime.timedelta(seconds=self._timeout)
        began = time.monotonic()
        try:
            self._group.alltoall_base(received, sent, sizes, sent_sizes, options).wait(options.timeout)
        except RuntimeError as error:
            if absent := self._roll_call(began + _ROLL_CALL_ENDS * self._timeout):
                raise PeerTimeout(absent, self._timeout) from error
            raise
        return received

    def _roll_call(self, deadline: float) -> list[int]:
        """A failed collective does not say who is missing, so those who saw it fail sign the store."""
        rank = self._group.rank()
        absent = [peer for peer in range(self._group.size()) if peer != rank]
        with contextlib.suppress(RuntimeError):  # the store may have died with its host
            store = self._group.get_group_store()
            store.set(f"{self._name}/alive/{rank}", "1")
            while absent and time.monotonic() < deadline:
                time.sleep(_ROLL_CALL_PAUSE)
                absent = [peer for peer in absent if not store.check([f"{self._name}/alive/{peer}"])]
        return absent
