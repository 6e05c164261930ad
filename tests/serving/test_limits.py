"""Input past a size limit is refused before anything is allocated for it."""

import pytest
import torch

import moeyard as my

INDEX = torch.zeros((), dtype=torch.int32)


def huge(*shape, dtype=torch.bfloat16):
    return torch.zeros((), dtype=dtype).expand(shape)


def decode(tokens=1, pages=1, batch=1):
    table, lengths = INDEX.expand(batch, 1), INDEX.expand(batch)
    return my.mla_decode(huge(tokens, 1, 576), huge(pages, 1, 576), table, lengths, softmax_scale=1.0)


def append(tokens=1, page_size=1):
    my.mla_append(huge(1, page_size, 576), huge(tokens, 512), huge(tokens, 64), INDEX.expand(tokens))


TOO_LARGE = {
    f"x has {2**31} rows": lambda: my.quantize(huge(2**31, 32), "mxfp4"),
    f"x has {2**31} columns": lambda: my.quantize(huge(2**31), "mxfp4"),
    f"q has {2**20 + 1} tokens": lambda: decode(tokens=2**20 + 1),
    f"kv has {2**31} pages": lambda: decode(pages=2**31),
    f"seq_lens has {2**20 + 1} requests": lambda: decode(batch=2**20 + 1),
    f"latent has {2**31} tokens": lambda: append(tokens=2**31),
    f"kv has {2**31} tokens a page": lambda: append(page_size=2**31),
    f"outs has {2**31} rows": lambda: my.merge_states(huge(2, 2**23, 128, 8), huge(2, 2**23, 128)),
    f"logits has {2**24 + 1} tokens": lambda: my.route(huge(2**24 + 1, 8), 2),
    f"h has {2**24 + 1} rows": lambda: my.swiglu(huge(2**24 + 1, 16)),
    f"h has {2**24 + 2} columns": lambda: my.swiglu(huge(2**24 + 2)),
    "h has 1025 experts": lambda: my.swiglu(huge(1025, 1, 16), counts=INDEX.expand(1025)),
}


@pytest.mark.parametrize("message", TOO_LARGE)
def test_the_error_gives_the_size_and_the_limit(message):
    with pytest.raises(ValueError, match=rf"^{message}; the limit is \d+$"):
        TOO_LARGE[message]()
