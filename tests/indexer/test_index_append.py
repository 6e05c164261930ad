import math

import pytest
import torch

import moeyard as my


def filled(device, pages, page_size):
    return torch.full((pages, page_size, 132), 77, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("power_of_two_scales", [False, True])
@pytest.mark.parametrize(("dtype", "page_size"), [(torch.bfloat16, 64), (torch.float32, 3)])
def test_the_bytes_are_deepseeks(device, backend, dtype, page_size, power_of_two_scales):
    keys = (torch.randn(11, 128) * torch.logspace(-7, 30, 11)[:, None]).to(dtype)
    keys[1], keys[2] = 0, keys[2].clamp(-0.4375, 0.4375).index_fill(0, torch.tensor(0), 0.4375)
    slots = torch.randperm(4 * page_size)[:11]
    cache, expected = filled(device, 4, page_size), filled("cpu", 4, page_size).flatten(1)
    options = {"power_of_two_scales": power_of_two_scales, "backend": backend}
    my.index_append(cache, keys.to(device), slots.to(device), **options)

    for key, slot in zip(keys.float(), slots.tolist(), strict=True):
        scale = (key.abs().max().clamp(min=1e-4).double() / 448).float()
        scale = scale.double().log2().ceil().exp2().float() if power_of_two_scales else scale
        page, row = divmod(slot, page_size)
        codes = (key.double() / scale).float().to(torch.float8_e4m3fn)
        expected[page, 128 * row :][:128] = codes.view(torch.uint8)
        expected[page, 128 * page_size + 4 * row :][:4] = scale[None].view(torch.uint8)
    assert cache.cpu().flatten(1).equal(expected)


def test_slots_outside_the_cache_are_skipped(device, backend):
    memory, keys = filled(device, 4, 4), torch.randn(4, 128, device=device)
    my.index_append(
        memory[1:3], keys, torch.tensor([-1, 8, 1 << 32, -(1 << 40)], device=device), backend=backend
    )
    my.index_append(memory[1:3], keys[:0], torch.arange(0, device=device), backend=backend)
    my.index_append(memory[:0], keys, torch.arange(4, device=device), backend=backend)
    assert (memory == 77).all()


@pytest.mark.parametrize("power_of_two_scales", [False, True])
def test_a_key_that_is_not_finite_gets_a_nan_scale(device, backend, power_of_two_scales):
    cache, keys = filled(device, 1, 3), torch.randn(3, 128, device=device)
    keys[0, 5], keys[2, 127] = math.nan, -math.inf
    slots = torch.arange(3, device=device)
    my.index_append(cache, keys, slots, power_of_two_scales=power_of_two_scales, backend=backend)
    assert cache.flatten()[384:].view(torch.float32).isnan().tolist() == [True, False, True]
