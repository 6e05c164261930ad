"""One rank of the `sharded_logits` fixture."""

import sys
from pathlib import Path

from safetensors.torch import load_file, save_file

from moeyard.integrations.transformers import load
from moeyard.integrations.transformers.generating import launched_ranks


def main(folder, scratch):
    """As globals, the group and the model would keep gloo's threads running while Python exits."""
    with launched_ranks("cpu") as (group, device):
        model = load(folder, experts="mxfp4", group=group, device=device, batch_invariant=True)
        logits = model(load_file(scratch / "ids")[str(group.rank())]).logits.float()
        down = next(value for name, value in model.state_dict().items() if name.endswith("down.data"))
        save_file({"logits": logits, "down": down}, scratch / f"rank{group.rank()}")


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
