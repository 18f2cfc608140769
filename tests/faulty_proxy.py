"""An HTTP proxy on loopback that spoils some of the requests to a server there."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

FAULTS = ("503", "cut request", "cut answer", "cut body")


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def relay(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        fault = self.server.choose_fault(self.command)
        self.close_connection = fault in FAULTS[1:]
        if fault == "cut request":
            return
        status, headers, content = self.forward(body) if fault != "503" else (503, [("Content-Length", "0")], b"")
        if fault == "cut answer":  # the server has done it, but the client cannot know
            return
        self.send_response_only(status)
        for name, value in headers:
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "cut body" else content)

    def forward(self, body):
        with contextlib.closing(http.client.HTTPConnection(self.server.upstream, timeout=60)) as upstream:
            upstream.request(self.command, self.path, body, {k: v for k, v in self.headers.items() if k != "Expect"})
            answer = upstream.getresponse()
            content = answer.read()
        headers = {name.title(): value for name, value in answer.getheaders()}
        headers.pop("Transfer-Encoding", None)
        return answer.status, ({"Content-Length": str(len(content))} | headers).items(), content

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = relay

    def log_message(self, *_):
        pass


class _Server(ThreadingHTTPServer):
    request_queue_size = 256


@contextlib.contextmanager
def faulty_proxy(url, choose_fault):
    """Give the proxy's URL. `choose_fault(method)` gives one of FAULTS, or None, for each request."""
    with _Server(("127.0.0.1", 0), _Handler) as server:
        server.upstream, server.choose_fault = urlsplit(url).netloc, choose_fault
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
