"""`moeyard generate`."""

from dataclasses import asdict
from typing import Annotated

import typer

from moeyard.cli.output import DeviceOption, JsonOption, errors, print_json
from moeyard.cli.progress import progress_bar
from moeyard.cli.quantize import RuleOption


def generate(
    model: Annotated[str, typer.Argument(help="A Hugging Face id or a folder.")],
    prompt: Annotated[str, typer.Option(help="The text to answer.")],
    max_new_tokens: Annotated[int, typer.Option(min=1, help="The most tokens to add.")] = 128,
    experts: Annotated[
        str | None,
        typer.Option(
            help="A format of weights, such as mxfp8 or bf16. "
            "By default quantized experts stay as stored, and 16-bit ones become mxfp4."
        ),
    ] = None,
    rule: RuleOption = None,
    activation_format: Annotated[
        str | None, typer.Option(help="Such as fp8_group. By default activations stay in 16 bits.")
    ] = None,
    kv_cache: Annotated[str | None, typer.Option(help="fp8 halves the cache of a model with MLA.")] = None,
    temperature: Annotated[float, typer.Option(min=0, help="0 always takes the likeliest token.")] = 0.0,
    seed: Annotated[int, typer.Option(min=0, max=2**63 - 1, help="Seeds the sampling.")] = 0,
    chat: Annotated[bool, typer.Option(help="Put the prompt in the model's chat template.")] = True,
    trust_remote_code: Annotated[
        bool, typer.Option("--trust-remote-code", help="Let the tokenizer run the checkpoint's own code.")
    ] = False,
    device: DeviceOption = None,
    as_json: JsonOption = False,
) -> None:
    """Answer a prompt with a Hugging Face MoE model. Under torchrun the ranks share its experts."""
    import torch

    from moeyard.checkpoints.experts import stored_layers
    from moeyard.checkpoints.hub import open_checkpoint

    try:
        from moeyard.integrations.transformers import building, generating, load, matching
    except ModuleNotFoundError as error:
        raise RuntimeError(str(error)) from error

    with generating.launched_ranks(device) as (group, where):
        speaks = group is None or group.rank() == 0
        checkpoint = open_checkpoint(model, lambda described: building.empty_model(described, torch.bfloat16))
        config = building.config_of(checkpoint)
        tokenizer = generating.load_tokenizer(checkpoint.folder, config, trust_remote_code=trust_remote_code)
        prompt_ids = generating.encode_prompt(tokenizer, prompt, chat=chat, config=config)
        if not checkpoint.family.is_listed:  # only transformers knows how its experts lie
            matching.match(checkpoint, torch.bfloat16)
        stored = next((layer.stored_format() for layer in stored_layers(checkpoint).values()), "no")
        if experts is None and stored == "float":
            experts = "mxfp4"
        with progress_bar("Loading layers", shown=speaks) as report:
            loaded = load(
                checkpoint.folder,
                experts=experts,
                rule=rule,
                activation_format=activation_format,
                group=group,
                kv_cache=kv_cache,
                device=where,
                progress=report,
            )
        torch.manual_seed(seed)
        completion = generating.complete(
            loaded,
            tokenizer,
            prompt_ids,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            sharded=group is not None,
            on_text=lambda text: print(text, end="", flush=True) if speaks and not as_json else None,
        )
        ranks = 1 if group is None else group.size()
    if speaks and as_json:
        print_json(asdict(completion) | {"experts": experts or stored, "device": str(where), "ranks": ranks})
    elif speaks:
        print(flush=True)
        rate = (
            ""
            if completion.tokens_per_second is None
            else f", then {completion.tokens_per_second:.1f} a second"
        )
        errors.print(
            f"{completion.new_tokens} tokens: the first after {completion.first_token_seconds:.1f} s{rate} "
            f"({experts or stored} experts on {ranks} x {where.type})",
            soft_wrap=True,
        )
