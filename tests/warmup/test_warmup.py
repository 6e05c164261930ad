import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from moeyard.cli.warmup import parse_counts
from moeyard.warmup import warmup
from moeyard.warmup.model import DEEPSEEK_V3, model_named

V3 = model_named("deepseek-v3")


@pytest.mark.parametrize(
    ("backends", "most_tokens", "gemm"),
    [
        pytest.param("moe=triton", 2, "native gemm", id="mixed"),
        pytest.param("native", 40, "native gemm", marks=pytest.mark.hopper, id="native"),
        pytest.param("triton", 5, "triton gemm_kernel", marks=pytest.mark.hopper, id="triton"),
    ],
)
def test_a_warm_model_compiles_nothing_and_a_cold_call_is_refused(backends, most_tokens, gemm, tmp_path):
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs an sm_90 GPU, or none")
    (tmp_path / "file").touch()
    environment = os.environ | {
        "MOEYARD_BACKEND": backends,
        "MOEYARD_CACHE_DIR": str(tmp_path / "file" / "unwritable"),
        "TRITON_CACHE_DIR": str(tmp_path / "triton"),
        "TRITON_INTERPRET": "0",
    }
    command = [sys.executable, Path(__file__).with_name("serve.py"), str(most_tokens)]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    result = json.loads(done.stdout)
    assert result["kernels"][gemm] >= 1
    assert result["stages"] == {
        "finding": [most_tokens] * 2,
        "compiling": [sum(result["kernels"].values())] * 2,
    }
    assert "moe_route with -DEXPERTS=5" in result["refusals"]["native"]
    assert "route_kernel" in result["refusals"]["triton"]


def test_a_cpu_has_nothing_to_compile():
    report = warmup("deepseek-v3", device="cpu")
    assert (report.arch, report.kernels) == ("cpu", {})


def test_a_model_is_read_from_a_folder_or_its_config(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"text_config": DEEPSEEK_V3}))
    assert model_named(tmp_path) == model_named(str(tmp_path / "config.json")) == V3


def test_sizes_are_found_under_each_familys_names():
    transformers = pytest.importorskip("transformers")

    def model_of(family):
        return model_named(transformers.AutoConfig.for_model(family).to_dict())

    assert model_of("deepseek_v3") == V3
    found = {
        family: (model.experts, model.inner, model.top_k, model.heads)
        for family in ("gpt_oss", "mixtral", "qwen3_moe")
        for model in [model_of(family)]
    }
    assert found == {"gpt_oss": (128, 2880, 4, 0), "mixtral": (8, 14336, 2, 0), "qwen3_moe": (128, 768, 8, 0)}
    v4 = model_of("deepseek_v4")
    assert (v4.inner, v4.scoring, v4.limit, v4.heads) == (2048, "sqrtsoftplus", 10, 0)
    assert (model_of("kimi_k25").latent, model_of("glm_moe_dsa").heads) == (512, 0)


def test_stored_formats_come_from_a_config():
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    settings = {"quant_method": "compressed-tensors", "config_groups": {"all": {"weights": weights}}}
    config = DEEPSEEK_V3 | {"dtype": "float16", "quantization_config": settings}
    assert model_named(config).stored_formats == ("int4_fp16_128",)


@pytest.mark.parametrize(
    ("model", "options", "message"),
    [
        ("no such model", {}, "not a folder"),
        ({"model_type": "llama"}, {}, "model_type 'llama'"),
        ({"model_type": "mixtral"}, {}, "has no moe_intermediate_size or intermediate_size"),
        (DEEPSEEK_V3 | {"hidden_size": "wide"}, {}, "hidden_size of the config is a str"),
        (DEEPSEEK_V3, {"tokens": 0}, "tokens is 0"),
        (DEEPSEEK_V3, {"tokens": []}, "tokens is empty"),
        (DEEPSEEK_V3, {"kv_chache": "fp8"}, "option is 'kv_chache'"),
        (DEEPSEEK_V3, {"world": 8}, "needs ep"),
        (DEEPSEEK_V3, {"world": 8, "ep": V3.ep_config(max_tokens=4)}, "ep has max_tokens 4"),
        (DEEPSEEK_V3, {"arch": "sm_75"}, "arch is 'sm_75'"),
        (DEEPSEEK_V3, {"sm_count": 114}, "no arch"),
    ],
)
def test_bad_input_is_named(model, options, message):
    with pytest.raises((ValueError, TypeError, FileNotFoundError), match=message):
        warmup(model, **options)


def test_token_counts_are_numbers_and_ranges():
    assert parse_counts("8, 1-3,2") == [1, 2, 3, 8]
    for text in ("", "0", "4-2", "1-2-3", "x", "1-99999999"):
        with pytest.raises(ValueError, match="--tokens is"):
            parse_counts(text)
