import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from moeyard.checkpoints import encodings
from moeyard.checkpoints.quantization import Quantization, quantization_of

QUARK_FP4 = {
    "dtype": "fp4",
    "qscheme": "per_group",
    "ch_axis": -1,
    "group_size": 32,
    "scale_format": "e8m0",
    "scale_type": "float",
    "round_method": "half_even",
    "observer_cls": "PerBlockMXObserver",
}


def quark(weight=QUARK_FP4, **changes):
    return {
        "quant_method": "quark",
        "algo_config": None,
        "exclude": ["lm_head"],
        "export": {"pack_method": "reorder", "weight_format": "real_quantized", "min_kv_scale": 0.0},
        "global_quant_config": {"weight": weight, "input_tensors": QUARK_FP4, "bias": None},
        "quant_mode": "eager_mode",
    } | changes


def int4(**changes):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32} | changes
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def test_int4_tells_its_group():
    assert quantization_of(int4()) == Quantization(frozenset({"int4"}), None, (), frozenset({32}))


@pytest.mark.parametrize(
    ("given", "formats", "unapplied"),
    [
        (None, [], []),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["lm_head"]}, ["mxfp4"], []),
        (
            {
                "quant_method": "fp8",
                "fmt": "e4m3",
                "activation_scheme": "dynamic",
                "weight_block_size": [128, 128],
            },
            ["fp8_block"],
            ["activation_scheme"],
        ),
        (
            {"quant_method": "fp8", "weight_block_size": [128, 128], "expert_dtype": "fp4"},
            ["fp8_block", "mxfp4"],
            [],
        ),
        (
            {"quant_method": "mxfp8", "weight_block_size": [1, 32], "novelty": 1, "off": False},
            ["mxfp8"],
            ["novelty"],
        ),
        ({"quant_algo": "FP8", "kv_cache_quant_algo": "FP8"}, ["fp8_tensor"], ["kv_cache_quant_algo"]),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16}, ["nvfp4"], []),
        (
            {
                "quant_algo": "MIXED_PRECISION",
                "quantized_layers": {"a": {"quant_algo": "FP8"}, "b": {"quant_algo": "W4A16_NVFP4"}},
            },
            ["fp8_tensor", "nvfp4"],
            [],
        ),
        ({"quant_method": "auto-round", "data_type": "mx_fp", "bits": 4.0, "group_size": 32}, ["mxfp4"], []),
        (quark(algo_config=[{"name": "gptq"}]), ["mxfp4"], ["global_quant_config.input_tensors"]),
        (
            quark(layer_quant_config={"*attn*": {"weight": {"dtype": "fp8_e4m3", "qscheme": "per_channel"}}}),
            ["mxfp4", "fp8_row"],
            ["global_quant_config.input_tensors"],
        ),
    ],
    ids=lambda value: str(value)[:40],
)
def test_settings_that_we_run(given, formats, unapplied):
    assert quantization_of(given) == Quantization(frozenset(formats), None, tuple(unapplied))


@pytest.mark.parametrize(
    ("given", "reason"),
    [
        ({"quant_method": "gptq", "bits": 4}, "quant_method is 'gptq'"),
        ({"quant_method": "awq", "bits": 4}, "quant_method is 'awq'"),
        ({"quant_method": "bitsandbytes"}, "quant_method is 'bitsandbytes'"),
        ({"bits": 4, "group_size": 64}, "quant_method is None"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "weights are nvfp4_awq"),
        ({"quant_algo": "NVFP4", "has_zero_point": True}, "asymmetric"),
        (int4(symmetric=False), "symmetric is False"),
        (int4(actorder="group"), "actorder is 'group'"),
        (int4(group_size=16), "int4 in blocks of 16"),
        (int4() | {"format": "marlin-24"}, "int4 stored as marlin-24"),
        ({"quant_method": "auto-round", "bits": 4, "group_size": 128}, "weights are int4"),
        ({"quant_method": "fp8", "weight_block_size": [64, 64]}, "fp8 in blocks of (64, 64)"),
        (
            {"quant_method": "compressed-tensors", "sparsity_config": {"format": "sparse-24-bitmask"}},
            "sparse-24",
        ),
        (quark(algo_config=[{"name": "awq"}, {"name": "rotation"}]), "rotated (algo_config)"),
        (quark(algo_config={"name": "novelty"}), "the algorithm 'novelty'"),
        (quark(export={"weight_format": "fake_quantized"}), "export.weight_format is 'fake_quantized'"),
        (quark(QUARK_FP4 | {"dtype": "fp6_e2m3"}), "weights are fp6_e2m3"),
        (quark(QUARK_FP4 | {"ch_axis": 0}), "fp4 in blocks of 32 rows"),
        (quark([QUARK_FP4 | {"group_size": 16}, {"dtype": "fp8_e4m3"}]), "weights are nvfp4"),
        ("fp8", "expected an object"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_settings_that_we_refuse(given, reason):
    assert reason in quantization_of(given).refusal


@pytest.mark.parametrize("is_spelled_out", [True, False])
def test_each_preset_of_compressed_tensors(is_spelled_out):
    library = pytest.importorskip("compressed_tensors.quantization")
    runs = {"FP8": "fp8_tensor", "FP8_DYNAMIC": "fp8_row", "FP8_BLOCK": "fp8_block"}
    runs |= {
        "MXFP4": "mxfp4",
        "MXFP4A16": "mxfp4",
        "MXFP4XFP8": "mxfp4",
        "MXFP8": "mxfp8",
        "MXFP8A16": "mxfp8",
    }
    runs |= {"NVFP4": "nvfp4", "NVFP4A16": "nvfp4", "W4A16": "int4", "W4A8": "int4", "W4AFP8": "int4"}
    named = {"W8A16": "its weights are int8", "W8A8": "its weights are int8"}
    for preset in library.quant_scheme.PRESET_SCHEMES.keys() - {"UNQUANTIZED"}:
        given = {"quant_method": "compressed-tensors", "config_groups": {preset: ["Linear"]}}
        given["format"] = "pack-quantized"  # on which only integers depend
        verdict = quantization_of(
            library.QuantizationConfig(**given).model_dump() if is_spelled_out else given
        )
        if preset == "W4A4":  # its name alone does not tell its groups
            continue
        if preset in runs:
            assert (verdict.formats, verdict.refusal) == ({runs[preset]}, None)
            assert all(each.endswith("input_activations") for each in verdict.unapplied)
        else:
            assert verdict.refusal and named.get(preset, "") in verdict.refusal, preset


WORDS = st.sampled_from(
    [
        *quark(),
        *QUARK_FP4,
        "config_groups",
        "weights",
        "weight",
        "type",
        "block_structure",
        "weight_block_size",
        "name",
    ]
)
ANY_JSON = st.recursive(
    st.none() | st.booleans() | st.integers(-1, 32) | WORDS,
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(WORDS, inner, max_size=4),
)


@settings(max_examples=200)
@given(st.sampled_from(["quark", "compressed-tensors", "fp8", "modelopt"]), st.dictionaries(WORDS, ANY_JSON))
def test_any_json_gets_a_verdict(method, content):
    verdict = quantization_of(content | {"quant_method": method})
    assert verdict.refusal or verdict.formats <= {encoding.name for encoding in encodings.ENCODINGS}
