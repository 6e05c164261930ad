import json
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
import torch

import moeyard as my
from moeyard.attention.decode.inputs import Inputs, Shape
from moeyard.moe.samples import Experts, random_mxfp4, random_routing
from moeyard.runtime.ops import OPS
from moeyard.verify import calls
from moeyard.verify.replay import replay


@pytest.fixture
def dump_of(tmp_path, monkeypatch):
    def dump(call):
        with monkeypatch.context() as patch:
            patch.setenv("MOEYARD_DEBUG_DUMP", str(tmp_path))
            call()
        (folder,) = tmp_path.iterdir()
        return folder

    return dump


@pytest.fixture
def folder(dump_of, device):
    return dump_of(Inputs(Shape((9,), 4), device).run)


def test_a_decode_call_is_saved_with_its_kernel_and_replays(dump_of, device, backend):
    inputs = Inputs(Shape((70, 0), 4, 2, "fp8", "fp8", rope_split2=True), device)
    folder = dump_of(lambda: inputs.run(backend=backend, plan=my.MLAPlan(2, device=device)))
    record = json.loads((folder / "call.json").read_text())
    assert record["chosen"]["backend"] == backend
    assert record["inputs"]["kv"][1]["strides"] == [64 * 576, 64, 1]
    if backend != "torch":
        assert "rows=16" in record["chosen"]["config"] and record["launches"][0]["arguments"]["batch"] == 2
    checks = list(replay(folder.parent, device))
    assert len(checks) == 4 and all(check.passed and check.backend == backend for check in checks)


@pytest.mark.parametrize(("num_splits", "merges"), [(1, 0), (2, 1)])
@pytest.mark.parametrize("backend", ["triton", pytest.param("native", marks=pytest.mark.hopper)])
def test_one_split_needs_no_merge(dump_of, device, backend, num_splits, merges):
    folder = dump_of(lambda: Inputs(Shape((99,), 4), device).run(backend=backend, num_splits=num_splits))
    launches = json.loads((folder / "call.json").read_text())["launches"]
    assert sum("merge" in launch["kernel"] for launch in launches) == merges


def test_an_append_is_saved_before_and_after(dump_of, device, backend):
    cache, rows = torch.zeros(2, 4, 656, dtype=torch.uint8, device=device), torch.randn(2, 576, device=device)
    slots = torch.tensor([6, 1], device=device)
    folder = dump_of(lambda: my.mla_append(cache, *rows.split((512, 64), 1), slots, backend=backend))
    assert [check.error for check in replay(folder, device)] == [0, 0]


def test_a_wrong_saved_result_is_a_mismatch(folder, device):
    outputs = folder / "outputs.safetensors"
    outputs.write_bytes(outputs.read_bytes()[:-16] + bytes(16))
    assert [check.case.split(" ", 1)[1] for check in replay(folder, device) if not check.passed] == [
        "as saved, lse"
    ]


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"version": 2}, "dump of version 2"), ({"op": "eval"}, "a call of 'eval'"), ({"inputs": 3}, "damaged")],
)
def test_a_foreign_dump_is_refused(folder, device, changes, message):
    path = folder / "call.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    with pytest.raises(ValueError, match=message):
        list(replay(folder, device))


@pytest.mark.parametrize("name", ["call.json", "inputs.safetensors"])
def test_a_truncated_file_is_named(folder, device, name):
    (folder / name).write_bytes((folder / name).read_bytes()[:50])
    with pytest.raises(ValueError, match=name.split(".")[0]):
        list(replay(folder, device))


def test_a_folder_that_cannot_be_written_loses_only_the_dump(tmp_path, monkeypatch, device):
    (tmp_path / "file").touch()
    monkeypatch.setenv("MOEYARD_DEBUG_DUMP", str(tmp_path / "file"))
    inputs = Inputs(Shape((9,), 4), device)
    with pytest.warns(RuntimeWarning, match="could not write"):
        assert inputs.errors(inputs.run()).out <= inputs.shape.limit


