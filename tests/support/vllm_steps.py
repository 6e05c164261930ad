"""A whole vLLM model under the plugin, in this process and on the CPU, whose steps a test lays out itself."""

import torch
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.attention import MLAAttention
from vllm.model_executor.model_loader import get_model
from vllm.v1.attention.backend import CommonAttentionMetadata
from vllm.v1.kv_cache_interface import MLAAttentionSpec

from moeyard.integrations.vllm import layers, report
from moeyard.integrations.vllm.attention import MoeyardMLAMetadataBuilder

PAGE, PAGES = 64, 32  # request i has page i + 1


class Stepper:
    def __init__(self, worker, is_offered=True):
        self.serving, self.config = worker.serving, worker.config
        self.model = get_model(vllm_config=self.config)
        if is_offered:
            layers.take(self.serving, self.model)
        self.attention = [each for each in self.model.modules() if isinstance(each, MLAAttention)]
        self.lengths = [0] * (PAGES - 1)

    def start_up_line(self, monkeypatch):
        lines = []
        for level in ("info", "warning"):
            monkeypatch.setattr(report._logger, level, lambda _, line: lines.append(line))
        report.log_start_up(self.serving, list(self.model.modules()))
        return lines[0]

    def forget(self):
        """Empties the caches."""
        self.lengths = [0] * len(self.lengths)
        for each in self.attention:
            dtype = torch.uint8 if each.impl.has_fp8_cache else each.act_dtype
            each.kv_cache = torch.zeros(PAGES, PAGE, each.head_size, dtype=dtype)

    def step(self, requests, padding=0, for_full_graph=False):
        """`requests` has each one's new tokens. `padding` more requests have rows of NaN, as in a graph."""
        if not self.attention[0].kv_cache.numel():
            self.forget()
        positions, slots, starts = [], [], [0]
        for index, tokens in enumerate(requests):
            own = range(self.lengths[index], self.lengths[index] + len(tokens))
            self.lengths[index] = own.stop
            positions += own
            slots += [(index + 1) * PAGE + position for position in own]
            starts.append(len(positions))
        most, batch = max(map(len, requests)), len(requests) + padding
        embedded = self.model.embed_input_ids(torch.tensor([token for each in requests for token in each]))
        embedded = torch.nn.functional.pad(embedded, (0, 0, 0, padding * most), value=torch.nan)
        slots = torch.tensor(slots + [-1] * padding * most)
        starts = torch.tensor(starts + starts[-1:] * padding, dtype=torch.int32)
        lengths = torch.tensor(self.lengths[: len(requests)] + [0] * padding, dtype=torch.int32)
        table = torch.arange(1, batch + 1, dtype=torch.int32)[:, None]
        common = CommonAttentionMetadata(starts, starts, lengths, batch, len(slots), most, PAGE, table, slots)
        common.seq_lens_cpu_upper_bound = lengths

        first, names = self.attention[0], [each.layer_name for each in self.attention]
        spec = MLAAttentionSpec(
            block_size=PAGE, num_kv_heads=1, head_size=first.head_size, dtype=first.kv_cache.dtype
        )
        builder = MoeyardMLAMetadataBuilder(spec, names, self.config, torch.device("cpu"))
        metadata = builder.build_for_cudagraph_capture(common) if for_full_graph else builder.build(0, common)
        for decoder in self.serving.decoders:
            decoder.follow_writes()  # as the worker does
        with set_forward_context(
            dict.fromkeys(names, metadata),
            self.config,
            slot_mapping=dict.fromkeys(names, slots),
            is_padding=slots < 0,
        ):
            return self.model(None, torch.tensor(positions + [0] * padding * most), inputs_embeds=embedded)
