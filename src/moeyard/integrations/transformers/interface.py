"""transformers' interface for experts: finding them, their layout, and whether `MoE` computes the same."""

import copy
import inspect
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize
from transformers.activations import SiLUActivation

from moeyard.checkpoints.contents import owners_of
from moeyard.checkpoints.experts import ExpertWeights, interleaved
from moeyard.checkpoints.joining import deinterleaved
from moeyard.checkpoints.rounding import values_of
from moeyard.integrations.as_built import is_from
from moeyard.integrations.transformers.changes import why_changed, why_hooked
from moeyard.matmul.weight import pack_weight
from moeyard.moe.layer import MoE
from moeyard.moe.spec import activation_named
from moeyard.runtime.checks import HALF_DTYPES

TENSOR_NAMES = ("gate_up_proj", "down_proj", "gate_up_proj_bias", "down_proj_bias")

# The sizes of a trial's tokens: from where an activation is nearly linear to well past any limit in use.
_TRIAL_SIZES = (0.25, 1.0, 4.0, 16.0, 64.0)
_TRIAL_LIMIT = 2e-2  # for each row; bf16's rounding makes 5e-3, and GELU in place of SiLU 1e-1


class Activation(NamedTuple):
    name: str
    limit: float | None


class Layout(NamedTuple):
    """How a module holds its experts."""

    transposed: bool
    interleaved: bool
    has_biases: bool

    @classmethod
    def of(cls, module: Any) -> "Layout":
        return cls(module.is_transposed, not module.is_concatenated, module.has_bias)

    def weights(self, tensors: Mapping[str, torch.Tensor]) -> ExpertWeights:
        """A module's tensors in our order."""
        gate_up, down = (tensors[name].mT if self.transposed else tensors[name] for name in TENSOR_NAMES[:2])
        gate_up_bias, down_bias = (tensors.get(name) for name in TENSOR_NAMES[2:])
        if self.interleaved:
            gate_up = deinterleaved(gate_up, axis=1)
            gate_up_bias = None if gate_up_bias is None else deinterleaved(gate_up_bias, axis=1)
        return ExpertWeights(gate_up, down, gate_up_bias, down_bias)

    def tensors(self, weights: ExpertWeights) -> dict[str, torch.Tensor]:
        """The inverse of `weights`."""
        ours = values_of(weights.gate_up), values_of(weights.down), weights.gate_up_bias, weights.down_bias
        tensors = {}
        for name, value in zip(TENSOR_NAMES, ours, strict=True):
            if value is not None:
                value = interleaved(value) if self.interleaved and name.startswith("gate_up") else value
                tensors[name] = (value.mT if self.transposed and value.dim() == 3 else value).contiguous()
        return tensors


def experts_modules(model: Any) -> dict[str, Any]:
    """The routed experts of each layer, by name: packed, wrapped or as they were built."""
    found: dict[str, Any] = {}
    for name, module in model.named_modules():
        if (name.endswith(".experts") or has_interface(module)) and not found.keys() & owners_of(name):
            found[name] = module
    return found


def has_interface(module: Any) -> bool:
    return "is_concatenated" in vars(module)


def tensors_of(module: Any) -> dict[str, torch.Tensor]:
    return {name: getattr(module, name).detach() for name in TENSOR_NAMES[: 4 if module.has_bias else 2]}


def sizes_of(module: Any) -> tuple[int, int, int]:
    """Experts, hidden and inner."""
    experts, hidden, inner = (module.down_proj.mT if module.is_transposed else module.down_proj).shape
    return experts, hidden, inner


def check_interface(name: str, module: Any) -> None:
    """Raises unless the module is two stacks of gated matrices, with or without biases, and no more."""
    if not has_interface(module):
        raise ValueError(f"{name} is a {type(module).__name__}, which lacks transformers' experts interface")
    if not module.has_gate:
        raise ValueError(f"{name} has no gate matrices; expected a gated activation, such as SwiGLU")
    down = getattr(module, "down_proj", None)
    if not isinstance(down, torch.Tensor) or down.dtype not in HALF_DTYPES:
        raise ValueError(f"{name} has no 16-bit weights; load() reads quantized checkpoints")
    if others := [key for key in module.state_dict() if not any(own in key for own in TENSOR_NAMES)]:
        raise ValueError(f"{name} also has {others[0]}, for which our layer has no place")
    if len(module.gate_up_proj) != len(down) or getattr(module, "num_experts", len(down)) != len(down):
        raise ValueError(f"{name} has experts without matrices, for which our layer has no place")


def check_unchanged(name: str, module: Any) -> None:
    """Raises if the module does more than its class says, or has another activation than SiLU."""
    if reason := _why_changed(module):
        raise ValueError(f"{name} {reason}, which packing would lose; merge or remove that first")
    check_interface(name, module)
    _check_act_fn(name, module)


