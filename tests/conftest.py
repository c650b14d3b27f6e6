import gc
import os

# Before torch reads it. Threads that spin while they wait take the cores from the other test process.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")

import pytest
import torch
from helpers import make_subjects
from hypothesis import HealthCheck, settings

os.environ.setdefault("MPLBACKEND", "agg")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()  # Otherwise each full collection would spend half a second on the imported libraries.


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


@pytest.fixture
def one_thread():
    """Beside another test process, torch's threads spend a tiny model's time waiting for each other."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture
def file_size_limit():
    """A limit that covers shared memory too, as `ulimit -f` does. Only the first slot lies within it."""
    import resource

    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 30, before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture(params=[0, pytest.param(2, marks=pytest.mark.slow)], ids=["in-process", "workers"])
def workers(request):
    return request.param


@pytest.fixture
def subjects(tmp_path):
    return make_subjects(3, tmp_path)


@pytest.fixture
def folder(tmp_path):
    """For a cache."""
    return tmp_path / "cache"


@pytest.fixture(params=[False, True], ids=["plain", "compressed"])
def compression(request):
    return request.param
