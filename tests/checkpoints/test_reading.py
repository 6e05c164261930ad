import json

import pytest
import torch

from moeyard.checkpoints.experts import stored_layers
from moeyard.checkpoints.files import INDEX, CheckpointError
from moeyard.checkpoints.hub import open_checkpoint

STEM = "model.layers.1.mlp.experts.2.up_proj"


def read_everything(folder):
    layers = stored_layers(open_checkpoint(folder))
    return [layer.read_stack(range(layer.experts), "mxfp4", torch.device("cpu")) for layer in layers.values()]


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
            {"weight": byte_matrix(32), "weight_scale": byte_matrix(4, torch.float8_e4m3fn)},
            "needs E8M0 bytes",
        ),
        (
            {"weight_packed": byte_matrix(32, torch.int32), "weight_scale": byte_matrix(2)},
            "dtype torch.int32",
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
