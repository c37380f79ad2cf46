"""Stock llama-server and Ollama, started on the loopback interface for one test."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from urllib.request import ProxyHandler, Request, build_opener

import pytest


class Server:
    def __init__(self):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port = probe.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def ask(self, path, timeout=120, **body):
        request = Request(self.url + path, json.dumps(body).encode() if body else None)
        with build_opener(ProxyHandler({})).open(request, timeout=timeout) as reply:
            return json.load(reply)

    def ids(self, text):
        return self.ask("/tokenize", content=text)["tokens"]

    @contextmanager
    def running(self, command, ready, **environment):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(list(map(str, command)), env=os.environ | environment, **quiet) as process:
            try:
                for _ in range(1200):
                    assert process.poll() is None, f"This stopped: {command}"
                    with suppress(OSError):
                        self.ask(ready)
                        break
                    time.sleep(0.1)
                yield self
            finally:
                process.terminate()


def program(name):
    variable = name.upper().replace("-", "_")
    return os.environ.get(variable) or shutil.which(name) or pytest.skip(f"Put {name} on PATH, or in {variable}")


def llama_server(file, *flags):
    server = Server()
    command = [program("llama-server"), "--model", file, "--host", "127.0.0.1", "--port", server.port, "--offline"]
    return server.running([*command, "--threads", 1, "--ctx-size", 4096, "--no-warmup", *flags], "/health")


@contextmanager
def ollama(folder):
    """Serves, as `ours`, the model of the Modelfile in a folder."""
    server, path = Server(), program("ollama")
    environment = {"OLLAMA_HOST": f"127.0.0.1:{server.port}", "HOME": str(folder), "OLLAMA_NO_CLOUD": "1"}
    environment["OLLAMA_MODELS"] = str(folder / "models")
    with server.running([path, "serve"], "/api/version", **environment):
        subprocess.run([path, "create", "ours"], cwd=folder, env=os.environ | environment, check=True)
        yield server
