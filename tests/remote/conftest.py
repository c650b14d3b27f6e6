import contextlib

import pytest
from storages import Bucket, Site

from benchmarks import servers


@pytest.fixture(autouse=True)
def _no_cloud(monkeypatch, tmp_path):
    """Without credentials, an S3 client would ask a cloud's metadata address."""
    dummies = {"AWS_ACCESS_KEY_ID": "none", "AWS_SECRET_ACCESS_KEY": "none", "AWS_ENDPOINT_URL": "http://127.0.0.1:9"}
    for name, value in (dummies | {"AWS_EC2_METADATA_DISABLED": "true", "NO_PROXY": "127.0.0.1"}).items():
        monkeypatch.setenv(name, value)


@pytest.fixture(scope="session")
def _started(tmp_path_factory):
    """Starts a server and its proxy when a test first needs them."""
    with contextlib.ExitStack() as stack:
        started = {}

        def start(server):
            if server not in started:
                port = stack.enter_context(server(folder := tmp_path_factory.mktemp("server")))
                started[server] = folder, port, stack.enter_context(servers.proxy_before(port))
            started[server][2].inject(None)
            started[server][2].requests()
            return started[server]

        yield start


@pytest.fixture
def bucket(_started, tmp_path):
    if not servers.MINIO.exists():
        pytest.skip("needs an S3 server, which `make test-remote` installs")
    return Bucket(tmp_path / "disk", *_started(servers.s3_server))


@pytest.fixture
def site(_started, tmp_path):
    return Site(tmp_path / "disk", *_started(servers.web_server))


@pytest.fixture(params=["bucket", "site"])
def storage(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def impatient(monkeypatch, request):
    """Only a test of a stall takes a short silence for one, since a busy machine has those too."""
    if "stall" in request.node.name or "does_not_wait" in request.node.name:
        monkeypatch.setattr("patchq.data.files.remote.client.STALL", 0.8)
    monkeypatch.setattr("patchq.data.files.remote.client.TIME_LIMIT", 0.6)