def test_the_other_ops_replay(tmp_path, monkeypatch, device):
    a = torch.randn(6, 128, device=device).bfloat16()
    with monkeypatch.context() as patch:
        patch.setenv("MOEYARD_DEBUG_DUMP", str(tmp_path))
        w = my.pack_weight(my.quantize(torch.randn(2, 64, 128, device=device), "mxfp4"))
        my.grouped_gemm(a, w, offsets=torch.tensor([0, 1, 4], device=device), out_dtype=torch.float32)
        my.swiglu(a, out_format="mxfp8", counts=torch.tensor([4], device=device))
        my.route(a.float(), 2)
    checks = list(replay(tmp_path, device))
    assert {check.op for check in checks} == {"quantize", "grouped_gemm", "swiglu", "route"}
    assert [check for check in checks if not check.passed] == []


def test_calls_with_global_scales_groups_and_given_ids_replay(tmp_path, monkeypatch, device):
    x, (ids, weights) = torch.randn(4, 128, device=device).half(), random_routing(4, 3, 2, device)
    experts = Experts.random(3, 128, 64, device)
    with monkeypatch.context() as patch:
        patch.setenv("MOEYARD_DEBUG_DUMP", str(tmp_path))
        my.quantize(x, "nvfp4", global_scale=torch.tensor(0.01, device=device))
        my.quantize(x, "int4", group_size=64)
        my.route(x, 2, scoring="sqrtsoftplus", ids=ids)
        experts.stored_as("nvfp4", "fp16").layer()(x, ids, weights)
        experts.stored_as("int4_fp16_128", "fp8_block").layer()(x, ids, weights)
    assert [check.passed for check in replay(tmp_path, device)] == [True] * 10


@pytest.mark.parametrize("name", OPS)
def test_a_sample_of_each_op_replays(dump_of, device, name):
    sample = next(iter(OPS[name].samples(device)))
    checks = list(replay(dump_of(lambda: calls.run(OPS[name], sample.arguments)), device))
    assert checks and all(check.passed and check.op == name for check in checks)


@pytest.mark.parametrize("activation_format", [None, "fp8_row"])
def test_a_layer_replays_with_its_options_and_its_backend(dump_of, device, backend, activation_format):
    shared = tuple(my.pack_weight(random_mxfp4(shape, device)) for shape in ((64, 64), (64, 32)))
    options = {"shared": shared, "limit": 3.0, "activation_format": activation_format, "backend": backend}
    layer = Experts.random(3, 64, 32, device, "gpt_oss").layer(**options)
    x = torch.randn(4, 64, device=device).bfloat16()
    folder = dump_of(lambda: layer(x, *random_routing(4, 3, 2, device)))
    assert [(check.backend, check.passed) for check in replay(folder, device)] == [(backend, True)] * 2
    # On torch the replay is its own reference, whichever backend the dump names.
    assert next(replay(folder, device, "torch")).error == 0


def test_dumps_from_three_threads_each_keep_their_backend(tmp_path, monkeypatch, device):
    backends, repeats = ("torch", "triton", "native" if device.type == "cuda" else "torch"), 20
    x, together = torch.randn(2, 32, device=device), Barrier(len(backends), timeout=120)

    def work(backend):
        for _ in range(repeats):
            together.wait()
            my.quantize(x, "mxfp4", backend=backend)

    monkeypatch.setenv("MOEYARD_DEBUG_DUMP", str(tmp_path))
    with ThreadPoolExecutor(len(backends)) as pool:
        list(pool.map(work, backends))
    records = [json.loads(path.read_text()) for path in tmp_path.glob("*/call.json")]
    assert len(records) == len(backends) * repeats
    for record in records:
        asked = record["inputs"]["backend"]
        assert (record["chosen"]["backend"], len(record["launches"])) == (asked, asked != "torch")
