"""Run a transformers-js folder in headless Chromium, from a server on the loopback address."""

import json
import os
import queue
import shutil
import subprocess
import tempfile
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlencode

from outside import COUNT, TIMEOUT, with_scripts

FLAGS = (
    "--headless",
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--no-proxy-server",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
)


class Handler(SimpleHTTPRequestHandler):
    def do_POST(self):
        self.server.answers.put(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
        self.send_response(204)
        self.end_headers()


def greedy_in_browser(folder, prompts):
    program = shutil.which(os.environ.get("CHROMIUM", "chromium"))
    assert program, "Install Chromium, or set CHROMIUM to its path."
    as_root = ["--no-sandbox"] if os.geteuid() == 0 else []
    query = urlencode({"folder": folder.name, "prompts": json.dumps(prompts), "count": COUNT})
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(Handler, directory=with_scripts(folder.parent))) as server,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as profile,
    ):
        server.answers = queue.Queue()
        threading.Thread(target=server.serve_forever, daemon=True).start()
        page = f"http://127.0.0.1:{server.server_port}/run_transformers.html?{query}"
        with subprocess.Popen([program, *FLAGS, *as_root, f"--user-data-dir={profile}", page]) as browser:
            threading.Thread(target=lambda: server.answers.put(f"Chromium ended: {browser.wait()}")).start()
            try:
                return server.answers.get(timeout=TIMEOUT)
            finally:
                browser.terminate()
                server.shutdown()
