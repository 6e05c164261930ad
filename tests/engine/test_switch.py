import json

import pytest
from typer.testing import CliRunner

import moeyard_vllm
from moeyard.cli.main import app
from moeyard.integrations.vllm import switch


@pytest.mark.parametrize(
    ("text", "parts"),
    [
        ("", ()),
        ("0", ()),
        (" 1", ("experts", "attention", "linear", "dispatch", "layers")),
        ("linear, Experts,", ("experts", "linear")),
        ("layers", ("experts", "attention", "linear", "layers")),
    ],
)
def test_the_switch_names_parts(monkeypatch, text, parts):
    monkeypatch.setenv("MOEYARD_VLLM", text)
    assert switch.parts() == parts


@pytest.mark.parametrize("text", ["expert", "true", "1,linear", "0,layers"])
def test_another_value_stops_the_engine(monkeypatch, text):
    monkeypatch.setenv("MOEYARD_VLLM", text)
    with pytest.raises(ValueError, match="it takes 1, 0, or a list of experts, attention"):
        moeyard_vllm.register()


@pytest.mark.parametrize("version", ["0.34.2", "0.3.5", "0.350.0", "1.35.0"])
def test_another_vllm_stops_the_engine_and_doctor_says_why(monkeypatch, version):
    monkeypatch.setenv("MOEYARD_VLLM", "attention")
    monkeypatch.setattr(switch, "_installed_version", lambda: version)
    reason = f"this is vLLM {version}, and the plugin serves vLLM 0.35"
    with pytest.raises(RuntimeError, match=reason):
        moeyard_vllm.register()
    report = json.loads(CliRunner().invoke(app, ["doctor", "--json"]).stdout)
    assert report["vllm"] == {"version": version, "plugin": f"not usable: {reason}", "parts": "attention"}


@pytest.mark.parametrize(("listed", "usable"), [("other,moeyard", True), ("other", False), ("", False)])
def test_doctor_sees_a_list_that_leaves_the_plugin_out(monkeypatch, listed, usable):
    monkeypatch.setenv("VLLM_PLUGINS", listed)
    monkeypatch.setattr(switch, "_installed_version", lambda: "0.35.1+cu130")
    assert (switch.describe_engine()["plugin"] == "usable") == usable


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--case", "8"], "expected BATCH,CONTEXT"),
        (["--weights", "int3"], "--weights is 'int3'"),
        (["--parts", "0"], "turns on nothing"),
        (["--engine-options", "[1]"], "expected a JSON object"),
        (["--engine-options", "{a: 1}"], "is not JSON"),
    ],
)
def test_the_benchmark_refuses_bad_options_before_it_starts_an_engine(arguments, message):
    assert message in str(CliRunner().invoke(app, ["bench", "vllm", *arguments]).exception)
