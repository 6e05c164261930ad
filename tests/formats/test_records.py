"""The records of elements and formats, against torch, the C++ header and the ops that take them."""

import dataclasses
import re
import subprocess

import pytest
import torch

import moeyard as my
from moeyard.formats.elements import E2M1, E4M3, E5M2, ELEMENTS, INT4, NO_ELEMENT
from moeyard.formats.numbers import ALL_FORMATS, FORMATS, decode_elements, formats_for
from moeyard.runtime import memo
from moeyard.runtime.cpp.source import INCLUDE_DIR


def cpp_name(element):
    return f"k{element.name.capitalize()}"


def test_cpp_has_the_same_elements_and_formats():
    claims = [f"kNoElement == {NO_ELEMENT}"]
    for each in ELEMENTS:
        claims += [f"{cpp_name(each)} == {each.code}", f"kBitsOf<{cpp_name(each)}> == {each.bits}"]
    for each in ALL_FORMATS.values():
        record = "Format<{F_ELEMENT}, {F_SCALE}, {F_BLOCK}>".format(**each.constants("F"))
        claims += [
            f"{record}::kElement == {cpp_name(each.element)}",
            f"{record}::kHasRowScale == {int(each.has_row_scale)}",
            f"{record}::kHasBlockScales == {int(each.block is not None)}",
        ]
    lines = ["#define __device__", '#include "elements.cuh"', "using namespace elements;"]
    program = "\n".join(lines + [f"static_assert({claim});" for claim in claims])
    command = ["g++", "-std=c++20", "-fsyntax-only", f"-I{INCLUDE_DIR}", "-x", "c++", "-"]
    result = subprocess.run(command, input=program, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr

    names = re.search(r"enum Element \{(.*?)\}", (INCLUDE_DIR / "elements.cuh").read_text(), re.DOTALL)[1]
    assert re.findall(r"k\w+", names) == ["kNoElement", *map(cpp_name, ELEMENTS)]


@pytest.mark.parametrize("element", [E2M1, E4M3, E5M2, INT4], ids=repr)
def test_an_elements_range_is_that_of_its_codes(element):
    values = decode_elements(torch.arange(256, dtype=torch.uint8).view(element.dtype), element)
    sizes = values[values.isfinite() & (values > 0)]
    assert sizes.max() == element.largest and sizes.min() == (
        1 if element is INT4 else 2.0**element.least_exponent
    )
    assert 2**element.top_exponent <= element.largest < 2 ** (element.top_exponent + 1)


def narrow(monkeypatch, name, *roles):
    record = dataclasses.replace(FORMATS[name], roles=roles)
    monkeypatch.setitem(FORMATS, name, record)
    monkeypatch.setitem(ALL_FORMATS, name, record)
    memo.forget()


EP_SIZES = {"hidden": 64, "num_experts": 2, "top_k": 1, "max_tokens": 4}


def dispatch(q):
    (ep,) = my.ExpertParallel.local(my.EPConfig(**EP_SIZES, backend="torch"), 1, "cpu")
    ep.dispatch(q, torch.zeros(4, 1, dtype=torch.int32), torch.ones(4, 1))


def weight(*shape):
    return my.pack_weight(my.quantize(torch.ones(shape), "mxfp4"))


@pytest.mark.parametrize(
    ("role", "use"),
    [
        ("weights", my.pack_weight),
        ("activations", lambda q: my.gemm(q, weight(8, 64))),
        ("activations", lambda q: my.swiglu(torch.ones(4, 64).bfloat16(), out_format=q.format)),
        ("activations", lambda q: my.MoE(weight(2, 64, 64), weight(2, 64, 32), activation_format=q.format)),
        ("dispatch", lambda q: my.EPConfig(**EP_SIZES, dispatch_format=q.format)),
        ("dispatch", dispatch),
    ],
)
def test_a_format_is_refused_in_a_role_that_it_lacks(monkeypatch, role, use):
    q = my.quantize(torch.ones(4, 64), "mxfp8_e5m2")
    use(q)
    narrow(monkeypatch, q.format, *(each for each in FORMATS[q.format].roles if each != role))
    assert q.format not in formats_for(role)
    with pytest.raises(
        ValueError, match=f"is 'mxfp8_e5m2', which is for .* only; for {role}, .*'mxfp8', 'fp8_row'"
    ):
        use(q)


def test_a_plain_format_is_no_quantized_one():
    with pytest.raises(ValueError, match="format is 'bf16'; expected one of 'mxfp4'"):
        my.quantize(torch.ones(4, 64), "bf16")
