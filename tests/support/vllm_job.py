"""Runs one vLLM engine. Usage: vllm_job.py JOB.json RESULT.json

A job has `engine` (the options of vllm.LLM) and `steps`. A step reloads the weights of a folder,
reverses the experts' order, or generates from prompts. The result has, for each generating step and prompt,
the tokens and the likeliest log-probabilities at each.
"""

import json
import sys
from pathlib import Path


def kernels_loaded(worker):
    from moeyard.runtime.cpp import launch

    return launch.load_kernel.cache_info().currsize


def reverse_experts(model):
    """Moves experts as load balancing does. In place of its map, their routers' rows move with them."""
    for name, layer in model.named_modules():
        if name.endswith(("routed_experts", "mlp.router", "mlp.gate")):
            for rows in layer.get_expert_weights() if name.endswith("experts") else layer.parameters():
                rows.data.copy_(rows.flip(0))


def main(job_file, result_file):
    from vllm import LLM, SamplingParams

    job = json.loads(Path(job_file).read_text())
    engine = LLM(**job["engine"])
    counts_kernels = job.get("count_kernels")
    ready = engine.collective_rpc(kernels_loaded) if counts_kernels else None
    outputs = []
    for step in job["steps"]:
        if "reload" in step:
            engine.collective_rpc("reload_weights", kwargs={"weights_path": step["reload"]})
            engine.reset_prefix_cache()
            continue
        if "reverse_experts" in step:
            engine.apply_model(reverse_experts)
            continue
        prompts = [{"prompt_token_ids": prompt} for prompt in step["prompts"]]
        sampling = [
            SamplingParams(temperature=0, max_tokens=count, logprobs=10, ignore_eos=True, detokenize=False)
            for count in step["new_tokens"]
        ]
        outputs.append([described(each) for each in engine.generate(prompts, sampling, use_tqdm=False)])
    result = {
        "outputs": outputs,
        "imported": sorted(name for name in sys.modules if name.startswith("moeyard")),
    }
    if counts_kernels:
        result["kernels"] = {"ready": ready, "after": engine.collective_rpc(kernels_loaded)}
    if "worker_extension_cls" in job["engine"]:
        result["layer_calls"] = engine.collective_rpc("decoder_layer_calls")  # for each worker
    if not job["engine"].get("disable_log_stats", True):
        result["metrics"] = {each.name: each.value for each in engine.get_metrics() if hasattr(each, "value")}
    Path(result_file).write_text(json.dumps(result))


def described(request):
    (answer,) = request.outputs
    return {
        "prompt": request.prompt_token_ids,
        "cached": request.num_cached_tokens,
        "tokens": list(answer.token_ids),
        "logprobs": [[(token, entry.logprob) for token, entry in step.items()] for step in answer.logprobs],
    }


if __name__ == "__main__":
    main(*sys.argv[1:])
