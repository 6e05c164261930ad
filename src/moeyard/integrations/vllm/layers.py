"""The part `layers`: a DeepSeek model's decode steps on `DecoderLayer`.

A step is chosen where vLLM enters the model, which is outside its compiled graph. That graph serves all other
steps, and a full CUDA graph captures our launches in its place.
"""

import functools
import weakref
from typing import Any, NamedTuple

import torch
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode
from vllm.distributed import get_pp_group, tensor_model_parallel_all_reduce
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.logger import init_logger
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.models.deepseek_v2 import DeepseekV2Model
from vllm.model_executor.models.glm4_moe_lite import Glm4MoeLiteModel
from vllm.sequence import IntermediateTensors

from moeyard import DecoderLayer, rms_norm
from moeyard.formats.numbers import HALF_FORMATS
from moeyard.integrations.as_built import is_from
from moeyard.integrations.vllm import blocks, changes, head
from moeyard.integrations.vllm.attention import DecodeMetadata
from moeyard.integrations.vllm.schemes import check_weights_can_be_packed
from moeyard.integrations.vllm.serving import Declined, Serving, decline_if
from moeyard.integrations.vllm.storage import MOST_16_BIT_ROWS
from moeyard.integrations.vllm.wrapping import around

_logger = init_logger("vllm.moeyard")

MOST_EAGER_TOKENS = 128  # each count has kernels of its own to warm up

# Kept off the model, which torch may pickle as it saves the compiled graph.
_decoders: "weakref.WeakKeyDictionary[torch.nn.Module, Decoder]" = weakref.WeakKeyDictionary()


class Step(NamedTuple):
    """What one layer's attention reads and writes."""

    cache: torch.Tensor
    slots: torch.Tensor
    requests: DecodeMetadata


def take(serving: Serving, loaded: torch.nn.Module) -> None:
    """All layers of a model are taken or none, since each ends with the norm of the next."""
    for model in loaded.modules():
        model_class: Any = type(model)
        if model_class not in (DeepseekV2Model, Glm4MoeLiteModel):
            continue
        try:
            _check_engine(serving.config, model)
            _decoders[model] = Decoder(serving.config, model)
        except Declined as reason:
            names = (getattr(each, "layer_name", "") for each in model.modules())
            serving.reasons |= {("layers", name): str(reason) for name in names if name}
        else:
            serving.decoders.append(_decoders[model])
            _hook(model_class)
    if serving.decoders:
        head.take(serving.config, loaded)


def refresh(model: torch.nn.Module) -> None:
    if decoder := _decoders.get(model):
        decoder.refresh()


def has_graphs(config: Any) -> bool:
    return config.compilation_config.cudagraph_mode != CUDAGraphMode.NONE


def _check_engine(config: Any, model: Any) -> None:
    parallel, compilation = config.parallel_config, config.compilation_config
    dtype = config.model_config.dtype
    check_weights_can_be_packed(config)
    decline_if(
        {
            f"we do not run it in {dtype}": dtype not in HALF_FORMATS,
            "vLLM rescales the residual in float16": dtype == torch.float16
            and type(model) is DeepseekV2Model
            and getattr(model.config, "routed_scaling_factor", 1) != 1,
            "the model has no experts": not config.model_config.is_moe,  # vLLM might reload it directly
            "queries are scaled by their position": getattr(model.config, "llama_4_scaling", None),
            "expert parallelism is on": parallel.enable_expert_parallel or parallel.enable_eplb,
            "data parallelism is on": parallel.data_parallel_size > 1,
            "two batches overlap": parallel.use_ubatching,
            "the chosen experts are returned": config.aux_output_config.enable_return_routed_experts,
            # Beside a prefill a token takes vLLM's layers, which round elsewhere.
            "VLLM_BATCH_INVARIANT is set": envs.VLLM_BATCH_INVARIANT,
            "torch compiles the whole model": compilation.mode == CompilationMode.STOCK_TORCH_COMPILE,
        }
    )


def _why_own_forward(model: Any) -> str | None:
    return None if is_from(model.forward, "vllm") else "the model has another forward than vLLM's"


