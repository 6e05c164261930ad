"""Streamed text from a prompt, on one process or under torchrun."""

import contextlib
import json
import sys
import tempfile
import time
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers

from moeyard.checkpoints.config import CONFIG
from moeyard.checkpoints.json_files import CheckpointError
from moeyard.integrations.transformers.replaying import generate_in_graphs
from moeyard.runtime.device import resolve_device

_DECODING = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer.model", "tokenizer_config.json", "vocab.json")
_TOKENIZER_TEXTS = (
    *(
        "tokenizer.json",
        "tokenizer_config.json",
        "vocab.json",
        "added_tokens.json",
        "special_tokens_map.json",
    ),
    *("chat_template.jinja", "merges.txt", CONFIG),
)


@dataclass(frozen=True)
class Completion:
    text: str
    prompt_tokens: int
    new_tokens: int
    first_token_seconds: float
    tokens_per_second: float | None  # after the first


@contextlib.contextmanager
def launched_ranks(device: str | None) -> Iterator[tuple[dist.ProcessGroup | None, torch.device]]:
    """The group that torchrun started, if it did, and this rank's device."""
    where = resolve_device(device)
    if not dist.is_torchelastic_launched():
        yield None, where
        return
    if where.type == "cuda":
        # Launchers such as Slurm show each rank only the GPU that is its own.
        where = resolve_device(f"cuda:{0 if torch.cuda.device_count() == 1 else dist.get_node_local_rank()}")
        if device is not None and torch.device(device).index not in (None, where.index):
            warnings.warn(f"under torchrun this rank takes {where}, and not {device}", stacklevel=1)
        torch.cuda.set_device(where)
    dist.init_process_group("nccl" if where.type == "cuda" else "gloo")
    try:
        yield (dist.group.WORLD if dist.get_world_size() > 1 else None), where
        # No rank leaves while a peer reads its memory, or while gloo's threads still hold its tensors.
        dist.barrier()
    finally:
        dist.destroy_process_group()


def load_tokenizer(folder: Path, config: Any, *, trust_remote_code: bool = False) -> Any:
    if not any((folder / name).is_file() for name in _TOKENIZER_FILES):
        raise CheckpointError(folder, "it has no tokenizer files")
    # transformers refuses a byte order mark, so it is shown a folder whose files have none.
    with tempfile.TemporaryDirectory() as plain:
        for path in folder.iterdir():
            if (
                path.name in _TOKENIZER_TEXTS
                and path.is_file()
                and (encoding := _encoding_of(path)) != "utf-8"
            ):
                Path(plain, path.name).write_text(path.read_text(encoding), encoding="utf-8")
            else:
                Path(plain, path.name).symlink_to(path.absolute())
        try:
            return transformers.AutoTokenizer.from_pretrained(
                plain, config=config, trust_remote_code=trust_remote_code
            )
        except Exception as error:  # tokenizers raises plain Exceptions
            cause = " ".join(str(error).replace(plain, str(folder)).split())
            raise CheckpointError(folder, f"its tokenizer did not load: {cause}") from error


def encode_prompt(tokenizer: Any, prompt: str, *, chat: bool, config: Any) -> torch.Tensor:
    """[1, tokens]. With `chat`, and a template to do it with, the prompt is a user's turn."""
    try:
        prompt.encode()
    except UnicodeEncodeError:
        raise ValueError("the prompt is not valid UTF-8") from None
    if chat and tokenizer.chat_template:
        turn = [{"role": "user", "content": prompt}]
        try:
            ids = tokenizer.apply_chat_template(turn, add_generation_prompt=True, return_dict=True)[
                "input_ids"
            ]
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())
            raise ValueError(f"the model's chat template failed: {cause}; --no-chat leaves it out") from error
    else:
        ids = tokenizer(prompt, verbose=False)["input_ids"]
    if not ids or not prompt:
        raise ValueError("the prompt is empty")
    if len(ids) >= (most_tokens := _most_tokens(config)):
        raise ValueError(f"the prompt has {len(ids)} tokens, and {CONFIG} allows {most_tokens} in all")
    if max(ids) >= config.vocab_size:
        raise ValueError(
            f"the tokenizer gave the id {max(ids)}, but {CONFIG} has vocab_size {config.vocab_size}"
        )
    return torch.tensor([ids])


def complete(
    model: Any,
    tokenizer: Any,
    prompt_ids: torch.Tensor,
    *,
    max_new_tokens: int,
    temperature: float,
    sharded: bool,
    on_text: Callable[[str], object],
) -> Completion:
    """Greedy at temperature 0. `on_text` gets each piece as soon as it is whole."""
    streamer = _Streamer(tokenizer, on_text)
    ids = prompt_ids.to(model.device)
    most_tokens = _most_tokens(model.config.get_text_config())
    sampling = {"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False}
    eagerly = partial(model.generate, num_beams=1, return_dict_in_generate=False)
    generate = partial(generate_in_graphs, model) if ids.is_cuda else eagerly
    with torch.inference_mode():
        out = generate(
            ids,
            attention_mask=torch.ones_like(ids),
            max_new_tokens=min(max_new_tokens, most_tokens - ids.shape[1]),
            num_return_sequences=1,
            streamer=streamer,
            tokenizer=tokenizer,  # for a generation config with stop_strings
            synced_gpus=sharded,  # a rank that has finished keeps serving its experts
            **sampling,
        )[0, ids.shape[1] :]
    start, first, *later = streamer.moments
    rate = len(later) / (later[-1] - first) if later else None
    return Completion(tokenizer.decode(out, **_DECODING), ids.shape[1], len(out), first - start, rate)


class _Streamer(transformers.TextStreamer):
    def __init__(self, tokenizer: Any, on_text: Callable[[str], object]) -> None:
        super().__init__(tokenizer, skip_prompt=True, **_DECODING)
        self.on_text = on_text
        self.moments: list[float] = []  # of the prompt, and then of each token

    def put(self, value: torch.Tensor) -> None:
        self.moments.append(time.perf_counter())
        super().put(value)

    def on_finalized_text(self, text: str, stream_end: bool = False) -> None:
        self.on_text(text)


def _most_tokens(config: Any) -> int:
    return getattr(config, "max_position_embeddings", sys.maxsize)


def _encoding_of(path: Path) -> str:
    with path.open("rb") as file:
        return json.detect_encoding(file.read(4))
