import pytest
import torch

from moeyard.compat import aiter, flash_mla
from moeyard.testing.mla_inputs import Inputs, Shape


@pytest.fixture(autouse=True)
def named_backend(backend, monkeypatch):
    monkeypatch.setenv("MOEYARD_BACKEND", backend)


def assert_matches(inputs, out, lse):
    errors = inputs.errors((out, lse))
    assert errors.out <= inputs.shape.limit and errors.lse <= inputs.shape.lse_limit


def flash_arguments(inputs):
    q = inputs.q.unflatten(0, (len(inputs.seq_lens), -1))
    return q, inputs.kv[:, :, None], inputs.block_table, inputs.seq_lens, 512


@pytest.mark.parametrize(
    ("kind", "options"), [("bf16", {}), ("fp8", {"causal": True, "is_fp8_kvcache": True})]
)
def test_flash_mla_shapes_and_defaults(device, kind, options):
    inputs = Inputs(Shape((70, 130), 4, 3, kind, kind, causal="causal" in options), device)
    plan = flash_mla.get_mla_metadata(inputs.seq_lens, 3 * 4, 1)
    scales = {"descale_q": inputs.options.get("q_scale"), "descale_k": inputs.options.get("kv_scale")}
    out, lse = flash_mla.flash_mla_with_kvcache(*flash_arguments(inputs), *plan, **options, **scales)
    assert out.shape == (2, 3, 4, 512) and lse.shape == (2, 4, 3)
    assert_matches(inputs, out.flatten(0, 1), lse.mT.flatten(0, 1))


@pytest.mark.hopper
def test_flash_mla_itself_agrees(device):
    original = pytest.importorskip("flash_mla")
    inputs = Inputs(Shape((640, 128), 16, 2), device)
    ours, theirs = (
        each.flash_mla_with_kvcache(
            *flash_arguments(inputs), *each.get_mla_metadata(), causal=True, use_legacy=True
        )
        for each in (flash_mla, original)
    )
    torch.testing.assert_close(ours[0], theirs[0], atol=5e-3, rtol=1e-2)
    torch.testing.assert_close(ours[1], theirs[1], atol=2e-3, rtol=0)


def aiter_arguments(inputs, out):
    size, lengths = inputs.shape.page_size, inputs.seq_lens
    counts = (lengths + size - 1) // size
    pages = torch.cat([row[:count] for row, count in zip(inputs.block_table, counts, strict=True)])
    indptr = torch.nn.functional.pad(counts.cumsum(0), (1, 0)).int()
    last = (lengths - 1) % size + 1
    return inputs.q, inputs.kv[:, :, None], out, inputs.options["qo_indptr"], indptr, pages, last, 2


@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_aiter_reads_page_lists_and_writes_in_place(device, page_size):
    inputs = Inputs(Shape((70, 0, 128), 4, (2, 1, 1), page_size=page_size), device)
    out = torch.empty(4, 4, 512, dtype=torch.bfloat16, device=device)
    _, lse = aiter.mla_decode_fwd(*aiter_arguments(inputs, out), page_size, return_lse=True)
    assert_matches(inputs, out, lse)
    assert aiter.mla_decode_fwd(*aiter_arguments(inputs, out))[1] is None


def test_options_that_would_change_the_result_are_refused(device):
    inputs = Inputs(Shape((9,), 4, (1,)), device)
    with pytest.raises(ValueError, match="attn_sink is set"):
        flash_mla.flash_mla_with_kvcache(*flash_arguments(inputs), None, attn_sink=torch.zeros(4))
    with pytest.raises(ValueError, match="logit_cap is set"):
        aiter.mla_decode_fwd(*aiter_arguments(inputs, None), logit_cap=30.0)
