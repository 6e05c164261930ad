"""Makes a torch operator of a function."""

from collections.abc import Callable
from typing import Any

import torch

from moeyard.runtime import repeat

_LIBRARY = torch.library.Library("moeyard", "DEF")


def operator(
    name: str,
    *,
    mutates: tuple[str, ...] = (),
    fake: Callable[..., Any] = lambda *_: None,
    schema: str = "",
) -> Callable[[Callable[..., Any]], Any]:
    """Without `schema`, the annotations and `mutates` give it. `fake` makes results that hold nothing.

    `torch.library.custom_op` does the same through several layers of Python, which a call would pay for.
    """

    def define(function: Callable[..., Any]) -> Any:
        run = torch.no_grad()(function)

        def kernel(*args: Any) -> Any:
            return repeat.call(run, args, {})

        declared = name + (schema or torch.library.infer_schema(function, mutates_args=mutates))
        # The kernels choose by strides, so the compiler must pass what an eager call would have got.
        _LIBRARY.define(declared, tags=(torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag))
        _LIBRARY.impl(name, kernel, "CompositeExplicitAutograd")
        _LIBRARY.impl(name, torch.library.fallthrough_kernel, "Autograd")  # no result has a gradient
        torch.library.register_fake(f"moeyard::{name}", fake, lib=_LIBRARY)
        return getattr(torch.ops.moeyard, name).default

    return define
