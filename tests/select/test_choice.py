import dataclasses
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest

from moeyard.matmul import api, selection
from moeyard.matmul.features import VECTOR_WIDTH
from moeyard.runtime.device import H100
from moeyard.select import installed, model, pins
from moeyard.select.selector import BACKENDS
from moeyard.tune.gemm_shapes import Shape, standard_shapes

STORED = Path(__file__).with_name("model_without_tdm.json")
MODEL = "vector_width-triton-sm_90.json"
PROBLEM = Shape(128, 4096, 7168).problem(H100)
SPACE = selection.space_of("triton")
PINNED = SPACE.candidates(PROBLEM, H100)[0]


def pin(folder, config=str(PINNED), version=None):
    entry = pins.Pin(version or selection.GEMM.kernel_version("triton"), config)
    pins.add(folder / "pins.json", selection.GEMM.pin_key("triton", PROBLEM, H100), entry)


def assert_analytic_with_one_warning(reason):
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        choices = {selection.choose("triton", PROBLEM, H100) for _ in range(2)}
    assert choices == {(SPACE.choose(PROBLEM, H100), "analytic")}
    assert len(seen) == 1 and reason in str(seen[0].message)


@pytest.mark.parametrize("backend", BACKENDS)
def test_with_no_files_the_backend_chooses(backend):
    for shape in list(standard_shapes(H100, "bf16", "mxfp4"))[::17]:
        problem = shape.problem(H100)
        expected = selection.space_of(backend).choose(problem, H100)
        assert api._choose_config(backend, problem, H100, None) == expected


def test_a_pin_beats_a_model_and_an_argument_beats_both(folder, restart):
    shutil.copy(STORED, folder / MODEL)
    assert selection.choose("triton", PROBLEM, H100).source == "model"
    pin(folder)
    restart()
    assert api._choose_config("triton", PROBLEM, H100, None) == PINNED
    named = SPACE.candidates(PROBLEM, H100)[1]
    assert api._choose_config("triton", PROBLEM, H100, str(named)) == named


@pytest.mark.parametrize("change", [{"batch_invariant": True}, {"a_format": "fp16"}])
def test_pins_and_models_serve_only_the_calls_that_were_measured(change, folder):
    shutil.copy(STORED, folder / MODEL)
    pin(folder)
    assert selection.choose("triton", PROBLEM._replace(**change), H100).source == "analytic"


def test_a_shipped_model_serves_what_the_users_does_not(folder, restart):
    def serving():
        restart()
        return selection.GEMM.serving_model("triton", PROBLEM, H100, None)

    installed.SHIPPED.mkdir()
    shutil.copy(STORED, installed.SHIPPED / MODEL)
    shipped = serving()
    assert selection.choose("triton", PROBLEM, H100).source == "model"
    model.save(dataclasses.replace(shipped, families=["mine"]), folder / MODEL)
    assert serving().families == ["mine"]
    model.save(dataclasses.replace(shipped, families=["mine"], kinds=["another"]), folder / MODEL)
    assert serving().families == shipped.families
    (folder / MODEL).write_text("{")
    with pytest.warns(RuntimeWarning, match="cut short"):
        assert serving().families == shipped.families


def test_a_choice_gives_up_a_little_in_one_scenario_to_avoid_a_large_loss_in_another():
    class FirstTreeReadsTheTime:
        def num_trees(self):
            return 200

        def predict(self, features, start_iteration, **_):
            return np.log(features[:, 0]) * (start_iteration == 0)

    stored = model.load(STORED, VECTOR_WIDTH, "triton", "sm_90")
    plain = dataclasses.replace(stored, booster=FirstTreeReadsTheTime(), columns=[0])
    slow = [[90.0]] * 40
    times = np.array([[*slow, [20], [21], [30]], [*slow, [13], [11], [10]]])
    both = model.Scenarios([0.7, 0.3], times)
    assert plain.fastest(model.Scenarios([1], times[:1])) == 40
    assert plain.fastest(both) == plain.predict_over_scenarios_us(both).argmin() == 41
    assert plain.fastest(both, among=[3, 42]) == 42


def test_a_pin_is_for_one_device(folder):
    pin(folder)
    assert selection.choose("triton", PROBLEM, dataclasses.replace(H100, name="H200")).source == "analytic"


def test_a_pin_of_a_retired_configuration_warns_once(folder):
    pin(folder, config="triton:gone")
    assert_analytic_with_one_warning("does not fit")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("version", [None, "earlier"])
