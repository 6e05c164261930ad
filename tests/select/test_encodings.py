import dataclasses
from pathlib import Path

import pytest

from moeyard.matmul import selection
from moeyard.matmul.features import DENSE, GROUPED, VECTOR_WIDTH, DenseEngine
from moeyard.matmul.native.config import NativeConfig, shared_bytes
from moeyard.matmul.samples import FORMAT_PAIRS
from moeyard.matmul.triton.space import TritonConfig
from moeyard.runtime.device import H100
from moeyard.select import model
from moeyard.select.encodings import Vocabulary
from moeyard.select.files import UnusableFileError
from moeyard.select.spec import ModelSpec, why_incompatible
from moeyard.tune.gemm_shapes import Shape

# Two trees, fitted to invented times that favour the "tma" pipeline. Never regenerate it.
STORED = Path(__file__).with_name("model_without_tdm.json")
FORMAT_NAMES = ("bf16", "fp16", "mxfp4", "mxfp8", "mxfp8_e5m2", "fp8_row")
PUBLISHED = {
    "pipeline": ("pointers", "async", "tma", "warp_specialized", "tdm", "tdm_deep"),
    "epilogue": ("direct", "tma", "workspace_sum", "shared_sum", "tdm"),
    "scheduler": ("tiles", "split_k", "persistent"),
    "output": ("plain", "gated", "scattered"),
    "operand": ("bf16", "fp16", "fp8", "scaled"),
    "a_format": FORMAT_NAMES,
    "w_format": FORMAT_NAMES,
    "grouping": ("offsets", "counts", "gathered"),
}


def features(backend, problem, configs, info=H100, routing="equal"):
    (rows,) = selection.GEMM.scenarios(backend, problem, configs, info, routing).features
    return rows


def stored_model_for(arch, folder):
    stored = model.load(STORED, VECTOR_WIDTH, "triton", "sm_90")
    model.save(dataclasses.replace(stored, spec=dataclasses.replace(stored.spec, arch=arch)), folder / "old")
    return folder / "old"


def test_codes_are_only_appended():
    for vocabulary in GROUPED.vocabularies:
        published = PUBLISHED[vocabulary.category]
        assert [vocabulary.code(name) for name in published] == list(range(len(published)))


def test_a_format_that_moved_is_caught():
    spec = ModelSpec.of(DENSE, "native", "any", "sm_90")
    spec.vocabularies["w_format"].insert(0, "retired")
    assert "another code for the w_format" in why_incompatible(spec, DENSE, "sm_90")


def test_an_unknown_name_is_an_error():
    with pytest.raises(ValueError, match="the pipeline 'ping_pong' has no code"):
        DENSE.vocabularies[0].code("ping_pong")


@pytest.mark.parametrize("engine", [VECTOR_WIDTH, GROUPED])
def test_derived_engines_inherit_codes_and_carry_their_own_versions(engine):
    assert engine.vocabularies[: len(DENSE.vocabularies)] == DENSE.vocabularies
    assert set(DENSE.feature_names) - {"estimate_over_least"} < set(engine.feature_names)
    assert "version" in vars(type(engine))


@pytest.mark.parametrize("arch", ["sm_90", "gfx950"])
def test_a_model_from_before_tdm_still_predicts_where_there_is_no_tdm(arch, folder):
    old = model.load(stored_model_for(arch, folder), VECTOR_WIDTH, "triton", arch)
    assert "tdm" not in old.spec.vocabularies["pipeline"]
    assert set(old.spec.feature_names) < set(VECTOR_WIDTH.feature_names)
    choice = selection.choose("triton", Shape(128, 4096, 7168).problem(H100), H100, old)
    assert (choice.source, choice.config.pipeline) == ("model", "tma")


@pytest.mark.parametrize(
    ("stored", "wanted", "reason"),
    [
        ("gfx1250", "gfx1250", "no code for the pipeline 'tdm'"),
        (None, "sm_90", "for no architecture"),
        ("sm_90", "gfx950", "for sm_90, not gfx950"),
    ],
)
def test_a_model_from_before_tdm_is_refused(stored, wanted, reason, folder):
    with pytest.raises(UnusableFileError, match=reason):
        model.load(stored_model_for(stored, folder), VECTOR_WIDTH, "triton", wanted)


def test_a_forgotten_version_bump_is_caught():
    pipeline, *others = DENSE.vocabularies
    new = {"new": lambda arch: arch == "sm_100"}

    def engine_with(traits):
        return type("Edited", (DenseEngine,), {"vocabularies": (Vocabulary("pipeline", traits), *others)})()

    def fault(engine, arch):
        return why_incompatible(ModelSpec.of(DENSE, "triton", "any", arch), engine, arch)

    assert fault(engine_with(pipeline.traits | new), "sm_90") is None
    assert "no code" in fault(engine_with(pipeline.traits | new), "sm_100")
    assert "another code" in fault(engine_with(new | pipeline.traits), "sm_90")


@pytest.mark.parametrize(
    "change",
    [
        {"engine": "grouped"},
        {"encoding_version": 99},
        {"feature_names": [*DENSE.feature_names[::-1]]},
        {"feature_names": ["retired", *DENSE.feature_names]},
    ],
)
def test_another_engine_release_or_feature_order_is_refused(change):
    spec = ModelSpec.of(DENSE, "native", "any", "sm_90")
    assert why_incompatible(spec, DENSE, "sm_90") is None
    assert why_incompatible(dataclasses.replace(spec, **change), DENSE, "sm_90")


