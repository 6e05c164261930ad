"""The real Hub client, on a transport that answers from a folder. Nothing opens a socket."""

import hashlib
import json
import sys

import pytest
from safetensors.torch import save_file

from moeyard.checkpoints.hub import open_checkpoint, read_config

hub = pytest.importorskip("huggingface_hub")

MODEL, COMMIT = "owner/name", "c" * 40
EXPLANATION = "Access to this model is restricted. Ask for it on its page."


class FakeHub:
    def __init__(self, folder, http):
        self.folder, self.http = folder, http
        self.sent, self.is_offline, self.gated = [], False, ()

    def answer(self, request):
        if self.is_offline:
            raise hub.errors.OfflineModeIsEnabled("offline mode is enabled")
        files = {
            p.relative_to(self.folder).as_posix(): p.read_bytes()
            for p in self.folder.rglob("*")
            if p.is_file()
        }
        path, respond = request.url.path, self.http.Response
        if "/tree/" in path:
            return respond(
                200,
                json=[{"type": "file", "path": k, "size": len(v), "oid": tag(v)} for k, v in files.items()],
            )
        if path.startswith("/api/"):
            return respond(
                200, json={"id": MODEL, "sha": COMMIT, "siblings": [{"rfilename": k} for k in files]}
            )
        name = path.partition("/resolve/")[2].partition("/")[2]
        if name.endswith(self.gated):
            return respond(401, headers={"X-Error-Code": "GatedRepo", "X-Error-Message": EXPLANATION})
        if name not in files:
            return respond(404, headers={"X-Error-Code": "EntryNotFound", "X-Repo-Commit": COMMIT})
        if request.method == "GET":
            self.sent.append(name)
        return respond(200, headers={"ETag": tag(files[name]), "X-Repo-Commit": COMMIT}, content=files[name])


def tag(content):
    return hashlib.sha1(content).hexdigest()


@pytest.fixture
def served(tensors, save, tmp_path, monkeypatch):
    client = type(hub.get_session())
    fake = FakeHub(save(tensors), sys.modules[client.__module__.partition(".")[0]])
    for name in ("README.md", "additional_chat_templates/tools.jinja", "original/params.json"):
        (fake.folder / name).parent.mkdir(exist_ok=True)
        (fake.folder / name).write_text(name)
    monkeypatch.setattr(hub.constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
    hub.set_client_factory(lambda: client(transport=fake.http.MockTransport(fake.answer)))
    yield fake
    hub.set_client_factory(hub.utils._http.default_client_factory)


def test_downloads_what_a_model_needs_once(served, tensors):
    for _ in range(2):
        assert open_checkpoint(MODEL).names == tensors.keys()
    expected = {path.name for path in served.folder.iterdir() if path.is_file()}
    assert sorted(served.sent) == sorted({*expected, "additional_chat_templates/tools.jinja"})


def test_one_whole_file_wins_over_an_index(served, tensors):
    save_file(tensors, served.folder / "model.safetensors")
    assert open_checkpoint(MODEL).names == tensors.keys()
    assert [name for name in served.sent if name.endswith(".safetensors")] == ["model.safetensors"]


def test_what_transformers_cached_opens_offline(served, tensors):
    hub.snapshot_download(MODEL, allow_patterns=["config.json", "*.safetensors*"])
    served.is_offline = True
    assert open_checkpoint(MODEL).names == tensors.keys()
    assert read_config(MODEL) == {"model_type": "qwen3_moe"}


def test_offline_what_is_not_cached_is_an_error(served):
    served.is_offline = True
    with pytest.raises(OSError, match="could not be downloaded"):
        open_checkpoint(MODEL)
    served.is_offline = False
    hub.snapshot_download(MODEL, allow_patterns=["*.json", "part0.safetensors"])
    served.is_offline = True
    with pytest.raises((OSError, ValueError), match=r"could not be downloaded|part1\.safetensors"):
        open_checkpoint(MODEL)


@pytest.mark.parametrize("gated", [(".json", ".safetensors"), (".safetensors",)])
def test_a_gated_model_keeps_its_explanation(served, gated):
    served.gated = gated
    with pytest.raises(OSError, match=EXPLANATION) as raised:
        open_checkpoint(MODEL)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"quantization_config": {"quant_method": "gptq"}}, "quant_method is 'gptq'"),
        ("config.json", {"num_hidden_layers": 10**6}, "num_hidden_layers 1000000"),
        ("hf_quant_config.json", {"quantization": {"quant_algo": "W4A8_AWQ"}}, "weights are w4a8_awq"),
    ],
)
def test_a_refusal_comes_before_any_weight(served, file, content, message):
    (served.folder / file).write_text(json.dumps({"model_type": "qwen3_moe"} | content))
    with pytest.raises(ValueError, match=message):
        open_checkpoint(MODEL)
    assert not [name for name in served.sent if name.endswith(".safetensors")]
