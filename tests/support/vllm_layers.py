"""Builds single vLLM layers under the plugin, in this process and on the CPU, with no engine around them."""

import contextlib

import torch
import vllm.platforms
from vllm_cpu_platform import PlainTorchPlatform

vllm.platforms.current_platform = PlainTorchPlatform()  # before the modules that bind it

from vllm import distributed  # noqa: E402
from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.model_executor import parameter  # noqa: E402
from vllm.model_executor.layers import linear  # noqa: E402
from vllm.model_executor.layers.attention import MLAAttention  # noqa: E402
from vllm.model_executor.layers.fused_moe import FusedMoEFactory  # noqa: E402
from vllm.model_executor.layers.fused_moe import config as moe_config  # noqa: E402
from vllm.model_executor.layers.linear import ColumnParallelLinear  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402

from moeyard.integrations.vllm import hooks, switch  # noqa: E402
from moeyard.integrations.vllm.serving import Serving  # noqa: E402

EXPERTS, TOP_K, HIDDEN, INNER = 8, 2, 256, 352


class Worker:
    """Builds layers as a worker does while it loads the model whose config is in `folder`."""

    def __init__(self, folder, **options):
        options |= {"skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 512}
        self.config = EngineArgs(str(folder), **options).create_engine_config()
        self.serving = Serving(tuple(part for part in switch.PARTS if part != "layers"), self.config)
        self._store = (folder / "store").as_uri()

    @contextlib.contextmanager
    def loading(self):
        with set_current_vllm_config(self.config), set_default_torch_dtype(self.config.model_config.dtype):
            distributed.init_distributed_environment(1, 0, self._store, 0, "gloo")
            try:
                distributed.initialize_model_parallel()
                with hooks.taking_layers(self.serving), torch.no_grad():
                    yield self
            finally:
                distributed.destroy_model_parallel()
                distributed.destroy_distributed_environment()

    def experts(self, prefix="model.layers.1.mlp.experts", **options):
        options |= {"quant_config": self.config.quant_config, "prefix": prefix}
        return FusedMoEFactory(EXPERTS, TOP_K, HIDDEN, INNER, **options).routed_experts

    def pose_as_rank(self, monkeypatch, rank, ranks):
        """Layers built after this hold one tensor-parallel rank's shard."""
        for module in (linear, parameter, moe_config):
            monkeypatch.setattr(module, "get_tensor_model_parallel_rank", lambda: rank)
            monkeypatch.setattr(module, "get_tensor_model_parallel_world_size", lambda: ranks, raising=False)

    def linear(self, prefix="model.layers.0.mlp.up_proj"):
        return ColumnParallelLinear(HIDDEN, 64, False, quant_config=self.config.quant_config, prefix=prefix)

    def attention(self, latent=512, rope=64, **options):
        up = ColumnParallelLinear(latent, 4 * 256, False)
        return MLAAttention(4, 0.1, 128, rope, 128, None, latent, up, prefix="model.layers.0.attn", **options)
