"""`moeyard generate` and `moeyard quantize`, on a tiny model."""

import json
import subprocess
import sys

import pytest
import torch
import typer
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast
from typer.testing import CliRunner

from moeyard.cli.generate import generate
from moeyard.cli.quantize import quantize
from moeyard.integrations.transformers import patch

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


def test_generates_from_what_quantize_wrote(saved, tmp_path):
    folder, answer = saved
    report = json.loads(run("quantize", folder, tmp_path / "out", "--json"))
    assert report["layers"] == [{"layer": 1, "experts": 4, "error": 0}]
    report = json.loads(run("generate", tmp_path / "out", *PROMPT, "--json"))
    assert (report["text"], report["new_tokens"], report["experts"]) == (answer, 6, "mxfp4")
    assert "relative L2 error" in run("quantize", folder, tmp_path / "wider", "--format", "mxfp8")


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
