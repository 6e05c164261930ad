"""`moeyard generate` and `moeyard quantize`, on a tiny model."""

import json
import subprocess
import sys
from unittest import mock

import pytest
import torch
import typer
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from moeyard.cli.generate import generate
from moeyard.cli.quantize import quantize
from moeyard.integrations.transformers import patch
from moeyard.integrations.transformers.generating import launched_ranks

app = typer.Typer()
app.command()(generate)
app.command()(quantize)
PROMPT = ["--prompt", "[b5] [b6] [b7]", "--max-new-tokens", "6", "--device", "cpu"]


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


@pytest.fixture
def saved(tiny_model, tmp_path):
    """A model's folder, and its answer to PROMPT. Its words look like rich's markup."""
    folder, model = tmp_path / "model", tiny_model("deepseek_v3", torch.bfloat16)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"[b{index}]": index for index in range(97)}, "[b0]"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    ids = patch(model).generate(torch.tensor([[5, 6, 7]]), max_new_tokens=6)[0, 3:]
    return folder, " ".join(f"[b{index}]" for index in ids.tolist())


def test_streams_the_text_as_it_is(saved):
    folder, answer = saved
    for path in folder.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert run("generate", folder, *PROMPT) == answer + "\n"


def test_a_checkpoints_generation_settings_do_not_stop_it(saved):
    folder, answer = saved
    first = answer.split()[0]
    settings = {"return_dict_in_generate": True, "do_sample": True, "num_return_sequences": 2}
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert run("generate", folder, *PROMPT) == answer + "\n"
    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    tokenizer.add_tokens("abcdef")  # which transformers spells to learn how tokens join
    tokenizer.save_pretrained(folder)
    (folder / "generation_config.json").write_text(json.dumps({"stop_strings": [first]}))
    assert run("generate", folder, *PROMPT) == first + "\n"


def test_generates_from_what_quantize_wrote(saved, tmp_path):
    folder, answer = saved
    report = json.loads(run("quantize", folder, tmp_path / "out", "--json"))
    assert report["layers"] == [{"layer": 1, "experts": 4, "error": 0}]
    report = json.loads(run("generate", tmp_path / "out", *PROMPT, "--json"))
    assert (report["text"], report["new_tokens"], report["experts"]) == (answer, 6, "mxfp4")
    assert "relative L2 error" in run("quantize", folder, tmp_path / "wider", "--format", "mxfp8")


def test_formats_and_rules_by_name(saved, tmp_path):
    folder, answer = saved
    run("quantize", folder, tmp_path / "fp8", "--format", "fp8_block")
    options = ["--activation-format", "fp8_group", "--json"]
    assert json.loads(run("generate", tmp_path / "fp8", *PROMPT, *options))["experts"] == "fp8_block"
    assert run("generate", folder, *PROMPT, "--experts", "mxfp8", "--rule", "rceil") == answer + "\n"
    with pytest.raises(ValueError, match="rule is 'ceil', which chooses an MX format's scales"):
        run("quantize", folder, tmp_path / "out", "--format", "int4", "--rule", "ceil")


def test_under_torchrun_one_rank_speaks(saved):
    folder, answer = saved
    launcher = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2"]
    command = [*launcher, "-m", "moeyard", "generate", folder, *PROMPT]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout == answer + "\n", result.stderr
    assert "on 2 x cpu" in result.stderr


@pytest.mark.parametrize(
    ("prompt", "message"),
    [("", "the prompt is empty"), ("[b1] " * 5000, "has 5000 tokens"), ("\udcff", "not valid UTF-8")],
    ids=["empty", "long", "bytes"],
)
def test_a_bad_prompt(saved, prompt, message):
    with pytest.raises(ValueError, match=message):
        run("generate", saved[0], "--prompt", prompt)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_stray_files_do_not_matter(saved):
    folder, answer = saved
    (folder / "x.json").mkdir()
    (folder / "gone.json").symlink_to("nowhere")
    (folder / "notes.json").write_text("[1,", encoding="utf-16")
    assert run("generate", folder, *PROMPT) == answer + "\n"


@pytest.mark.parametrize(
    ("file", "changes", "message"),
    [
        ("config.json", {"hidden_size": "wide"}, r"config\.json: transformers refuses it: .*hidden_size"),
        ("config.json", {"max_position_embeddings": "all"}, r"config\.json: transformers refuses it"),
        ("config.json", {"vocab_size": 6}, "gave the id 7, but config.json has vocab_size 6"),
        (
            "tokenizer_config.json",
            {"chat_template": "{{ raise_exception('no users') }}"},
            "template failed: no users",
        ),
        ("tokenizer_config.json", {"chat_template": "{% if %}"}, "template failed: .*--no-chat"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_error_names_its_true_cause(saved, file, changes, message):
    edit_json(saved[0] / file, **changes)
    with pytest.raises(ValueError, match=message) as raised:
        run("generate", saved[0], *PROMPT)
    assert "tokenizer did not load" not in str(raised.value)


def test_quantize_refuses_a_model_that_would_not_load(saved, tmp_path):
    path = saved[0] / "model.safetensors"
    save_file(
        {name: each for name, each in load_file(path).items() if "1.self_attn.o_proj" not in name}, path
    )
    with pytest.raises(ValueError, match=r"o_proj\.weight' is missing"):
        run("quantize", saved[0], tmp_path / "out")
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(("visible", "taken"), [(1, 0), (4, 3)])
def test_a_rank_takes_the_gpu_that_it_sees(monkeypatch, visible, taken):
    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "test")
    monkeypatch.setenv("LOCAL_RANK", "3")
    gpus = {"device_count": lambda: visible, "current_device": lambda: 0, "set_device": mock.Mock()}
    group = dict.fromkeys(("init_process_group", "barrier", "destroy_process_group"), mock.Mock())
    with (
        mock.patch.multiple(torch.cuda, **gpus),
        mock.patch.multiple(torch.distributed, get_world_size=lambda: 4, **group),
        launched_ranks("cuda") as (_, device),
    ):
        assert device == torch.device("cuda", taken)
    gpus["set_device"].assert_called_once_with(device)
