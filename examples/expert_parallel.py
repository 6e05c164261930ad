"""Spreads an MoE layer over four ranks in one process, and compares it with the layer on one."""

import torch

import moeyard as my

WORLD, EXPERTS, TOP_K, HIDDEN, INNER, TOKENS = 4, 16, 4, 256, 128, 8
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)
gate_up = torch.randn(EXPERTS, 2 * INNER, HIDDEN, device=device) / HIDDEN**0.5
down = torch.randn(EXPERTS, HIDDEN, INNER, device=device) / INNER**0.5


def packed(weight: torch.Tensor) -> my.PackedWeight:
    return my.pack_weight(my.quantize(weight, "mxfp4"))


config = my.EPConfig(hidden=HIDDEN, num_experts=EXPERTS, top_k=TOP_K, max_tokens=TOKENS, layout="sorted")
ranks = my.ExpertParallel.local(config, WORLD, device)
layers = [
    my.MoE(packed(own_gate_up), packed(own_down), ep=ep)
    for ep, own_gate_up, own_down in zip(ranks, gate_up.chunk(WORLD), down.chunk(WORLD), strict=True)
]
xs = torch.randn(WORLD, TOKENS, HIDDEN, dtype=torch.bfloat16, device=device)
batches = [(x, *my.route(torch.randn(TOKENS, EXPERTS, device=device), TOP_K)) for x in xs]

# These ranks share a stream, so all of them send before any waits. With a process
# for each rank, `layer(x, ids, weights)` does all of this.
handles = [ep.dispatch_send(*batch) for ep, batch in zip(ranks, batches, strict=True)]
for ep, layer, handle in zip(ranks, layers, handles, strict=True):
    ep.combine_send(layer.run_experts(ep.dispatch_recv(handle)), handle)
outs = [ep.combine_recv(handle) for ep, handle in zip(ranks, handles, strict=True)]

whole = my.MoE(packed(gate_up), packed(down))
for ep, batch, out in zip(ranks, batches, outs, strict=True):
    ep.check()
    expected = whole(*batch).float()
    difference = (out - expected).norm() / expected.norm()
    print(f"rank {ep.rank} on {ep.backend}: differs from one rank by {difference:.1e}")
    assert difference < 1e-2
for ep in ranks:
    ep.close()