@functools.cache
def _hook(model_class: Any) -> None:
    model_class.process_weights_after_loading = refresh  # vLLM calls it last in every reload

    @around(model_class, "__call__")
    def call(original: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        decoder = _decoders.get(model)
        result = decoder and decoder.try_step(model, *args, **kwargs)
        return original(model, *args, **kwargs) if result is None else result


class Decoder:
    """The layers of one pipeline stage. It holds no reference to their model."""

    def __init__(self, config: Any, model: Any) -> None:
        theirs = list(model.layers[model.start_layer : model.end_layer])
        decline_if({"this stage has no layers": not theirs})
        self._config, self._is_last = config, get_pp_group().is_last_rank
        for layer in theirs:
            blocks.check(layer)
        # A stage that passes its residual on has no use for the last norm's result, so any norm will do.
        norms = [layer.input_layernorm for layer in theirs]
        norms.append(model.norm if self._is_last else norms[-1])
        blocks.check_norms(*norms)
        self._first_norm = norms[0]
        self._zeros = torch.zeros_like(norms[0].weight, dtype=torch.float32)  # adding them saves a cast
        self._replaced = list({module for each in (*theirs, norms[-1]) for module in each.modules()})
        if reason := self.why_idle() or _why_own_forward(model):
            raise Declined(reason)

        all_reduce = (
            tensor_model_parallel_all_reduce if config.parallel_config.tensor_parallel_size > 1 else None
        )
        try:
            may_stack = not config.model_config.enable_sleep_mode  # whose pool would keep the old weights too
            self.blocks = [blocks.Blocks(layer, may_stack) for layer in theirs]
            self._layers = [self._chained(norms[1:], has_many, all_reduce) for has_many in (False, True)]
        except ValueError as error:  # such as sizes that a block does not take
            raise Declined(str(error)) from None
        self._writes = changes.Writes(module for each in self.blocks for module in each.copied)
        self.refresh()
        self._places = self._places_in(model)

    def __str__(self) -> str:
        if has_graphs(self._config):
            return "decode steps in full CUDA graphs"
        return f"decode steps of up to {MOST_EAGER_TOKENS} tokens"

    def refresh(self) -> None:
        with torch.inference_mode():
            self._zeros.zero_()  # the deepest sleep discards them with the weights
        for each in self.blocks:
            each.refresh()
        self._writes_followed = self._writes.count()

    def follow_writes(self) -> None:
        """Call it before each step. A graph's replay runs none of our code."""
        if self._writes.count() != self._writes_followed:
            self.refresh()

    def why_idle(self) -> str | None:
        """These can still change after the model has loaded."""
        mode = self._config.compilation_config.cudagraph_mode
        if has_graphs(self._config) and not mode.has_full_cudagraphs():
            return "CUDA graphs are only piecewise"
        if self._config.kv_transfer_config and not has_graphs(self._config):
            return "a KV connector follows each layer"  # which it does in no full graph
        return changes.why_other_code_runs(self._replaced)

    def layers_for(self, tokens: int) -> list[DecoderLayer]:
        return self._layers[tokens > MOST_16_BIT_ROWS]

    def try_step(
        self,
        model: Any,
        input_ids: torch.Tensor | None,
        positions: torch.Tensor,
        intermediate_tensors: Any = None,
        inputs_embeds: torch.Tensor | None = None,
    ) -> Any:
        """What the model returns, or None if the step is vLLM's."""
        if (steps := self._steps(len(positions))) is None:
            return None
        is_moved = self._places_in(model) != self._places
        if reason := "a module or a parameter has been replaced" if is_moved else _why_own_forward(model):
            _logger.warning_once("moeyard's part layers is idle: %s.", reason)
            return None
        if not get_pp_group().is_first_rank:
            x, residual = self.first_norm(
                intermediate_tensors["hidden_states"], intermediate_tensors["residual"]
            )
        else:
            embedded = model.embed_input_ids(input_ids) if inputs_embeds is None else inputs_embeds
            may_be_padded = has_graphs(self._config) and len(embedded) > 1
            if may_be_padded and (is_padding := get_moe_padding_mask(len(embedded))) is not None:
                # The blocks route padding rows too. As zeros they all read the same few experts.
                embedded = embedded.masked_fill(is_padding[:, None], 0)
            x, residual = self.first_norm(embedded)
        wanted = getattr(model, "aux_hidden_state_layers", ())  # the residuals that an EAGLE-3 draft reads
        auxiliary = []
        for index, (layer, own) in enumerate(zip(self.layers_for(len(positions)), self.blocks, strict=True)):
            auxiliary += [residual] * (model.start_layer + index in wanted)
            x, residual = run_layer(layer, own.cached, x, residual, positions, steps[index])
        auxiliary += [residual] * (model.end_layer in wanted)
        dtype = self._first_norm.weight.dtype
        if not self._is_last:
            residual = residual.to(dtype)
            return IntermediateTensors({"hidden_states": torch.zeros_like(residual), "residual": residual})
        return (x, [each.to(dtype) for each in auxiliary]) if auxiliary else x

    def first_norm(self, x: torch.Tensor, residual: torch.Tensor | None = None) -> tuple[Any, torch.Tensor]:
        """The residual leaves in fp32. vLLM's compiled model, too, norms its sums before it rounds them."""
        norm, format = self._first_norm, self.layers_for(len(x))[0].attention.activation_format
        wide = self._zeros.expand_as(x) if residual is None else residual.float()
        return rms_norm(x, norm.weight.data, eps=norm.variance_epsilon, residual=wide, out_format=format)

    def _places_in(self, model: Any) -> list[int]:
        return changes.places((model, model.layers, *self._replaced))

    def _chained(self, next_norms: list[Any], has_many: bool, all_reduce: Any) -> list[DecoderLayer]:
        formats = [each.attention[has_many].activation_format for each in self.blocks[1:]] + [None]
        return [
            DecoderLayer(
                own.attention[has_many],
                own.feed_forward[has_many],
                norm.weight,
                out_format=format,
                all_reduce=all_reduce,
            )
            for own, norm, format in zip(self.blocks, next_norms, formats, strict=True)
        ]

    def _steps(self, tokens: int) -> list[Step] | None:
        """With CUDA graphs only their captures are ours: piecewise graphs belong to the compiled model."""
        if not is_forward_context_available() or not get_forward_context().attn_metadata:
            return None
        steps, is_captured = [], has_graphs(self._config)
        for each in self.blocks:
            metadata, _, cache, slots = get_attention_context(each.cached.layer_name)
            if slots is None or not metadata.num_decode_tokens == len(slots) == tokens > 0:
                return None
            if not (metadata.decode.is_for_full_graph if is_captured else tokens <= MOST_EAGER_TOKENS):
                return None
            steps.append(Step(cache, slots, metadata.decode))
        return None if self.why_idle() else steps


def run_layer(
    layer: DecoderLayer, cached: Any, x: Any, residual: torch.Tensor, positions: torch.Tensor, step: Step
) -> tuple[Any, torch.Tensor]:
    """`cached` is vLLM's attention layer, which owns the cache and its scale."""
    impl, requests = cached.impl, step.requests
    operands = impl.typed(step.cache), positions, step.slots, requests.block_table, requests.seq_lens
    return layer(x, residual, *operands, **impl.options(requests, cached._k_scale))
