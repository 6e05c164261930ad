"""`merge_states`: the op, its torch backend and the launch of its C++ kernel.

A state is one (out, lse) result. A group is a tensor of states stacked on its first axis, so an argument that
is one tensor is one group, and a list has a group for each state.
"""

import math
from collections.abc import Sequence
from pathlib import Path

import torch

from moeyard.attention.arguments import MOST_INDEX, check_sinks
from moeyard.formats.elements import DTYPE_CODES
from moeyard.runtime.arithmetic import ceil_div
from moeyard.runtime.checks import FLOAT_DTYPES, ROW_ALIGNMENT, check_limit, check_shape, check_tensor
from moeyard.runtime.cpp.source import KernelSource
from moeyard.runtime.ops import imported_on_use, op
from moeyard.runtime.plan import Geometry, Plan

_MOST_GROUPS = 8  # as in the kernel's struct
_THREADS = 256

States = torch.Tensor | Sequence[torch.Tensor]


def _empty_results(outs: States, lses: States, **_: object) -> tuple[torch.Tensor, torch.Tensor]:
    (out_groups, shape), (lse_groups, lse_shape) = _groups("outs", outs), _groups("lses", lses)
    return out_groups[0].new_empty(shape[1:]), lse_groups[0].new_empty(lse_shape[1:])


@op(
    "mla",
    empty_results=_empty_results,
    device_of="outs",
    samples=imported_on_use("moeyard.attention.merge.samples:merge_states_samples"),
    compare=imported_on_use("moeyard.attention.merge.samples:compare_merge_states"),
)
def merge_states(
    plan: Plan,
    outs: States,
    lses: States,
    *,
    sinks: torch.Tensor | None = None,
    backend: str | None = None,
) -> tuple[torch.Tensor, torch.Tensor]:
    """Joins results of the same queries over disjoint keys into the result over all of them.

    `outs` is [states, tokens, heads, latent] and `lses` [states, tokens, heads]; either may be a list of
    states. A state whose lse is -inf, or +inf as FlashAttention marks it, is empty. `sinks` [heads]
    multiplies out by sigmoid(lse - sink). The states must be without it, and the returned lse leaves it out.
    """
    (out_groups, shape), (lse_groups, lse_shape) = _groups("outs", outs), _groups("lses", lses)
    dtype = check_tensor("outs", out_groups[0], dtypes=FLOAT_DTYPES).dtype
    check_shape("outs", shape, ("states", "tokens", "heads", "latent"))
    check_limit("outs", shape[:3].numel(), "rows", MOST_INDEX)
    check_tensor("lses", lse_groups[0], dtypes=[torch.float32])
    check_shape("lses", lse_shape, shape[:3])
    sinks = check_sinks(plan, sinks, shape[2])
    backend = plan.choose_backend("mla", backend, lambda name: _why_unsupported(name, plan.info.arch))
    out, lse = plan.empty(shape[1:], dtype), plan.empty(lse_shape[1:], torch.float32)
    if backend == "torch" or not shape.numel():
        plan.compute(_reference, out, lse, _joined(plan, out_groups), _joined(plan, lse_groups), sinks)
    elif backend == "triton":
        from moeyard.attention.merge.triton.states import launch

        launch(plan, out, lse, _joined(plan, out_groups), _joined(plan, lse_groups), sinks)
    else:
        _launch_native(plan, out, lse, out_groups, lse_groups, sinks)
    return out, lse


def share_beside_sinks(lse: torch.Tensor, sinks: torch.Tensor) -> torch.Tensor:
    """What is left of the softmax to the keys. A sink of -inf takes nothing, even from an empty row."""
    return torch.where(sinks == -math.inf, 1, (lse - sinks).sigmoid())


def _groups(name: str, states: States) -> tuple[list[torch.Tensor], torch.Size]:
    """The groups, as views, and the shape that they would have as one."""
    if not isinstance(states, list | tuple):
        whole = check_tensor(name, states)
        return [whole], whole.shape
    if not states:
        raise ValueError(f"{name} is empty; expected at least one state")
    first = check_tensor(f"{name}[0]", states[0])
    for index, state in enumerate(states):
        check_tensor(f"{name}[{index}]", state, shape=first.shape, dtypes=[first.dtype])
    return [state[None] for state in states], torch.Size((len(states), *first.shape))


def _joined(plan: Plan, groups: list[torch.Tensor]) -> torch.Tensor:
    if len(groups) == 1:
        return groups[0]
    stack = plan.empty((len(groups), *groups[0].shape[1:]), groups[0].dtype)
    plan.compute(lambda parts, out: torch.cat(parts, out=out), groups, stack)
    return stack


def _why_unsupported(backend: str, arch: str) -> str | None:
    return f"it needs sm_90, and this GPU is {arch}" if backend == "native" and arch != "sm_90" else None


def _reference(
    out: torch.Tensor, lse: torch.Tensor, outs: torch.Tensor, lses: torch.Tensor, sinks: torch.Tensor | None
) -> None:
    empty = lses.isinf()
    lses = lses.masked_fill(empty, -math.inf)
    terms = (outs.float() * lses.softmax(dim=0)[..., None]).masked_fill(empty[..., None], 0)
    lse.copy_(lses.logsumexp(dim=0))
    out.copy_(terms.sum(dim=0) * (1 if sinks is None else share_beside_sinks(lse, sinks)[..., None]))


def _launch_native(
    plan: Plan,
    out: torch.Tensor,
    lse: torch.Tensor,
    outs: list[torch.Tensor],
    lses: list[torch.Tensor],
    sinks: torch.Tensor | None,
) -> None:
    if len(outs) != len(lses) or len(outs) > _MOST_GROUPS:
        outs, lses = [_joined(plan, outs)], [_joined(plan, lses)]
    width, vector = out.shape[-1], ROW_ALIGNMENT // out.element_size()
    outs = [plan.contiguous(each) for each in outs]
    if width % vector:
        vector = 1
    else:
        outs = [*map(plan.aligned, outs)]
    params = {
        "outs": outs,
        "lses": [plan.contiguous(each) for each in lses],
        "sinks": sinks,
        "heads": lse.shape[1],
        "out": out,
        "lse": lse,
        "rows": lse.numel(),
        "row_vectors": width // vector,
        "groups": len(outs),
        "group_states": len(outs[0]),
    }
    geometry = Geometry((ceil_div(out.numel(), vector * _THREADS),), _THREADS, overlap=True)
    plan.launch(states_source(out.dtype, vector), params, geometry)


def states_source(dtype: torch.dtype, vector: int) -> KernelSource:
    path = Path(__file__).parent / "native/states.cuh"
    return KernelSource.of(path, "merge_states", TYPE=DTYPE_CODES[dtype], VECTOR=vector, THREADS=_THREADS)
