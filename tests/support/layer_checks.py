"""What the tests of a layer's pieces share."""

import torch

from moeyard.runtime.trees import tensors_in

RESIDUAL_DTYPES = (torch.bfloat16, torch.float32)


def bytes_of(result):
    return [tensor.contiguous().view(torch.uint8) for tensor in tensors_in(result)]


def same_bits(actual, expected):
    return all(
        torch.equal(ours, theirs) for ours, theirs in zip(bytes_of(actual), bytes_of(expected), strict=True)
    )


def amid_nan(rows):
    """The same values in a view, with NaN on all sides of each row."""
    padded = rows.new_full((len(rows) + 2, *rows.shape[1:-1], rows.shape[-1] + 16), torch.nan)
    return padded[1:-1, ..., 8:-8].copy_(rows)
