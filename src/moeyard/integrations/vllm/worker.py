"""Joins a vLLM worker's start-up: its layers are taken as the model loads, and warmed before it is ready."""

from typing import Any

import torch
from vllm import envs
from vllm.v1.worker.worker_base import WorkerBase

import moeyard
from moeyard.integrations.vllm.wrapping import around


def attach_to_workers(parts: tuple[str, ...]) -> None:
    _name_compiled_graphs(*parts)

    @around(WorkerBase, "__init__")
    def build_worker(original: Any, worker: Any, *args: Any, **kwargs: Any) -> None:
        original(worker, *args, **kwargs)
        _attach(worker, parts)


def _name_compiled_graphs(*facts: str) -> None:
    """vLLM names them by its variables, and a graph of stock layers cannot serve ours."""
    envs.environment_variables["MOEYARD_VLLM"] = lambda: f"{moeyard.__version__} {','.join(facts)}"


def _attach(worker: Any, parts: tuple[str, ...]) -> None:
    from moeyard.integrations.vllm import hooks, report, warming
    from moeyard.integrations.vllm.serving import Serving

    serving = Serving(parts, worker.vllm_config)

    def layers() -> list[Any]:
        models = filter(None, (worker.get_model(), worker.get_draft_model()))
        return list(dict.fromkeys(layer for model in models for layer in model.modules()))

    @around(worker, "load_model")
    def load_model(original: Any, *args: Any, **kwargs: Any) -> None:
        if "layers" in parts:
            _take_decoder_layers(worker, serving)
        with hooks.taking_layers(serving):
            original(*args, **kwargs)
        serving.refuse_known_faults(layers())
        report.log_start_up(serving, layers())
        warming.warm_weights(serving, layers())

    @around(worker, "compile_or_warm_up_model")
    def warm_up(original: Any) -> Any:
        warming.warm_attention(serving, layers())  # only now do the layers have their caches
        report.log_idle_layers(serving)
        return original()


def _take_decoder_layers(worker: Any, serving: Any) -> None:
    """Right after the runner's load, where new tensors still go to the memory pool of the weights."""
    from moeyard.integrations.vllm import layers
    from moeyard.integrations.vllm.linear import MoeyardLinearMethod

    @around(worker.model_runner, "load_model")
    def load_model(original: Any, *args: Any, **kwargs: Any) -> None:
        with torch.inference_mode(False):  # in it, torch would count no writes to the weights
            original(*args, **kwargs)
            layers.take(serving, worker.get_model())
        # Whether the 16-bit projections are now packed can follow from the weights, and not the config alone.
        methods = [getattr(layer, "quant_method", None) for layer in worker.get_model().modules()]
        packed = sum(isinstance(method, MoeyardLinearMethod) for method in methods)
        _name_compiled_graphs(*serving.parts, f"{packed} packed")

    @around(worker.model_runner, "execute_model")
    def execute_model(original: Any, *args: Any, **kwargs: Any) -> Any:
        for decoder in serving.decoders:
            decoder.follow_writes()
        return original(*args, **kwargs)
