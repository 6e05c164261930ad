"""The registered operators, and what torch.compile makes of the public ops."""

import inspect
import subprocess
import sys

import pytest
import torch

import moeyard as my
from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.moe.samples import Experts, random_mxfp4, random_routing
from moeyard.runtime.trees import tensors_in

HIDDEN, HEADS, EXPERTS = 128, 2, 4
# Inductor is slow on a CPU. "aot_eager" still traces, and rewrites the mutations.
compilers = pytest.mark.parametrize(
    "compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)]
)


@pytest.fixture(autouse=True)
def no_compiled_code():
    torch.compiler.reset()


def same_bits(first, second):
    pairs = list(zip(tensors_in(first), tensors_in(second), strict=True))
    return pairs and all(
        a.dtype == b.dtype and torch.equal(a.contiguous().view(torch.uint8), b.contiguous().view(torch.uint8))
        for a, b in pairs
    )


def traced_operators(function, *args, **options):
    """The result under fullgraph=True, and each of our operators that ran, with its arguments."""
    seen = []

    class Listener(torch.fx.Interpreter):
        def call_function(self, target, args, kwargs):
            if getattr(target, "namespace", None) == "moeyard":
                seen.append((target, args))
            return super().call_function(target, args, kwargs)

    def compiler(graph, _):
        return Listener(graph).run

    return torch.compile(function, fullgraph=True, backend=compiler)(*args, **options), seen


def opcheck(operator, args):
    tests = ["test_autograd_registration", "test_faketensor"]
    # These two compare values, with functions that torch lacks for fp8.
    if not any(each.is_floating_point() and each.itemsize == 1 for each in (*args[0], *args[1])):
        tests += ["test_schema", "test_aot_dispatch_dynamic"]
    torch.library.opcheck(operator, args, test_utils=tests)


def test_each_op_is_one_operator_that_passes_opcheck_and_gives_the_eager_bits(device, build):
    call = build(device)
    torch.manual_seed(0)
    twin = build(device)
    result, [(operator, args)] = traced_operators(call.op, *call.args, **call.options)
    expected = twin()
    assert type(result) is type(expected)
    assert same_bits(call.args[0], twin.args[0]) if result is None else same_bits(result, expected)
    opcheck(operator, args)


def test_an_op_has_its_planners_signature_without_the_plan():
    assert list(inspect.signature(my.quantize).parameters) == [
        "x",
        "format",
        "rule",
        "group_size",
        "global_scale",
        "backend",
    ]
    assert my.quantize.__doc__.startswith("Rounds `x`")


def test_text_that_looks_like_a_form_stays_text(device, calls):
    call, text = calls["gemm"](device), "k3:outw0:"
    with pytest.warns(RuntimeWarning, match=f"config '{text}' is retired"):
        compiled = torch.compile(call.op, fullgraph=True, backend="aot_eager")
        assert same_bits(compiled(*call.args, backend="triton", config=text), call(backend="triton"))


def test_merge_states(device):
    outs, lses = torch.randn(3, 8, 2, 64, device=device), torch.randn(3, 8, 2, device=device)
    for states in ((list(outs), list(lses)), (outs.transpose(1, 2), lses.transpose(1, 2))):
        result, [(operator, args)] = traced_operators(my.merge_states, *states)
        assert same_bits(result, my.merge_states(*states))
        opcheck(operator, args)


class DecodeLayer(torch.nn.Module):
    def __init__(self, device):
        super().__init__()
        self.projection = my.pack_weight(random_mxfp4((HIDDEN, HEADS * 512), device))
        self.router = my.pack_weight(random_mxfp4((EXPERTS, HIDDEN), device))
        self.moe = Experts.random(EXPERTS, HIDDEN, 64, device).layer()

    def forward(self, q, kv, new, slots, table, lengths):
        my.mla_append(kv, new[:, :512], new[:, 512:], slots)
        attended, _ = my.mla_decode(q, kv, table, lengths, softmax_scale=0.04)
        x = my.gemm(my.quantize(attended.flatten(1), "fp8_row"), self.projection)
        return self.moe(x, *my.route(my.gemm(x, self.router, out_dtype=torch.float32), 2))


