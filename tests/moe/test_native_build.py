import re

import pytest

from moeyard.moe.native import activation, routing, sorting, summing
from moeyard.runtime.cpp.compiler import compile_with_log

SOURCES = [
    routing.source(256, 8, 4, "sigmoid"),
    routing.source(160, 8, 3, "softmax"),
    routing.source(5, 1, 1, "softmax"),
    routing.source(384, 1, 1, "sqrtsoftplus"),
    routing.source(384, 1, 1, "sqrtsoftplus", given=True),
    sorting.source(2, 0, 0),
    sorting.source(2, 1, 1),
    sorting.source(8, 2, 0),
    sorting.source(8, 0, 0),
    activation.source(1, 0, 0),
    activation.source(8, 1, 1),
    activation.source(8, 2, 0),
    summing.source(8, 0),
    summing.source(32, 1),
]


@pytest.mark.parametrize("source", SOURCES, ids=lambda source: source.entry + "".join(source.defines))
def test_compiles_cleanly_and_keeps_its_arrays_in_registers(source):
    _, log = compile_with_log(source, "sm_90")
    assert "warning" not in log.lower()
    assert set(re.findall(r"(\d+) bytes (?:spill|stack frame)", log)) == {"0"}
