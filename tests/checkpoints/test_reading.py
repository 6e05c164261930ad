import json

import pytest
import torch

import moeyard as my
from moeyard.checkpoints import files
from moeyard.checkpoints.contents import contents_of
from moeyard.checkpoints.experts import stored_layers
from moeyard.checkpoints.files import INDEX
from moeyard.checkpoints.hub import open_checkpoint
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.checkpoints.rounding import Rounding

STEM = "model.layers.1.mlp.experts.2.up_proj"


def read_everything(folder):
    layers = stored_layers(open_checkpoint(folder))
    return [
        layer.read_stack(range(layer.experts), Rounding("mxfp4"), torch.device("cpu"))
        for layer in layers.values()
    ]


def assert_refused(folder, file, cause):
    with pytest.raises(CheckpointError, match=cause) as raised:
        read_everything(folder)
    assert str(raised.value).startswith(f"{folder / file}") and "\n" not in str(raised.value)


@pytest.mark.parametrize("kept", [0, 5, 100, -1])
def test_a_truncated_shard(tensors, save, kept):
    shard = save(tensors) / "part1.safetensors"
    shard.write_bytes(shard.read_bytes()[:kept])
    assert_refused(shard.parent, shard.name, "truncated")


@pytest.mark.parametrize(
    ("file", "content", "cause"),
    [
        ("part0.safetensors", None, "the file is missing"),
        ("part0.safetensors", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("config.json", None, "the file is missing"),
        ("config.json", '{"model_type": "qwen3_moe",', "not valid JSON.*line 1"),
        ("config.json", "[" * 100_000, "not valid JSON"),
        ("config.json", "[]", "expected a JSON object"),
        (
            "config.json",
            '{"model_type": "mixtral", "quantization_config": {"transform_config": [1]}}',
            "rotated",
        ),
        (INDEX, '{"weight_map": {"a": 1}}', "no weight_map"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_file(tensors, save, file, content, cause):
    path = save(tensors) / file
    path.unlink()
    if content is not None:
        path.write_text(content)
    assert_refused(path.parent, file, cause)


@pytest.mark.parametrize("name", ["../part0.safetensors", "a/../../b", "..\\b", "C:\\b", "{folder}/../b"])
def test_a_shard_outside_the_folder(tensors, save, name):
    folder = save(tensors)
    (folder / INDEX).write_text(json.dumps({"weight_map": {"model.norm.weight": name.format(folder=folder)}}))
    assert_refused(folder, INDEX, "outside the folder")


def test_an_index_that_lists_a_tensor_its_shard_lacks(tensors, save):
    folder = save(tensors)
    (folder / INDEX).write_text('{"weight_map": {"model.norm.weight": "part1.safetensors"}}')
    assert_refused(folder, "part1.safetensors", "'model.norm.weight' is not here")


def test_pickles_are_never_read(tensors, save):
    folder = save(tensors)
    (folder / INDEX).unlink()
    torch.save(tensors, folder / "pytorch_model.bin")
    assert_refused(folder, "", "pickled weights are never read")


def byte_matrix(columns, dtype=torch.uint8):
    return torch.zeros(32, columns, dtype=torch.uint8).view(dtype)


@pytest.mark.parametrize(
    ("stored", "cause"),
    [
        ({"weight_packed": byte_matrix(32)}, rf"scale tensor, such as '{STEM}\.weight_scale', is missing"),
        ({"weight": byte_matrix(64, torch.float8_e4m3fn)}, "scale tensor"),
        (
            {"weight": byte_matrix(32), "weight_scale": byte_matrix(2, torch.float8_e4m3fn)},
            "needs E8M0 bytes",
        ),
        (
            {"weight": byte_matrix(32), "weight_scale": byte_matrix(4, torch.float8_e4m3fn)},
            "is nvfp4, but has no weight_scale_2",
        ),
        *(
            (
                {"weight": byte_matrix(32), "weight_scale": byte_matrix(4, torch.float8_e4m3fn), name: scale},
                cause,
            )
            for name, scale, cause in (
                ("weight_scale_2", torch.ones(3), "expected one float"),
                ("weight_global_scale", torch.zeros(1), "not a positive number"),
            )
        ),
        ({"weight": torch.zeros(32, 8, dtype=torch.int64)}, "dtype I64"),
        (
            {"weight_packed": byte_matrix(32, torch.int32), "weight_scale": byte_matrix(2)},
            "fits no int4 matrix",
        ),
        ({"weight": torch.zeros(32, 96)}, r"holds a \[32, 96\] matrix; its down matrix needs \[32, 64\]"),
        ({"weight": torch.zeros(32)}, "expected a matrix"),
    ],
)
def test_a_matrix_that_cannot_be_read(tensors, save, stored, cause):
    del tensors[f"{STEM}.weight"]
    assert_refused(
        save(tensors | {f"{STEM}.{suffix}": part for suffix, part in stored.items()}), "part", cause
    )


def test_paths_that_are_no_folder(tensors, save, tmp_path):
    with pytest.raises(NotADirectoryError, match="expected the folder"):
        open_checkpoint(save(tensors) / "part0.safetensors")
    with pytest.raises(FileNotFoundError, match="is not a folder"):
        open_checkpoint(str(tmp_path / "absent"))


def test_a_shard_that_cannot_be_opened_says_why(tensors, save, plain_user):
    parent, bound = plain_user
    shard = save(tensors, parent) / "part1.safetensors"
    shard.chmod(0)
    with bound(), pytest.raises(PermissionError, match=r"part1\.safetensors"):
        open_checkpoint(shard.parent)
    shard.unlink()
    shard.symlink_to("blob")
    assert_refused(shard.parent, shard.name, "missing; it links to blob")
    shard.unlink()
    shard.mkdir()
    assert_refused(shard.parent, shard.name, "is a folder")


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"num_hidden_layers": 10**6}, "num_hidden_layers 1000000; expected 0 to 10000"),
        ({"num_labels": 10**9}, "num_labels 1000000000"),
        ({"num_hidden_layers": 9999}, "no tensor of layer 2"),
        ({"num_hidden_layers": 2, "num_experts": 10**9}, "layer 0 has 3 experts"),
        ({"transformers_weights": "../model.safetensors"}, "outside the folder"),
    ],
    ids=str,
)
def test_an_absurd_config_is_refused_before_anything_is_built(tensors, save, config, cause):
    with pytest.raises(CheckpointError, match=cause):
        contents_of(open_checkpoint(save(tensors, **config)))


