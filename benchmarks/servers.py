"""Real servers on 127.0.0.1, and a proxy that delays or breaks their answers. The tests use them too.

Each runs in a process of its own, so that a fork of the caller has none of its threads.
"""

import asyncio
import contextlib
import json
import os
import re
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from http.client import HTTPConnection
from pathlib import Path
from urllib.parse import quote, unquote

MINIO = Path(__file__).parent.parent / ".compat/s3/bin/minio"
KEY, SECRET = "dummy-key", "dummy-secret-4711"
_SLOW_DOWN = b"<Error><Code>SlowDown</Code><Message>Please reduce your request rate.</Message></Error>"


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def s3_options(port: int, **changes) -> dict:
    return {"endpoint_url": f"http://127.0.0.1:{port}", "key": KEY, "secret": SECRET, **changes}


def _get(port: int, path: str) -> tuple[int, bytes]:
    with contextlib.closing(HTTPConnection("127.0.0.1", port, timeout=30)) as connection:
        connection.request("GET", path)
        return (response := connection.getresponse()).status, response.read()


@contextlib.contextmanager
def _serving(command: list, port: int, ready: str, **variables: str) -> Iterator[int]:
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen(list(map(str, command)), env=os.environ | variables, **quiet) as process:
        try:
            deadline = time.monotonic() + 60
            while True:
                assert process.poll() is None and time.monotonic() < deadline, f"{command} did not start."
                with contextlib.suppress(OSError):
                    if _get(port, ready)[0] == 200:
                        break
                time.sleep(0.05)
            yield port
        finally:
            process.kill()


def s3_server(folder: Path) -> contextlib.AbstractContextManager[int]:
    """MinIO, with dummy credentials. Gives its port."""
    command = [MINIO, "server", "--address", f"127.0.0.1:{(port := free_port())}", "--certs-dir", folder / "certs"]
    settings = {"MINIO_ROOT_USER": KEY, "MINIO_ROOT_PASSWORD": SECRET, "MINIO_BROWSER": "off", "MINIO_UPDATE": "off"}
    return _serving([*command, folder / "objects"], port, "/minio/health/cluster", **settings)


def web_server(folder: Path, *, simple: bool = False) -> contextlib.AbstractContextManager[int]:
    """aiohttp's server of files, or the `simple` one of Python itself, which has no ETag and no ranges."""
    port = free_port()
    command = ["-m", "http.server", "-b", "127.0.0.1", "-d", folder] if simple else [__file__, "web", folder]
    return _serving([sys.executable, *command, port], port, "/")


class Proxy:
    """Stands before a server. It logs each request, and can answer some with a fault."""

    def __init__(self, port: int, folder: str = "") -> None:
        """With a `folder`, only the requests whose first line names it are broken and reported."""
        self.port, self._scope = port, f"^(?=.*{folder}).*?"

    def inject(self, fault: str | int | None, match: str = "", times: int = 1) -> None:
        """Break the next requests whose first line has a `match`.

        A fault is a status, "drop" for no answer, "cut" or "stall" for half of a body, or "short" for half of a body
        whose length is not stated.
        """
        command = json.dumps([fault, f"{self._scope}(?:{match})", times])
        _get(self.port, f"/__proxy/{quote(command, safe='')}")

    def requests(self, match: str = "") -> list[str]:
        """Return the first lines of the requests since the last call. That of a broken one ends with its fault."""
        lines = json.loads(_get(self.port, "/__proxy/")[1])
        return [line for line in lines if re.search(f"{self._scope}(?:{match})", line)]


@contextlib.contextmanager
def proxy_before(server: int, delay: float = 0) -> Iterator[Proxy]:
    port = free_port()
    with _serving([sys.executable, __file__, "proxy", server, delay, port], port, "/__proxy/"):
        yield Proxy(port)


class _Relay:
    """The proxy's own side. Its clients send no bodies."""

    def __init__(self, server: int, delay: float) -> None:
        self._server, self._delay, self._log = server, delay, []
        self._fault, self._match, self._times = None, "", 0

    async def serve(self, port: int) -> None:
        await (await asyncio.start_server(self._connection, "127.0.0.1", port, backlog=512)).serve_forever()

    async def _connection(self, client: asyncio.StreamReader, to_client: asyncio.StreamWriter) -> None:
        server, to_server = await asyncio.open_connection("127.0.0.1", self._server, limit=1 << 20)
        faults: list = []
        answers = asyncio.create_task(self._answers(server, to_client, faults))
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while True:
                head = await client.readuntil(b"\r\n\r\n")
                if (line := head.decode("latin-1").partition(" HTTP/")[0]).startswith("GET /__proxy/"):
                    to_client.write(_response(200, self._obey(unquote(line.removeprefix("GET /__proxy/")))))
                    continue
                fault = self._fault_for(line)
                await asyncio.sleep(self._delay)
                if fault == "drop":
                    break
                if isinstance(fault, int):
                    to_client.write(_response(fault, _SLOW_DOWN if fault == 503 and line.startswith("GET") else b""))
                else:
                    faults[:] = [fault]
                    to_server.write(head)
        answers.cancel()
        to_server.close()
        to_client.close()

    def _obey(self, command: str) -> bytes:
        if command:
            self._fault, self._match, self._times = json.loads(command)
            return b""
        log, self._log = self._log, []
        return json.dumps(log).encode()

    def _fault_for(self, line: str) -> str | int | None:
        fault = self._fault if self._times and re.search(self._match, line) else None
        self._times -= fault is not None
        self._log.append(line if fault is None else f"{line} {fault}")
        return fault

    async def _answers(self, server: asyncio.StreamReader, to_client: asyncio.StreamWriter, faults: list) -> None:
        with contextlib.suppress(OSError, asyncio.IncompleteReadError):
            while data := await server.read(1 << 20):
                if not any(faults):
                    to_client.write(data)
                    await to_client.drain()
                    continue
                head, _, body = data.partition(b"\r\n\r\n")
                length = re.search(rb"(?i)\r\ncontent-length: *(\d+)", head)
                body += await server.readexactly(max(0, int(length[1]) // 2 - len(body)))
                head = head.replace(length[0], b"\r\nConnection: close") if faults == ["short"] else head
                to_client.write(head + b"\r\n\r\n" + body[: int(length[1]) // 2])
                await asyncio.sleep(3600 if faults == ["stall"] else 0)
                break
        to_client.close()


def _response(status: int, body: bytes) -> bytes:
    return b"HTTP/1.1 %d Injected\r\nContent-Length: %d\r\n\r\n%s" % (status, len(body), body)


if __name__ == "__main__":
    if sys.argv[1] == "proxy":
        asyncio.run(_Relay(int(sys.argv[2]), float(sys.argv[3])).serve(int(sys.argv[4])))
    else:
        from aiohttp import web

        (app := web.Application()).router.add_static("/", sys.argv[2], show_index=True)
        web.run_app(app, host="127.0.0.1", port=int(sys.argv[3]), access_log=None)
