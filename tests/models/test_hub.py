"""Hub ids through the real client: against a small hub on loopback, and offline."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.support.converting import assert_same_bits
from tests.support.tiny import megatrain, save_model, tensors_in

SERVED = "a" * 40
NEWER = "b" * 40


@pytest.fixture
def model(tmp_path):
    return save_model(tmp_path / "model")


@pytest.fixture
def environment(tmp_path, model):
    """Of a mirror that has the files of one commit, and names a newer one as the model's."""

    class Mirror(BaseHTTPRequestHandler):
        def do_GET(self):
            path = self.path.partition("?")[0]
            content = None
            file = re.fullmatch(f"/some/model/resolve/(main|{SERVED})/(.+)", path)
            if file and (model / file[2]).is_file():
                content = (model / file[2]).read_bytes()
            elif path.startswith(f"/api/models/some/model/tree/{SERVED}"):
                files = [{"path": file.name, "size": file.stat().st_size} for file in model.iterdir()]
                content = json.dumps([entry | {"type": "file", "oid": "0"} for entry in files]).encode()
            elif revision := re.fullmatch(f"/api/models/some/model(/revision/(main|{SERVED}))?", path):
                siblings = [{"rfilename": file.name} for file in model.iterdir()]
                commit = SERVED if revision[2] == SERVED else NEWER
                content = json.dumps({"id": "some/model", "sha": commit, "siblings": siblings}).encode()
            self.send_response(404 if content is None else 200)
            if file and content is None:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.send_header("X-Repo-Commit", SERVED)
            self.send_header("ETag", hashlib.sha256(content or b"").hexdigest())
            self.send_header("Content-Length", str(len(content or b"")))
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(content or b"")

        def do_HEAD(self):
            self.do_GET()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        local = {"HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}", "HF_HUB_CACHE": str(tmp_path / "cache")}
        yield (
            os.environ | local | {"HF_HUB_OFFLINE": "0", "no_proxy": "127.0.0.1", "HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
        )
        server.shutdown()


def convert(environment, *arguments):
    return megatrain("convert", "some/model", *arguments, "--to", "hf", env=environment)


@pytest.mark.slow
def test_a_mirror_that_lists_a_newer_commit_than_it_serves(tmp_path, model, environment):
    result = convert(environment, tmp_path / "result")
    assert result.returncode == 0, result.stderr
    assert_same_bits(tensors_in(tmp_path / "result"), tensors_in(model))
    again = convert(environment | {"HF_HUB_OFFLINE": "1"}, tmp_path / "offline")
    assert again.returncode == 0, again.stderr


@pytest.mark.slow
def test_offline_it_takes_what_transformers_has_cached_once_that_is_whole(tmp_path, model, environment):
    def after_caching(name):
        # The client marks a file that the model lacks, and then raises.
        one_file = f"import huggingface_hub as hub; hub.hf_hub_download('some/model', {name!r})"
        subprocess.run([sys.executable, "-c", one_file], env=environment, capture_output=True)
        return convert(environment | {"HF_HUB_OFFLINE": "1"}, tmp_path / "result")

    assert not (model / "tokenizer_config.json").exists()
    for name in ("README.md", "config.json", "model.safetensors", "generation_config.json"):
        result = after_caching(name)
        assert result.returncode == 2 and "cache does not hold all of some/model" in result.stderr, name
    result = after_caching("tokenizer_config.json")
    assert result.returncode == 0, result.stderr
    assert_same_bits(tensors_in(tmp_path / "result"), tensors_in(model))


@pytest.mark.slow
def test_offline_it_refuses_a_download_that_lacks_a_listed_file(tmp_path, model, environment):
    for name in ("tokenizer_config.json", "chat_template.jinja"):
        (model / name).write_text("{}")
    assert convert(environment, tmp_path / "online").returncode == 0
    next((tmp_path / "cache").glob(f"*/snapshots/{SERVED}/chat_template.jinja")).unlink()
    result = convert(environment | {"HF_HUB_OFFLINE": "1"}, tmp_path / "result")
    assert result.returncode == 2 and "cache does not hold all of some/model" in result.stderr