@compilers
@pytest.mark.parametrize(("cache", "rope_split2"), [("bf16", False), ("fp8", True)])
def test_a_decode_layer_compiles_whole_for_any_batch(device, compiler, cache, rope_split2):
    layer = DecodeLayer(device)

    def step(q, pages, *rest):
        return layer(q, my.unpack_rope_split2(pages) if rope_split2 else pages, *rest)

    compiled = torch.compile(step, fullgraph=True, backend=compiler)
    for index, lengths in enumerate([(70, 3), (9, 65, 20), (5, 100, 64, 1, 7)]):
        inputs = Inputs(Shape(lengths, HEADS, cache=cache), device)
        pages = my.pack_rope_split2(inputs.pages) if rope_split2 else inputs.pages
        eager_pages, new = pages.clone(), torch.randn(len(lengths), 576, device=device).bfloat16()
        table, last = inputs.block_table, inputs.seq_lens.long() - 1
        rest = (new, table.gather(1, last[:, None] // 64)[:, 0] * 64 + last % 64, table, inputs.seq_lens)
        with torch.compiler.set_stance("fail_on_recompile" if index == 2 else "default"):
            out = compiled(inputs.q, pages, *rest)
        assert out.isfinite().all()
        assert same_bits((out, pages), (step(inputs.q, eager_pages, *rest), eager_pages))


@pytest.mark.gpu
@pytest.mark.parametrize("layout", ["whole", "views", "views as inputs"])
def test_inductor_never_copies_the_cache(device, calls, layout, monkeypatch):
    pages, *new = calls["mla_append"](device).args
    written, run = [], my.mla_append.record.run

    def listening(args, named, results):
        written.extend(tensors_in(named["kv"]))
        return run(args, named, results)

    monkeypatch.setattr(my.mla_append.record, "run", listening)

    def step(kv, *new):
        my.mla_append(my.unpack_rope_split2(kv) if layout == "views" else kv, *new)

    kv = my.unpack_rope_split2(pages) if layout == "views as inputs" else pages
    torch.compile(step, fullgraph=True)(kv, *new)
    assert {each.untyped_storage().data_ptr() for each in written} == {pages.data_ptr()}


def parallel_layer(device):
    config = my.EPConfig(hidden=HIDDEN, num_experts=EXPERTS, top_k=2, max_tokens=8)
    (layer,) = Experts.random(EXPERTS, HIDDEN, 64, device).local_ranks(config, 1)
    return layer, (torch.randn(5, HIDDEN, device=device).bfloat16(), *random_routing(5, EXPERTS, 2, device))


@compilers
def test_collective_layers_keep_their_order_even_if_unused(device, compiler, monkeypatch):
    layer, batch = parallel_layer(device)
    sent, dispatch = [], layer.ep.dispatch
    monkeypatch.setattr(
        layer.ep, "dispatch", lambda x, *rest, **named: sent.append(len(x)) or dispatch(x, *rest, **named)
    )

    def step(*batch):
        layer(*(each[:2] for each in batch))
        first = layer(*(each[:3] for each in batch))
        return layer(*batch), first

    result = torch.compile(step, fullgraph=True, backend=compiler)(*batch)
    assert sent == [2, 3, 5] and same_bits(result, step(*batch))


def test_the_collective_layer_passes_opcheck(device):
    layer, batch = parallel_layer(device)
    _, [(operator, args)] = traced_operators(layer, *batch)
    opcheck(operator, args)


def test_bare_dispatch_and_combine_break_the_graph(device):
    layer, batch = parallel_layer(device)

    def step(x, *routing):
        got = layer.ep.dispatch(x + x, *routing)
        return layer.ep.combine(got.tokens + got.tokens, got.handle)

    assert same_bits(torch.compile(step, backend="aot_eager")(*batch), 4 * batch[0])


def test_compiled_code_refuses_what_eager_code_does(device, calls):
    a, w = calls["gemm"](device).args
    with pytest.raises(ValueError, match=r"a has shape \[6, 32\]"):
        torch.compile(my.gemm, fullgraph=True, backend="aot_eager")(a[:, :32], w)


def test_results_have_no_gradient(device, calls):
    a, w = calls["gemm"](device).args
    compiled = torch.compile(lambda a: my.swiglu(my.gemm(a, w)), fullgraph=True, backend="aot_eager")
    assert not compiled(a.requires_grad_()).requires_grad


def test_eager_calls_skip_the_dispatcher(device, calls):
    x = calls["swiglu"](device).args[0]
    _, [(operator, args)] = traced_operators(my.swiglu, x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        my.quantize(x, "mxfp4")
        operator(*args)
    assert [event.name for event in profile.events() if "moeyard" in event.name] == ["moeyard::swiglu"]


def test_neither_import_nor_eager_calls_load_the_compiler():
    program = """
import sys, torch, moeyard
for _ in range(3):
    moeyard.quantize(torch.ones(32), "mxfp4")
assert not {"torch._dynamo", "triton"} & set(sys.modules) and not torch.cuda.is_initialized()
"""
    subprocess.run([sys.executable, "-c", program], check=True)
