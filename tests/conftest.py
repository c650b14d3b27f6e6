import gc
import os

# Before NumPy and torch read them. Threads that spin while they wait take the cores from the other test processes.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")  # Its threads start again after each fork.
# Each Python that a test starts finds the helpers, and sitecustomize.py.
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.path.dirname(__file__), os.environ.get("PYTHONPATH")]))

import pytest
import torch
from heap import settle_if_grown
from helpers import make_subjects
from hypothesis import HealthCheck, settings

os.environ.setdefault("MPLBACKEND", "agg")
settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Begin with the long tests and those that wait for timeouts, so that no core is idle at the end."""
    first = ("tests/workers/", "tests/test_distributed.py", "tests/volumes/test_stored_queue.py")
    items.sort(key=lambda item: not item.nodeid.startswith(first))


def pytest_collection_finish():
    gc.set_threshold(5000)  # Lower than in sitecustomize.py, so that a forgotten queue's workers do not stay for long.


def pytest_runtest_setup():
    settle_if_grown()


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
