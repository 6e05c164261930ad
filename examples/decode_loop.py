"""Decodes a few tokens over a paged fp8 cache. On a GPU, one captured graph serves every step."""

import torch

import moeyard as my

BATCH, HEADS, PAGE_SIZE, PAGES_EACH, STEPS = 3, 16, 64, 2, 4
device = "cuda" if torch.cuda.is_available() else "cpu"
torch.manual_seed(0)

kv = torch.empty(BATCH * PAGES_EACH, PAGE_SIZE, 512 + 64, dtype=torch.float8_e4m3fn, device=device)
kv_scale = torch.tensor([1 / 16], device=device)  # a value is stored * scale
block_table = torch.randperm(len(kv), device=device).view(BATCH, PAGES_EACH)
seq_lens = torch.zeros(BATCH, dtype=torch.int64, device=device)

# A model's projections would fill these in each step.
q = torch.randn(BATCH, HEADS, 512 + 64, dtype=torch.bfloat16, device=device)
key = torch.randn(BATCH, 512 + 64, dtype=torch.bfloat16, device=device)
out = torch.empty(BATCH, HEADS, 512, dtype=torch.bfloat16, device=device)


def step() -> None:
    """Lengths stay on the device, so nothing here waits for it."""
    pages = block_table.gather(1, seq_lens[:, None] // PAGE_SIZE)[:, 0]
    my.mla_append(kv, key[:, :512], key[:, 512:], pages * PAGE_SIZE + seq_lens % PAGE_SIZE, kv_scale=kv_scale)
    seq_lens.add_(1)
    my.mla_decode(q, kv, block_table, seq_lens, softmax_scale=192**-0.5, kv_scale=kv_scale, out=out)


step()  # the first call compiles
run = step
if device == "cuda":
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    run = graph.replay

for _ in range(STEPS):
    q.normal_()
    key.normal_()
    run()
    print(f"lengths {seq_lens.tolist()}: mean |out| {out.abs().mean():.3f}")
assert seq_lens.tolist() == [1 + STEPS] * BATCH and out.isfinite().all()