@pytest.mark.parametrize(
    ("backend", "arch"),
    [("native", "sm_90")]
    + [("triton", arch) for arch in ("cpu", "sm_80", "sm_90", "sm_100", "gfx942", "gfx950", "gfx1250")],
)
def test_every_candidate_has_codes_that_its_architecture_has(backend, arch):
    info, space = dataclasses.replace(H100, arch=arch), selection.space_of(backend)
    for a_format, w_format in FORMAT_PAIRS:
        problem = Shape(64, 512, 4096, 2, "offsets", a_format=a_format, w_format=w_format).problem(info)
        if reason := space.why_unsupported(problem, info):
            pytest.skip(reason)
        rows = features(backend, problem, space.candidates(problem, info), info)
        assert len({tuple(row) for row in rows}) == len(rows), "a model could not tell two candidates apart"
        for vocabulary in GROUPED.vocabularies:
            codes = set(rows[:, GROUPED.feature_names.index(vocabulary.category)])
            assert codes <= set(map(vocabulary.code, vocabulary.names_on(arch)))


def test_remembered_tilings_are_those_of_the_whole_problem():
    problem = Shape(100, 2880, 2880, 64, "offsets", a_format="fp8_row").problem(H100)
    configs = selection.GEMM.candidates("native", problem, H100)
    rows = features("native", problem, configs, H100)
    found = rows[:, GROUPED.feature_names.index("shared_bytes")].tolist()
    assert found == [shared_bytes(problem, config) for config in configs]


def test_grouped_features_keep_their_meaning():
    problem = Shape(24, 1024, 2048, 8, "counts", capacity=48).problem(H100)
    config = NativeConfig(tokens=32, row_groups=2, k_groups=2, split=2, stages=4)
    configs = selection.GEMM.candidates("native", problem, H100)
    found, if_random, if_uneven = (
        dict(zip(GROUPED.feature_names, rows[configs.index(config)], strict=True))
        for rows in (
            features("native", problem, configs, H100, each) for each in ("equal", "random", "uneven")
        )
    )
    share = 132 / 128
    expected = {
        "flops": 2 * 8 * 24 * 1024 * 2048,
        "moved_bytes": 8 * (1024 * 1088 + 24 * (4096 + 2048)),
        "tile_columns": 128,
        "tile_fill": 0.75,
        "steps": 4,
        "blocks": 128,
        "waves": 1,
        "wave_fill": 128 / 132,
        "products_per_sm": 32 * 128 * 1024,
        "loaded_bytes_per_sm": 32 * 2048 + 128 * 544,
        "buffer_fill": 0.5,
        "spare_rows_share": 8 / 24,
        "columns_per_warp": 16,
        "columns_in_flight": 128 * 2 * 4,
        "weight_share": share,
        "product_share": share * 32 / 24,
        "step_share": share * (32 + 64) / (24 + 64),
        "tile_share": share * 1.5 / 1.25,
        "load_share": share * (1 + 32 * 4096 / (128 * 1088)) / (1 + 24 * 4096 / (1024 * 1088)),
        "pipeline": 3,
        "epilogue": 3,
        "grouping": 1,
    }
    assert {name: found[name] for name in expected} == pytest.approx(expected)
    # Experts of 3, 9, ..., 45 rows have 11 tiles, so some SMs take two blocks rather than one.
    expected = {"row_tiles": 11 / 8, "sm_fill": 176 / 264, "weight_share": 2 * share}
    assert {name: if_uneven[name] for name in expected} == pytest.approx(expected)
    # 24 rows, give or take 1, 2, 4 and 8, all fit one tile.
    assert (if_random["row_tiles"], if_random["rows_deviation"]) == pytest.approx((1, (85 / 4) ** 0.5 / 24))


@pytest.mark.parametrize(("capacity", "routings"), [(0, 3), (4096, 2)])
def test_scenarios_computed_together_are_those_computed_alone(capacity, routings):
    problem = Shape(64, 2880, 2880, 32, "offsets", capacity).problem(H100)
    configs = selection.GEMM.candidates("native", problem, H100)
    weights, together = selection.GEMM.scenarios("native", problem, configs, H100)
    alone = [features("native", problem, configs, H100, each) for each in ("equal", "random", "uneven")]
    assert sum(weights) == pytest.approx(1) and together.tolist() == [
        each.tolist() for each in alone[-routings:]
    ]


@pytest.mark.parametrize(
    ("shape", "mean"),
    [(Shape(100, 2880, 2880), 1.9818), (Shape(8, 4096, 7168, a_format="fp8_row"), 1.6505)],
)
def test_the_estimate_is_the_one_that_stored_models_know(shape, mean):
    problem = shape.problem(H100)
    # The first stored models were trained on blocks of several warpgroups.
    known = [each for each in selection.GEMM.candidates("native", problem, H100) if each.consumers > 1]
    rows = features("native", problem, known, H100)
    column = DENSE.feature_names.index("estimate_over_least")
    assert rows[:, column].mean() == pytest.approx(mean, rel=1e-4), "a new estimate needs a new feature"


@pytest.mark.parametrize(("n", "out_bytes"), [(4096, 16), (4098, 4), (4097, 2)])
def test_vector_widths_follow_the_alignment(n, out_bytes):
    config = TritonConfig("bf16", 16, 64, 128, 4, 2, 1, "async", "direct")
    row = features("triton", Shape(16, n, 256).problem(H100), [config], H100)[0]
    assert row[VECTOR_WIDTH.feature_names.index("out_vector_bytes")] == out_bytes
