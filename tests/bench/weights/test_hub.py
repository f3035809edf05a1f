"""Against a hub of our own on loopback, in a process whose client knows no other."""

import os
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

SCRIPT = """
import sys
from bench.weights.hub import WEIGHTS, fetch, fetch_if_present
for name in sys.argv[1:]:
    try:
        if "/" in name:
            print(fetch_if_present(*f"lab/{name}".rsplit("/", 1)))
        else:
            print(fetch(f"lab/{name}", *WEIGHTS).read_text())
    except Exception as error:
        print(type(error).__name__, error)
"""


class Hub(BaseHTTPRequestHandler):
    def do_HEAD(self):
        _, _, name, *_, file = self.path.split("/")
        status, code = {"gated": (401, "GatedRepo"), "absent": (404, "RepoNotFound")}.get(
            name, (404, "EntryNotFound")
        )
        found = (name, file) == ("open", "pytorch_model.bin")
        self.send_response(200 if found else status)
        headers = {"ETag": '"abc"'} if found else {"X-Error-Code": code}
        for key, value in (headers | {"X-Repo-Commit": "1" * 40, "Content-Length": "7"}).items():
            self.send_header(key, value)
        self.end_headers()

    def do_GET(self):
        self.do_HEAD()
        self.wfile.write(b"weights")


@pytest.fixture
def fetch(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "NO_PROXY": "*",
        }
        own |= {
            name: value
            for name, value in os.environ.items()
            if not name.upper().startswith(("HF_", "NO_PROXY"))
        }

        def fetch(*names, **more):
            command = [sys.executable, "-c", SCRIPT, *names]
            return subprocess.run(
                command, env=own | more, capture_output=True, text=True, check=True
            ).stdout.splitlines()

        yield fetch
        server.shutdown()


def test_each_refusal_says_what_to_do(fetch):
    gated, absent, empty = fetch("gated", "absent", "empty")
    assert gated.startswith("Unavailable lab/gated is gated. Ask for access")
    assert absent.startswith("Unavailable") and "Check its name" in absent
    assert empty.startswith("NoSuchFile lab/empty has no model.safetensors or pytorch_model.bin")


def test_a_download_serves_offline_afterwards(fetch):
    [before] = fetch("open", HF_HUB_OFFLINE="1")
    assert before.startswith("Unavailable Cannot download lab/open") and "method.folder" in before
    assert fetch("open") == fetch("open", HF_HUB_OFFLINE="1") == ["weights"]


def test_an_optional_file_is_absent_only_if_the_hub_has_said_so(fetch):
    [before] = fetch("open/extra.json", HF_HUB_OFFLINE="1")
    assert before.startswith("Unavailable")
    assert fetch("open/extra.json") == fetch("open/extra.json", HF_HUB_OFFLINE="1") == ["None"]
