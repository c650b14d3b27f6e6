"""Two torchrun agents, as two nodes with a cache each, train from a bucket, are killed, and resume."""

import contextlib
import json

import pytest
from caches import entries
from helpers import ROOT, eventually, free_port
from storages import DOWNLOAD
from torchrun import running_warm

pytestmark = pytest.mark.slow


@contextlib.contextmanager
def two_nodes(folder, bucket, hangs_at=0):
    folder.mkdir(exist_ok=True)
    job = ROOT / "tests/jobs/nodes.py", folder, bucket.url, json.dumps(bucket.options), hangs_at
    with contextlib.ExitStack() as stack:
        launches, port = [("--nnodes", 2, "--node-rank", node) for node in range(2)], free_port()
        yield [stack.enter_context(running_warm(1, *job, launch=launch, port=port)) for launch in launches]


def steps_in(folder):
    return [list(map(json.loads, (folder / f"rank{rank}.jsonl").read_text().splitlines())) for rank in range(2)]


def test_two_nodes_resume_exactly_and_each_caches_only_its_part(bucket, tmp_path):
    bucket.with_scans(21, "imagesTr/{:02}.nii.gz", "labelsTr/{:02}.nii.gz")
    with two_nodes(whole := tmp_path / "whole", bucket) as agents:
        [agent.finish() for agent in agents]
    assert len(bucket.proxy.requests(DOWNLOAD)) == 2 * 22  # The nodes share one subject.
    with two_nodes(killed := tmp_path / "killed", bucket, hangs_at=7):
        eventually(lambda: len(list(killed.glob("hangs*"))) == 2, 100)
    with two_nodes(killed, bucket) as agents:
        [agent.finish() for agent in agents]
    assert steps_in(killed) == steps_in(whole) and [len(steps) for steps in steps_in(whole)] == [48, 48]
    assert len({step["weight"] for step in steps_in(whole)[0]}) > 40
    served = [{patch[0] for step in steps for patch in step["patches"]} for steps in steps_in(killed)]
    assert served[0] | served[1] == set(range(21))
    assert [len(entries(killed / f"cache{node}")) for node in range(2)] == list(map(len, served)) == [11, 11]