def activations_of(modules: Mapping[str, Any]) -> dict[str, Activation]:
    """The activation with which `MoE` computes what each module does. It raises if there is none.

    Of the modules that are alike in class and settings, one is run against our layer.
    """
    activations: dict[str, Activation] = {}
    tried: dict[object, Activation] = {}
    for name, module in modules.items():
        settings = {key: value for key, value in vars(module).items() if isinstance(value, int | float | str)}
        settings.pop("layer_idx", None)
        if (kind := (type(module), sizes_of(module), *settings.items())) not in tried:
            tried[kind] = _by_trial(name, module)
        activations[name] = tried[kind]
    return activations


def packed_layer(weights: ExpertWeights, activation: Activation, **options: Any) -> MoE:
    return MoE(
        pack_weight(weights.gate_up),
        pack_weight(weights.down),
        activation=activation.name,
        limit=activation.limit,
        gate_up_bias=weights.gate_up_bias,
        down_bias=weights.down_bias,
        **options,
    )


def _why_changed(module: Any) -> str | None:
    if parametrize.is_parametrized(module):
        return "has a parametrization"
    # device_map wraps `forward` only to move its inputs to where the weights are.
    is_placed = type(getattr(module, "_hf_hook", None)).__name__ == "AlignDevicesHook"
    if is_placed and is_from(type(module).forward, "transformers"):
        return why_changed(module, "transformers", ("_apply_gate",)) or why_hooked(module)
    return why_changed(module, "transformers", ("forward", "_apply_gate")) or why_hooked(module)


def _check_act_fn(name: str, module: Any) -> None:
    act_fn: Any = getattr(module, "act_fn", torch.nn.functional.silu)
    if act_fn is torch.nn.functional.silu or (
        type(act_fn) in (torch.nn.SiLU, SiLUActivation)
        and "forward" not in vars(act_fn)
        and not why_hooked(act_fn)
    ):
        return
    for key in ("hidden_act", "hidden_activation"):
        if (named := getattr(module.config, key, "silu")) not in ("silu", "swish"):
            raise ValueError(f"the model has {key} {named!r}; expected 'silu'")
    raise ValueError(f"{name}.act_fn has been changed to {act_fn!r}, or hooked; expected a plain SiLU")


@torch.no_grad()
@torch.autocast("cpu", enabled=False)
def _by_trial(name: str, module: Any) -> Activation:
    """Runs the module's own code and our layer on random weights, since its own may not be loaded yet."""
    generator, layout = torch.Generator().manual_seed(0), Layout.of(module)
    experts, hidden, inner = sizes_of(module)

    def draw(*shape: int, size: float = 1.0) -> torch.Tensor:
        return (
            torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu").mul_(size).bfloat16()
        )

    biases = (draw(1, rows, size=0.5) for rows in (2 * inner, hidden) if layout.has_biases)
    one = ExpertWeights(
        draw(1, 2 * inner, hidden, size=hidden**-0.5), draw(1, hidden, inner, size=inner**-0.5), *biases
    )
    x = torch.cat([draw(2, hidden, size=size) for size in _TRIAL_SIZES])
    ids = torch.tensor([[0, experts - 1]] * len(x), device="cpu")
    weights = draw(*ids.shape).float().abs() + 0.1

    twin = copy.copy(module)  # all its experts are that one
    twin._parameters = {
        key: value.float().expand(experts, *value.shape[1:]) for key, value in layout.tensors(one).items()
    }
    try:
        expected = inspect.unwrap(type(module).forward)(twin, x.float(), ids, weights)
    except Exception as error:  # its code may do anything
        raise ValueError(f"{name} did not run as transformers' experts do: {error}") from error

    limit, alpha = (
        getattr(module, key, getattr(module, f"swiglu_{key}", None)) for key in ("limit", "alpha")
    )
    errors = []
    for kind in ("swiglu", "gpt_oss"):
        activation = Activation(kind, limit if limit and limit < math.inf else None)
        actual = packed_layer(one, activation, backend="torch")(x, torch.zeros_like(ids), weights)
        errors.append(((actual.float() - expected).norm(dim=1) / expected.norm(dim=1)).max().item())
        if errors[-1] < _TRIAL_LIMIT:
            if alpha not in (None, ours := activation_named(kind).alpha):
                raise ValueError(f"{name} has a SwiGLU alpha of {alpha}; expected {ours}")
            return activation
    raise ValueError(
        f"{name} is a {type(module).__name__}, whose results differ from our layer's by {min(errors):.0%}; "
        "expected SwiGLU or the activation of gpt-oss, with or without a limit"
    )
