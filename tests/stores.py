"""S3 and GCS servers on loopback, behind a link that can be slow, cut or silent. The benchmarks use the link too."""

import json
import logging
import re
import socket
import threading
import time
import uuid
from contextlib import suppress
from http.server import ThreadingHTTPServer
from io import BytesIO
from urllib.parse import parse_qs, urlparse

import fsspec


def environment(port):
    return {
        "AWS_ENDPOINT_URL": f"http://127.0.0.1:{port}",
        "AWS_ACCESS_KEY_ID": "made-up",
        "AWS_SECRET_ACCESS_KEY": "made-up-secret",
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "AWS_MAX_ATTEMPTS": "1",
        "NO_PROXY": "127.0.0.1",
    }


def client(port):
    keys = environment(port)
    return fsspec.filesystem(
        "s3",
        endpoint_url=keys["AWS_ENDPOINT_URL"],
        key=keys["AWS_ACCESS_KEY_ID"],
        secret=keys["AWS_SECRET_ACCESS_KEY"],
        use_listings_cache=False,
    )


def gcs_client(port):
    from gcsfs.core import GCSFileSystem

    return GCSFileSystem(endpoint_url=f"http://127.0.0.1:{port}", token="anon", project="p", use_listings_cache=False)


def start_moto():
    from moto.server import ThreadedMotoServer

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    return server


def gcs_environment(port):
    """No credentials, and no look at a cloud's metadata server."""
    return {
        "STORAGE_EMULATOR_HOST": f"http://127.0.0.1:{port}",
        "FSSPEC_GS_TOKEN": "anon",
        "NO_GCE_CHECK": "true",
        "NO_PROXY": "127.0.0.1",
    }


def start_gcs():
    """The emulator, with what it lacks of the real store: conditional writes, and parts that come by POST."""
    from gcp_storage_emulator.server import RequestHandler
    from gcp_storage_emulator.storage import Storage

    storage, turn = Storage(use_memory_fs=True), threading.Lock()

    class Handler(RequestHandler):
        def do_POST(self):
            query, body = parse_qs(urlparse(self.path).query), self.rfile.read(int(self.headers["Content-Length"] or 0))
            self.rfile = BytesIO(body)
            with turn:
                if "upload_id" in query:
                    return self.do_PUT()
                if query.get("ifGenerationMatch") == ["0"]:
                    bucket, name = re.search("/b/(.+)/o", self.path)[1], json.loads(re.search(b"{.*}", body)[0])["name"]
                    if name in storage.objects.get(bucket, ()):
                        return self.send_error(412)
                return super().do_POST()

        def do_GET(self):
            with turn:
                super().do_GET()

        def do_DELETE(self):
            with turn:
                super().do_DELETE()

    server = ThreadingHTTPServer(("127.0.0.1", 0), lambda *arguments: Handler(storage, *arguments))
    threading.Thread(target=server.serve_forever, daemon=True).start()
    return server


REPLIES = {
    "denied": (403, b"<Error><Code>InvalidAccessKeyId</Code><Message>The key does not exist.</Message></Error>"),
    "raced": (412, b"<Error><Code>PreconditionFailed</Code><Message>A condition did not hold.</Message></Error>"),
    "forbidden": (403, b'{"error": {"code": 403, "message": "The caller does not have storage.objects.list access."}}'),
    "anonymous": (401, b'{"error": {"code": 401, "message": "Anonymous caller does not have access."}}'),
}


class Link:
    """`mode` is up, down (connections are dropped), silent (they hang), or the name of a reply that all get.

    `bytes_per_second` holds for each direction, over all connections.
    """

    def __init__(self, server_port):
        self._server_port, self._listener = server_port, socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.mode, self.bytes_per_second, self.sent, self.received = "up", None, 0, 0
        self._turn, self._free_at = threading.Lock(), {True: 0.0, False: 0.0}
        threading.Thread(target=self._accept, daemon=True).start()

    def close(self):
        self.mode = "down"
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _accept(self):
        with suppress(OSError):
            while True:
                threading.Thread(target=self._serve, args=self._listener.accept()[:1], daemon=True).start()

    def _serve(self, near):
        with near, suppress(OSError):
            if self.mode in REPLIES:
                near.recv(1 << 16)
                code, body = REPLIES[self.mode]
                near.sendall(b"HTTP/1.1 %d No\r\nConnection: close\r\nContent-Length: %d\r\n\r\n" % (code, len(body)))
                near.sendall(body)
                return near.recv(1 << 16)
            near.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            with socket.create_connection(("127.0.0.1", self._server_port)) as far:
                far.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                threading.Thread(target=self._pump, args=(far, near, False), daemon=True).start()
                self._pump(near, far, True)

    def _pump(self, source, target, upwards):
        with suppress(OSError):
            while data := source.recv(1 << 15):
                while self.mode == "silent":
                    time.sleep(0.05)
                if self.mode == "down":
                    break
                with self._turn:  # first come, first served, as in a router's queue
                    seconds = len(data) / self.bytes_per_second if self.bytes_per_second else 0
                    through = self._free_at[upwards] = max(self._free_at[upwards], time.monotonic()) + seconds
                    self.sent += len(data) * upwards
                    self.received += len(data) * (not upwards)
                time.sleep(max(through - time.monotonic(), 0))
                target.sendall(data)
        for end in (source, target):
            with suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)


class Store:
    """A new bucket. `url` is a run's place in it, which jobs reach through `link`, and the test directly."""

    def __init__(self, server_port, scratch, protocol="s3"):
        self.link, self._scratch = Link(server_port), scratch
        self.fs = client(server_port) if protocol == "s3" else gcs_client(server_port)
        self.fs.mkdir(bucket := f"bucket-{uuid.uuid4().hex[:8]}")
        self.bucket, self.url = bucket, f"{protocol}://{bucket}/run"

    def unfinished_uploads(self):
        return [upload["Key"] for upload in self.fs.list_multipart_uploads(self.bucket)]

    def machine(self):
        """The variables of one whose disk is empty."""
        return {"XDG_CACHE_HOME": str(self._scratch / f"machine-{uuid.uuid4().hex[:8]}")}

    def copy(self):
        """A local folder with what the bucket holds."""
        self.fs.get(self.url, str(folder := self._scratch / f"copy-{uuid.uuid4().hex[:8]}"), recursive=True)
        return folder

    def checkpoints(self):
        manifests = self.fs.glob(f"{self.url}/checkpoints/step-*/manifest.json")
        return [int(path.split("/")[-2].removeprefix("step-")) for path in manifests]
