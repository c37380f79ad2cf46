"""Stock llama-server, Ollama and vLLM, started on the loopback interface for one test."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest

VLLM_ON_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1", "VLLM_LOOPBACK_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1",
    "VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind",
}  # fmt: skip


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def send(self, path, timeout=120, **body):
        data = json.dumps(body).encode() if body else None
        request = Request(self.url + path, data, {"Content-Type": "application/json"})
        with build_opener(ProxyHandler({})).open(request, timeout=timeout) as reply:
            return reply.read().decode()

    def ask(self, path, **body):
        return json.loads(self.send(path, **body))

    def streamed(self, **body):
        """The choice in each chunk of a streamed chat."""
        lines = self.send("/v1/chat/completions", stream=True, **body).splitlines()
        return [json.loads(line[5:])["choices"][0] for line in lines if line.startswith("data: {")]

    def ids(self, text):
        return self.ask("/tokenize", content=text)["tokens"]

    @contextmanager
    def running(self, command, ready, **environment):
        with subprocess.Popen(list(map(str, command)), env=os.environ | environment, stdout=2) as process:
            try:
                for _ in range(6000):
                    assert process.poll() is None, f"This stopped: {command}"
                    with suppress(OSError):
                        self.send(ready)
                        break
                    time.sleep(0.1)
                yield self
            finally:
                process.terminate()


def program(name):
    variable = name.upper().removesuffix(".PY").replace("-", "_")
    return os.environ.get(variable) or shutil.which(name) or pytest.skip(f"Put {name} on PATH, or in {variable}")


def llama_server(file, *flags):
    server = Server()
    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", server.port, "--offline"]
    return server.running([*command, "--threads", 1, "--ctx-size", 4096, "--no-warmup", *flags], "/health")


@contextmanager
def ollama(folder, **environment):
    """Serves, as `ours`, the model of the Modelfile in a folder."""
    server, path = Server(), program("ollama")
    environment |= {"OLLAMA_HOST": f"127.0.0.1:{server.port}", "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_MODELS"] = str(folder / "models")
    with server.running([path, "serve"], "/api/version", **environment):
        subprocess.run([path, "create", "ours"], cwd=folder, env=os.environ | environment, check=True)
        yield server


def vllm(folder, *flags, grammar="xgrammar", length=512):
    """Serves the folder as `ours`."""
    server = Server()
    command = [os.environ["VOCABX_VLLM_PYTHON"], "-m", "vllm.entrypoints.openai.api_server", "--model", folder]
    command += ["--served-model-name", "ours", "--host", "127.0.0.1", "--port", server.port, "--dtype", "float32"]
    command += ["--enforce-eager", "--max-model-len", length, "--distributed-executor-backend", "uni"]
    command += ["--structured-outputs-config", json.dumps({"backend": grammar})]
    # Strict calls need a grammar that only xgrammar reads. Without them, `tool_choice` is a JSON schema.
    strict = {"VLLM_ENFORCE_STRICT_TOOL_CALLING": str(int(grammar == "xgrammar"))}
    return server.running([*command, *flags], "/health", **VLLM_ON_LOOPBACK, **strict)