def test_a_pin_outlives_its_kernel_and_explain_says_so(version, folder, command):
    pin(folder, version=version)
    arguments = "explain", "gemm", "128,4096,7168", "--h100", "--backend", "triton"
    found = command(*arguments, "--json")
    assert (found["config"], found["source"], found["earlier_kernel"]) == (str(PINNED), "pin", bool(version))
    assert ("The pin was measured on an earlier kernel" in command(*arguments)) == bool(version)


@pytest.mark.parametrize(
    ("name", "contents", "reason"),
    [
        (MODEL, STORED.read_bytes()[:2000], "cut short"),
        (MODEL, STORED.read_bytes().replace(b"Tree=0", b"Tree=7"), "checksum"),
        (MODEL, b"\x80\x04pickle", "not JSON"),
        (MODEL, b"[]", "not a moeyard model"),
        ("pins.json", b"", "cut short"),
        ("pins.json", STORED.read_bytes(), "not a moeyard pins"),
        ("pins.json", b'{"format": "moeyard-pins", "version": 2}', "version 2"),
        ("pins.json", b'{"format": "moeyard-pins", "version": 1, "pins": [7]}', "list of pins"),
        ("pins.json", b'{"format": "moeyard-pins", "version": 1, "pins": [{}]}', "pin 1 has no device"),
        ("pins.json", b'{\n"format": "moeyard-pins",\n// mine\n}', "line 3"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_warns_once(name, contents, reason, folder):
    (folder / name).write_bytes(contents)
    assert_analytic_with_one_warning(reason)


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ('"triton"', '"Triton"', "the backend 'Triton'"),
        ("128,4096", "128, 4096", "the shape '128, 4096"),
        ("gemm dense", "gemm\xa0dense", "the kind 'gemm\\xa0dense"),
    ],
)
def test_a_mistyped_pin_is_named(old, new, reason, folder):
    pin(folder)
    (folder / "pins.json").write_bytes((folder / "pins.json").read_text().replace(old, new).encode())
    assert_analytic_with_one_warning(f"pin 1 has {reason}")


def test_a_model_without_lightgbm_warns_once(folder, monkeypatch):
    shutil.copy(STORED, folder / MODEL)
    monkeypatch.setitem(sys.modules, "lightgbm", None)
    assert_analytic_with_one_warning("need the lightgbm package")


def test_choosing_without_a_model_imports_no_library_for_training():
    program = (
        "import sys, moeyard.cli.main\n"
        "arguments = ['explain', 'gemm', '16,4096,7168', '--h100', '--backend', 'triton']\n"
        "moeyard.cli.main.app(arguments, standalone_mode=False)\n"
        "assert not {'lightgbm', 'pyarrow', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)


def test_explain_ranks_the_candidates_and_names_the_source(command):
    found = command("explain", "gemm", "4,4096,7168,32", "--h100", "--capacity", 128, "--json")
    times = [each["predicted_us"] for each in found["candidates"]]
    assert times == sorted(times) and len(times) > 1
    assert (found["source"], found["config"]) == ("analytic", found["candidates"][0]["config"])
    text = command("explain", "gemm", "128,4096,7168", "--h100", "--backend", "triton", "--model", STORED)
    assert "Chosen by a trained model" in text and "The model was measured on an earlier kernel" in text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["1,2"], "expected M,N,K"),
        (["1,64,100"], "multiple of 32"),
        (["1,64,64,5000"], "the limits are"),
        (["8,64,64", "--capacity", 16], "needs a shape with experts"),
        (["8,192,64", "--gated"], "a gated product needs a multiple of 128"),
        (["8,128,64", "--gated", "--h100", "--backend", "triton"], "only the native backend has gated"),
        (["8,64,64", "--weight-format", "int3"], "--weight-format is 'int3'"),
        (["8,64,64", "--device", "cpu"], "torch backend has no configurations.*With --h100"),
        (["8,64,64", "--device", "cpu", "--backend", "native"], "needs an NVIDIA GPU.*With --h100"),
        (["8,64,64", "--h100", "--model", STORED], "for the vector_width engine"),
        (["8,64,64", "--h100", "--model", "absent.json"], "No such file"),
    ],
)
def test_explain_names_what_is_wrong(arguments, message, command):
    with pytest.raises(ValueError, match=message):
        command("explain", "gemm", *arguments)
