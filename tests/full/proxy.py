"""Relays requests to a store on loopback, recording them and failing some on demand.

Usage: python proxy.py STORE_PORT PORT. It needs a process of its own, because Arrow's GCS client
holds the interpreter lock while it waits for some answers.
"""

import http.client
import json
import re
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

HOST = "127.0.0.1"
CONTROL_PATH = "/_proxy"
PAGE_KEYS = 1000


def request(port, method, path, body=None, headers=None):
    connection = http.client.HTTPConnection(HOST, port, timeout=60)
    try:
        connection.request(method, path, body, headers or {})
        response = connection.getresponse()
        return response.status, response.getheaders(), response.read()
    finally:
        connection.close()


class Proxy(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self, store_port, port):
        super().__init__((HOST, port), Relay)
        self.store_port = store_port
        self.lock = threading.Lock()
        self.plan = {"times": 0}
        self.seen = []

    def fault_for(self, line):
        with self.lock:
            due = self.plan["times"] > 0 and re.search(self.plan["when"], line)
            fault = self.plan["how"] if due else None
            self.plan["times"] -= bool(due)
            self.seen.append((line, fault))
            return fault

    def handle_error(self, request, client_address):
        if not isinstance(sys.exception(), ConnectionError):
            super().handle_error(request, client_address)


class Relay(BaseHTTPRequestHandler):
    # Connections stay open, as on the real stores, so sharing one across a fork would show.
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.read_body()
        if self.path == CONTROL_PATH:
            if body:
                self.server.plan, self.server.seen = json.loads(body), []
            self.answer(200, [], json.dumps(self.server.seen).encode())
            return
        line = f"{self.command} {self.path} {self.headers.get('Range', '')}".strip()
        fault = self.server.fault_for(line)
        if isinstance(fault, int):
            self.answer(fault, [], b"")
            return
        dropped = ("expect", "transfer-encoding", "connection")
        sent = {name: value for name, value in self.headers.items() if name.lower() not in dropped}
        status, headers, answer = request(
            self.server.store_port, self.command, self.path, body, sent
        )
        if self.is_for_a_replaced_generation():
            status, headers, answer = 404, [], b""
        if status == 200 and re.match(r"GET /storage/v1/b/[^/]+/o\?", line):
            answer = self.gcs_page(json.loads(answer))
        self.close_connection = fault is not None
        if fault != "lose":
            self.answer(status, headers, answer, cut=fault == "cut")

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *arguments):
        pass

    def answer(self, status, headers, body, cut=False):
        self.send_response_only(status)
        length = str(len(body))
        for name, value in headers:
            if name.lower() == "content-length":
                length = value if self.command == "HEAD" else length
            elif name.lower() not in ("connection", "transfer-encoding"):
                self.send_header(name, value)
        self.send_header("Content-Length", length)
        self.end_headers()
        self.wfile.write(body[: len(body) // 2] if cut else body)

    def read_body(self):
        if "chunked" not in self.headers.get("Transfer-Encoding", ""):
            return self.rfile.read(int(self.headers.get("Content-Length", 0)))
        chunks = []
        while size := int(self.rfile.readline(), 16):
            chunks.append(self.rfile.read(size + 2)[:-2])
        self.rfile.readline()
        return b"".join(chunks)

    def is_for_a_replaced_generation(self):
        """GCS no longer has such an object, where its emulator would serve the new one."""
        url = urlsplit(self.path)
        wanted = parse_qs(url.query).get("generation")
        if self.command != "GET" or not wanted:
            return False
        status, _, current = request(self.server.store_port, "GET", url.path)
        return status == 200 and [json.loads(current)["generation"]] != wanted

    def gcs_page(self, listing):
        """Cuts a listing into pages, as GCS does and its emulator does not."""
        start = int(parse_qs(urlsplit(self.path).query).get("pageToken", ["0"])[0])
        items = listing.get("items", [])
        listing["items"] = items[start : start + PAGE_KEYS]
        if start + PAGE_KEYS < len(items):
            listing |= {"nextPageToken": str(start + PAGE_KEYS), "prefixes": []}
        return json.dumps(listing).encode()


if __name__ == "__main__":
    Proxy(*map(int, sys.argv[1:])).serve_forever()
