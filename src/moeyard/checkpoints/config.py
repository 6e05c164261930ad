"""What a checkpoint's small files say, judged before any weight is opened or downloaded."""

from pathlib import Path
from typing import Any

from moeyard.checkpoints.families import family_of, language_config
from moeyard.checkpoints.json_files import CheckpointError, read_json
from moeyard.checkpoints.quantization import quantization_of

CONFIG = "config.json"
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
QUANTIZATION_KEYS = ("quantization_config", "compression_config")  # the second is an older name
WEIGHTS_KEY = "transformers_weights"  # names the weights' file or index, if that is not the usual one
# Under that key it makes from_pretrained raise, with these words, where it would give a wrong model.
ONLY_FOR_LOAD = (
    "from_pretrained misreads these experts; open them with moeyard.integrations.transformers.load"
)
VERSION_KEY, VERSION = "moeyard_checkpoint_version", 1  # in the config of a checkpoint that we wrote

# transformers builds something for each of these before it reads a weight.
_LIMITS = {"num_hidden_layers": 10_000, "num_labels": 100_000}


class Description:
    def __init__(self, folder: Path, config: dict[str, Any] | None = None) -> None:
        """`config` stands in for the folder's own, to describe a model's shape only."""
        self.folder, path = folder, folder / CONFIG
        if config is None and (folder / ADAPTER_CONFIG).is_file() and not path.exists():
            raise CheckpointError(folder, "it holds only a PEFT adapter; merge that into its model first")
        self.config = read_json(path) if config is None else config
        if (version := self.config.get(VERSION_KEY, VERSION)) != VERSION:
            raise CheckpointError(path, f"it has {VERSION_KEY} {version!r}; expected {VERSION}")
        self.language = language_config(self.config)
        self.family = family_of(self.language, str(path))
        for key, most in _LIMITS.items():
            if isinstance(count := self.language.get(key), int) and not 0 <= count <= most:
                raise CheckpointError(path, f"it has {key} {count}; expected 0 to {most}")
        self.unapplied_settings: list[str] = []
        self.named_formats: set[str] = set()
        for file, settings in self._quantization_settings() if config is None else ():
            quantization = quantization_of(settings)
            if quantization.refusal:
                raise CheckpointError(file, quantization.refusal)
            self.unapplied_settings += quantization.unapplied
            self.named_formats |= quantization.formats

    def _quantization_settings(self) -> list[tuple[Path, Any]]:
        configs = (self.config,) if self.language is self.config else (self.config, self.language)
        found = [(self.folder / CONFIG, config.get(key)) for config in configs for key in QUANTIZATION_KEYS]
        if (path := self.folder / MODELOPT_CONFIG).is_file():
            found.append((path, read_json(path).get("quantization")))
        return found
