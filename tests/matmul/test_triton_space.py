import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from triton_traits import ragged

from moeyard.formats.elements import E8M0
from moeyard.formats.numbers import ALL_FORMATS
from moeyard.matmul.layouts import layout_for
from moeyard.matmul.samples import FORMAT_PAIRS
from moeyard.matmul.scale_range import ScaleRange
from moeyard.matmul.space import Problem
from moeyard.matmul.triton import space
from moeyard.runtime.device import DeviceInfo

SHARED_KB = {
    "sm_80": 163,
    "sm_86": 99,
    "sm_90": 227,
    "sm_100": 227,
    "sm_120": 99,
    "gfx942": 64,
    "gfx950": 160,
}


@st.composite
def problems(draw, arch, batch_invariant=False):
    experts, rows = draw(st.sampled_from([1, 32])), draw(st.sampled_from([1, 33, 128, 4096]))
    n, k = draw(st.sampled_from([(8, 32), (576, 720), (2880, 2880), (4096, 7168)]))
    formats = draw(st.sampled_from(FORMAT_PAIRS))
    spread = draw(st.sampled_from([3, 40])) if ALL_FORMATS[formats[1]].scale is E8M0 else 0
    k = ragged(k, *formats)
    shape = (experts * rows, n, k, experts, "dense" if experts == 1 else "offsets", rows)
    out_dtype = draw(st.sampled_from([torch.bfloat16, torch.float32]))
    return Problem(
        *shape, *formats, out_dtype, layout_for(arch).name, ScaleRange(127, spread), batch_invariant
    )


def info_of(arch):
    return DeviceInfo(arch, arch, 132, SHARED_KB[arch] << 10, 32)


@pytest.mark.parametrize("arch", SHARED_KB)
@given(data=st.data())
def test_the_default_is_a_candidate_and_all_have_their_own_text(arch, data):
    problem = data.draw(problems(arch))
    candidates = space.candidates(problem, info_of(arch))
    assert space.choose(problem, info_of(arch)) in candidates
    assert len(set(map(str, candidates))) == len(candidates)
    assert {each.pipeline for each in candidates}.isdisjoint({"tdm", "tdm_deep"})


@given(problem=problems("sm_90", batch_invariant=True))
def test_a_batch_invariant_choice_ignores_the_rows(problem):
    config = space.choose(problem, info_of("sm_90"))
    assert config == space.choose(problem._replace(m=7, expected_rows=2), info_of("sm_90"))
    assert config.split_k == 1
    assert config in space.candidates(problem, info_of("sm_90"))
