"""Object stores on loopback: moto for S3, gcp-storage-emulator for GCS, and a proxy that fails."""

import http.client
import json
import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

HOST = "127.0.0.1"
PAGE_KEYS = 1000


@dataclass(frozen=True)
class Store:
    scheme: str
    port: int

    @property
    def environment(self):
        """Variables that send every client, of either store, here with dummy credentials."""
        endpoint = f"http://{HOST}:{self.port}"
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ENDPOINT_URL_S3": endpoint,
            "AWS_ACCESS_KEY_ID": "testing",
            "AWS_SECRET_ACCESS_KEY": "testing",
            "AWS_SESSION_TOKEN": "",
            "AWS_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
            "STORAGE_EMULATOR_HOST": endpoint,
            "CLOUD_STORAGE_EMULATOR_ENDPOINT": endpoint,
            "no_proxy": HOST,
        }

    def new_bucket(self):
        """Creates an empty bucket and returns its URI."""
        name = f"test-{uuid.uuid4().hex[:12]}"
        if self.scheme == "s3":
            status, _, _ = self.request("PUT", f"/{name}")
        else:
            body, headers = json.dumps({"name": name}), {"Content-Type": "application/json"}
            status, _, _ = self.request("POST", "/storage/v1/b?project=test", body, headers)
        assert status == 200
        return f"{self.scheme}://{name}"

    def request(self, method, path, body=None, headers=None):
        connection = http.client.HTTPConnection(HOST, self.port, timeout=60)
        try:
            connection.request(method, path, body, headers or {})
            response = connection.getresponse()
            return response.status, response.getheaders(), response.read()
        finally:
            connection.close()


@contextmanager
def s3_server():
    with _serve("moto.server", "-H", HOST, "-p") as port:
        yield Store("s3", port)


@contextmanager
def gcs_server():
    with _serve("gcp_storage_emulator", "start", "--in-memory", "-q", "-H", HOST, "--port") as port:
        yield Store("gs", port)


def free_port():
    with socket.socket() as probe:
        probe.bind((HOST, 0))
        return probe.getsockname()[1]


@contextmanager
def _serve(module, *arguments):
    port = free_port()
    command = [sys.executable, "-m", module, *arguments, str(port)]
    environment = os.environ | Store("s3", port).environment
    with tempfile.TemporaryFile() as log:
        server = subprocess.Popen(command, stdout=log, stderr=log, env=environment)
        try:
            deadline = time.monotonic() + 180
            while not _is_listening(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise RuntimeError(f"{module} did not start:\n{log.read().decode()}")
                time.sleep(0.1)
            yield port
        finally:
            server.kill()
            server.wait()


def _is_listening(port):
    with suppress(OSError), socket.create_connection((HOST, port), timeout=1):
        return True
    return False


class Proxy(ThreadingHTTPServer):
    """Stands in front of a store. It records requests, and fails those that `fault` picks.

    `fault(method, path, headers)` returns None, an HTTP status to answer with, "cut" to hang up
    halfway through the answer, or "lose" to pass the request on and hang up without answering.
    """

    def __init__(self, upstream):
        super().__init__((HOST, 0), _Relay)
        self.upstream = upstream
        self.store = Store(upstream.scheme, self.server_port)
        self.requests = []
        self.fault = lambda method, path, headers: None

    def fail(self, how, times, when=lambda method, path, headers: True):
        """Fails the next `times` matching requests. Returns the list of faults not yet used."""
        left = [how] * times
        self.fault = lambda *request: left.pop() if left and when(*request) else None
        return left

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


@contextmanager
def proxy_to(store):
    with Proxy(store) as proxy:
        threading.Thread(target=proxy.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield proxy
        finally:
            proxy.shutdown()


class _Relay(BaseHTTPRequestHandler):
    # Connections stay open, as on the real stores, so sharing one across a fork would show.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self._read_body()
        self.server.requests.append((self.command, self.path, self.headers))
        fault = self.server.fault(self.command, self.path, self.headers)
        if isinstance(fault, int):
            status, headers, answer = fault, [], b""
        else:
            dropped = ("expect", "transfer-encoding", "connection")
            sent = {k: v for k, v in self.headers.items() if k.lower() not in dropped}
            status, headers, answer = self.server.upstream.request(
                self.command, self.path, body, sent
            )
            answer = self._adapt(status, answer)
        self.close_connection = fault in ("cut", "lose")
        if fault == "lose":
            return
        self.send_response_only(status)
        length = str(len(answer))
        for name, value in headers:
            if name.lower() == "content-length":
                length = value if self.command == "HEAD" else length
            elif name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(answer[: len(answer) // 2] if fault == "cut" else answer)

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass

    def _read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def _adapt(self, status, answer):
        """Cuts a GCS listing into pages, as the service does and the emulator does not."""
        url = urlsplit(self.path)
        if self.server.store.scheme != "gs" or status != 200 or self.command != "GET":
            return answer
        if not url.path.endswith("/o"):
            return answer
        listing = json.loads(answer)
        start = int(parse_qs(url.query).get("pageToken", ["0"])[0])
        items = listing.get("items", [])
        listing["items"] = items[start : start + PAGE_KEYS]
        if start + PAGE_KEYS < len(items):
            listing |= {"nextPageToken": str(start + PAGE_KEYS), "prefixes": []}
        return json.dumps(listing).encode()