def packed(tensors, stem):
    q = my.quantize(tensors.pop(f"{stem}.weight"), "mxfp4")
    tensors |= {f"{stem}.weight_packed": q.data, f"{stem}.weight_scale": q.scales}
    return q


@pytest.mark.parametrize("stem", [STEM, "model.layers.1.self_attn.o_proj"])
@pytest.mark.parametrize(
    ("suffix", "extra", "cause"),
    [
        ("input_rotation", torch.eye(4), "not supported"),
        ("weight_scale_2", torch.ones(1), "not supported"),
        ("weight_scale_inv", torch.ones(1), "not supported"),
        ("weight_g_idx", torch.arange(64), "not supported"),
        ("weight", torch.ones(32, 64), "not supported"),
        ("weight_zero_point", torch.ones(32, 2), "is not zero"),
        ("weight_shape", torch.tensor([32, 60]), r"says \[32, 60\]"),
    ],
)
def test_a_tensor_that_changes_a_quantized_matrix(tensors, save, stem, suffix, extra, cause):
    tensors.setdefault(f"{stem}.weight", torch.randn(32, 64))
    packed(tensors, stem)
    folder = save(tensors | {f"{stem}.{suffix}": extra})
    with pytest.raises(CheckpointError, match=f"'{stem}.{suffix}' .*{cause}"):
        contents_of(open_checkpoint(folder)).layers[1].stored_format()


@pytest.mark.parametrize(
    "name", ["2.up_proj.weight_scale", "2.up_proj.lora_A.weight", "2.norm.weight", "gate_up_proj"]
)
def test_any_other_tensor_among_the_experts(tensors, save, name):
    with pytest.raises(CheckpointError):
        read_everything(save(tensors | {f"model.layers.1.mlp.experts.{name}": torch.ones(3, 64, 64)}))


def test_tensors_that_change_no_weight(tensors, save):
    q = packed(tensors, STEM)
    tensors[f"{STEM}.weight_packed"] = q.data.view(torch.float4_e2m1fn_x2)
    extras = {
        "weight_zero_point": torch.zeros(32, 2),
        "weight_shape": torch.tensor([32, 64]),
        "input_scale": torch.ones(1),
    }
    contents = contents_of(
        open_checkpoint(save(tensors | {f"{STEM}.{key}": each for key, each in extras.items()}))
    )
    assert contents.unapplied == [
        f"stored scales of activations and of the cache are not used: {STEM}.input_scale"
    ]
    assert contents.layers[1].stored_format() == "float and mxfp4"
    assert torch.equal(
        contents.layers[1].read(2, Rounding("mxfp4"), torch.device("cpu")).gate_up.data[32:], q.data
    )


def stacks(layers, experts=4):
    shapes = {"gate_up_proj": (experts, 64, 32), "down_proj": (experts, 32, 32)}
    return {
        f"model.layers.{layer}.mlp.experts.{stem}": torch.randn(shape)
        for layer in range(layers)
        for stem, shape in shapes.items()
    }


def test_stacks_of_unequal_length(save):
    tensors = stacks(1) | {"model.layers.0.mlp.experts.gate_up_proj": torch.ones(5, 64, 32)}
    assert_refused(save(tensors), "part", "expected 4 experts on its first axis")


@pytest.mark.parametrize(("mapped_bytes", "most_opens"), [(files.MAPPED_BYTES, 4), (100_000, 2 + 2 * 10)])
def test_a_header_is_parsed_for_so_many_bytes_and_not_for_each_expert(
    save, monkeypatch, mapped_bytes, most_opens
):
    tensors, opens, safe_open = stacks(20), [], files.safe_open
    monkeypatch.setattr(files, "MAPPED_BYTES", mapped_bytes)
    monkeypatch.setattr(files, "safe_open", lambda *args, **kw: opens.append(args) or safe_open(*args, **kw))
    last = read_everything(save(tensors))[-1]
    assert len(opens) <= most_opens
    assert torch.equal(
        last.down.data, my.quantize(tensors["model.layers.19.mlp.experts.down_proj"], "mxfp4").data
    )
