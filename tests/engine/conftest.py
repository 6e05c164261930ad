import contextlib
import importlib
import itertools
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path
from unittest import mock

import pytest
import torch

SUPPORT = Path(__file__).parents[1] / "support"
HAS_GPU = torch.cuda.is_available()


@pytest.fixture(scope="session")
def environment(tmp_path_factory):
    """That of an engine which reaches no network, and without a GPU runs on the test platform."""
    scratch = tmp_path_factory.mktemp("vllm")
    variables = os.environ | {
        "PYTHONPATH": os.pathsep.join(
            filter(None, (str(SUPPORT), str(scratch), os.environ.get("PYTHONPATH")))
        ),
        "VLLM_CACHE_ROOT": str(scratch / "cache"),
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
        "VLLM_USE_FLASHINFER_SAMPLER": "0",
        "MOEYARD_VLLM": "1",
    }
    if HAS_GPU:
        return variables
    package = scratch / "vllm_on_cpu-0.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: vllm-on-cpu\nVersion: 0\n")
    (package / "entry_points.txt").write_text("[vllm.platform_plugins]\nplain = vllm_on_cpu:platform\n")
    return variables | {
        "TRITON_INTERPRET": "1",
        "CUDA_VISIBLE_DEVICES": "",
        "VLLM_CPU_OMP_THREADS_BIND": "nobind",
        "VLLM_CPU_CI_ENV": "1",
    }


@pytest.fixture
def engine_options():
    options = {"max_model_len": 512, "max_num_seqs": 16, "kv_cache_memory_bytes": 1 << 26}
    if HAS_GPU:
        return options | {"gpu_memory_utilization": 0.03}
    return options | {
        "enforce_eager": True,
        "gpu_memory_utilization": 0.1,
        "compilation_config": {"custom_ops": ["none"]},
        "kernel_config": {"enable_jit_warmup": False},
    }


@pytest.fixture
def start_worker(tmp_path, environment):
    with mock.patch.dict(os.environ, environment), contextlib.ExitStack() as stack:  # vLLM sets variables too
        layers = importlib.import_module("vllm_layers")
        from small_checkpoints import small_config

        def start_worker(stored=None, architecture="DeepseekV3ForCausalLM", folder=None, **options):
            if folder:
                return stack.enter_context(layers.Worker(folder, **options).loading())
            settings = {"quantization_config": stored} if stored else {}
            config = small_config("deepseek_v3", architectures=[architecture], dtype="bfloat16", **settings)
            config.save_pretrained(tmp_path)
            return stack.enter_context(layers.Worker(tmp_path, **options).loading())

        yield start_worker


@pytest.fixture
def offer(monkeypatch):
    """Builds a layer, and gives the reason why `part` declined it. vLLM's own method is never built."""

    def offer(part, worker, build):
        from moeyard.integrations.vllm import hooks

        class Offered(Exception):
            pass

        def stop_there(offered_part, name, *args, original=hooks._offer, **kwargs):
            taken = original(offered_part, name, *args, **kwargs)
            if offered_part == part:
                raise Offered(worker.serving.reasons.get((part, name)))
            return taken

        with monkeypatch.context() as patch, pytest.raises(Offered) as caught:
            patch.setattr(hooks, "_offer", stop_there)
            build()
        return caught.value.args[0]

    return offer


@pytest.fixture
def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Process:
    """A child and all that it starts, with its output in a file."""

    def __init__(self, command, variables, log_file):
        self._log_file = log_file
        with log_file.open("w") as log:
            self.child = subprocess.Popen(
                command, env=variables, stdout=log, stderr=log, start_new_session=True
            )

    @property
    def log(self):
        return self._log_file.read_text()

    @property
    def start_up_line(self):
        found = re.search(r"moeyard [\d.]+ (serves .*)", self.log)
        return found and found[1]

    def stop(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.child.pid, signal.SIGKILL)
        self.child.wait()


@pytest.fixture
def start(environment, tmp_path):
    started = []

    def start(*arguments, **variables):
        log_file = tmp_path / f"engine{len(started)}.log"
        started.append(Process([sys.executable, *map(str, arguments)], environment | variables, log_file))
        return started[-1]

    yield start
    for process in started:
        process.stop()


@pytest.fixture
def launch(start, engine_options, tmp_path):
    """Starts a job of `vllm_job.py`, and returns what waits for its result."""
    numbers = itertools.count()

    def launch(folder, steps, variables=None, count_kernels=False, **options):
        number = next(numbers)
        job_file, result_file = tmp_path / f"job{number}.json", tmp_path / f"result{number}.json"
        engine = {"model": str(folder), "skip_tokenizer_init": True} | engine_options | options
        job_file.write_text(json.dumps({"engine": engine, "steps": steps, "count_kernels": count_kernels}))
        process = start(SUPPORT / "vllm_job.py", job_file, result_file, **variables or {})

        def wait():
            process.child.wait()
            assert result_file.exists(), process.log[-12000:]
            return json.loads(result_file.read_text()) | {"line": process.start_up_line, "log": process.log}

        return wait

    return launch


@pytest.fixture
def serve(start, engine_options, free_port):
    """Starts `vllm serve` on the loopback address, and returns what posts to it, and the process."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def serve(folder, *options):
        flags = [
            f"--{name.replace('_', '-')}" + ("" if value is True else f"={json.dumps(value)}")
            for name, value in engine_options.items()
        ]
        address = "--host=127.0.0.1", f"--port={free_port}"
        command = "-m", "vllm.entrypoints.cli.main", "serve", folder, *address, *flags, *options
        server = start(*command, VLLM_ENABLE_V1_MULTIPROCESSING="1")
        while "Application startup complete" not in server.log:
            assert server.child.poll() is None, server.log[-12000:]
            time.sleep(0.5)

        def post(path, body):
            url, headers = f"http://127.0.0.1:{free_port}/v1/{path}", {"Content-Type": "application/json"}
            with opener.open(urllib.request.Request(url, json.dumps(body).encode(), headers)) as answer:
                return json.load(answer)

        return post, server

    return serve
