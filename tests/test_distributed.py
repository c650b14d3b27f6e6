"""Real jobs on 127.0.0.1, checked by which subjects each rank served."""

import itertools
import json
import re
from collections import Counter, defaultdict

import psutil
import pytest
import torch
import torchio as tio
from helpers import (
    ROOT,
    eventually,
    free_port,
    frozen,
    make_queue,
    make_subjects,
    needs_cuda,
    python,
    stream,
)
from torch.utils.data import DistributedSampler
from torchdata.stateful_dataloader import StatefulDataLoader
from torchrun import NO_GPU, cold_job, running_warm, warm_job

from patchq import ForegroundSampler, World, load_subjects
from patchq.nnunet import Augment, Preprocess

pytestmark = pytest.mark.slow

JOBS = ROOT / "tests/jobs"
UNEVEN = dict(enumerate([1, 2, 3, 4, 5, 6, 7, 20]))
EXAMPLE = ROOT / "examples/train_ddp.py"


@pytest.fixture
def folder(tmp_path):
    make_subjects(12, tmp_path)
    return tmp_path


def records(folder, ranks):
    """By case, then by rank."""
    cases = defaultdict(lambda: [[] for _ in range(ranks)])
    for rank in range(ranks):
        for record in map(json.loads, (folder / f"rank{rank}.jsonl").read_text().splitlines()):
            cases[record["case"]][rank].append(record)
    return dict(cases)


def subjects_in(rank_records, epoch):
    return Counter(patch[0] for record in rank_records if record["epoch"] == epoch for patch in record["patches"])


def check_ddp_job(folder, ranks):
    cases = records(folder, ranks)
    for epoch in range(3):
        got = {case: [subjects_in(own, epoch) for own in cases[case]] for case in cases if "opened" not in case}
        for case, size in [("sampler", 10), ("peek", 12)]:
            for rank in range(ranks):
                (sampler := DistributedSampler(range(size), ranks, rank)).set_epoch(epoch)
                assert got[case][rank] == dict.fromkeys(sampler, 4)
                assert cases[case][rank][epoch]["lengths"] == [len(sampler), 4 * len(sampler)]
        for case in ("peek", "static"):
            assert sum(got[case], Counter()) == dict.fromkeys(range(12), 4)
        assert sum(got["shard"], Counter()) == UNEVEN and {own.total() for own in got["shard"]} == {48 // ranks}
        assert not Counter(UNEVEN) - sum(got["pad"], Counter())
    for case in ("pad", "drop"):
        assert len({len(record["patches"]) for own in cases[case] for record in own}) == 1
    for rank in range(ranks):
        opened = {case: [r["index"] for r in cases[f"{case} opened"][rank]] for case in ("sampler", "static")}
        assert Counter(opened["sampler"]) == Counter(
            i for e in range(3) for i in subjects_in(cases["sampler"][rank], e)
        )
        assert set(opened["static"]) == set(subjects_in(cases["static"][rank], 0))
    return cases


def test_the_ranks_of_two_nodes_serve_and_open_only_their_own_subjects(folder):
    port = free_port()

    def node(number, ranks):
        return running_warm(ranks, JOBS / "ddp.py", folder, launch=("--nnodes", 2, "--node-rank", number), port=port)

    with node(0, 2) as first, node(1, 1) as second:
        first.finish(), second.finish()
    assert check_ddp_job(folder, 3)["sampler"][0][0]["lengths"] == [4, 16]


@pytest.mark.parametrize("backend", ["gloo", pytest.param("nccl", marks=needs_cuda)])
def test_each_rank_trains_on_its_own_device(tmp_path, backend):
    make_subjects(8, tmp_path, (33, 33, 32))  # The first 10,000 voxels tell the subject, and a patch starts there.
    ranks = min(2, torch.cuda.device_count()) if backend == "nccl" else 2
    cold_job(ranks, JOBS / "devices.py", tmp_path, backend, env={"NCCL_SOCKET_IFNAME": "lo"})
    by_rank = records(tmp_path, ranks)[backend]
    for epoch in range(2):
        assert sum((subjects_in(own, epoch) for own in by_rank), Counter()) == UNEVEN
        wanted = [[f"cuda:{rank}" if backend == "nccl" else "cpu"] for rank in range(ranks)]
        assert [own[epoch]["devices"] for own in by_rank] == wanted
        assert all(own[epoch]["weights"] == by_rank[0][epoch]["weights"] for own in by_rank)
    assert by_rank[0][0]["weights"] != by_rank[0][1]["weights"]


def test_a_job_fails_if_a_thread_outlives_it():
    with pytest.raises(AssertionError, match=r"outlive the job.*patchq-forgotten"):
        warm_job(1, JOBS / "leaking.py")


def test_the_lightning_recipe_logs_the_mean_over_all_patches_on_two_ranks(tmp_path):
    warm_job(2, JOBS / "recipe.py", tmp_path, cwd=ROOT)
    for own in records(tmp_path, 2)["recipe"]:
        assert own[0]["logged"] == pytest.approx(own[0]["mean"])
    assert [own[0]["patches"] for own in records(tmp_path, 2)["recipe"]] == [8, 7]


@pytest.mark.parametrize(("job", "frameworks"), [("lightning", ["trainer", "fabric"]), ("accelerate", ["accelerate"])])
def test_frameworks_shard_once_reshuffle_and_resume(folder, job, frameworks):
    warm_job(2, JOBS / "frameworks.py", folder, job)
    cases = records(folder, 2)
    for framework, (split, wanted) in itertools.product(
        frameworks, [("shard", UNEVEN), ("sampler", dict.fromkeys(range(8), 6))]
    ):
        name = f"{framework} {split}"
        for case, epoch in itertools.product([name, f"{name} validation"][: 1 + (framework == "trainer")], range(3)):
            assert subjects_in(cases[case][0], epoch) + subjects_in(cases[case][1], epoch) == wanted, case
        assert len({frozenset(subjects_in(cases[name][0], epoch).items()) for epoch in range(3)}) == 3
        for done, rank in itertools.product([8, 12, 6][: 2 + (framework == "trainer")], range(2)):
            resumed, whole = (
                [(record["epoch"], record["patches"]) for record in cases[case][rank]]
                for case in (f"{name} from {done}", name)
            )
            assert resumed == whole[done:], f"{name} from {done}"
        if framework == "accelerate":
            assert [len(own) for own in cases[f"refused {split}"]] == [2, 1]


def test_1_and_3_ranks_give_a_checkpoint_the_same_validation_sums_and_predictions(folder):
    torch.save(torch.nn.Conv3d(1, 2, 3).state_dict(), folder / "checkpoint.pt")
    sums, written = Counter(), []
    for ranks in (1, 3):
        for old in folder.glob("rank*.jsonl"):
            old.unlink()
        (out := folder / f"{ranks} ranks").mkdir()
        warm_job(ranks, JOBS / "validation.py", folder, out)
        written.append({path.name: path.read_bytes() for path in out.iterdir()})
        cases = records(folder, ranks)
        assert len(cases.pop("sanity")[0]) == 2
        for split, epoch in itertools.product(("shard", "sampler"), range(3)):
            shares = [subjects_in(own, epoch) for own in cases[f"lightning {split} training"]]
            assert {share.total() for share in shares} == {24 // ranks} and set(sum(shares, Counter())) == {1, 3, 5, 8}
        sums.update(tuple(record["sums"]) for case in cases if "training" not in case for record in cases[case][-1])
    (((patches, score), passes),) = sums.items()
    assert (patches, passes) == (49, 2 * 2 * (2 + 4)) and score > 0
    assert written[0] == written[1] and len(set(written[0].values())) == 2 * 5 + 1


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize(
    "split", [lambda: {"shard": World(1, 2)}, lambda: {"subject_sampler": DistributedSampler(range(6), 2, 1)}]
)
def test_torchdata_resumes_from_its_own_state(split, drop_last):
    def make(seed):
        queue = make_queue(seed=seed, **split())
        return StatefulDataLoader(
            queue, 2 if drop_last else 3, drop_last=drop_last, collate_fn=tio.SubjectsLoader._collate
        )

    loader, batches, states = make(0), [], []
    for _ in range(3):
        for batch in loader:
            batches.append(frozen(batch))
            states.append(loader.state_dict())
    for step, state in enumerate(states[: 2 * len(loader)], 1):
        (resumed := make(1)).load_state_dict(state)
        assert stream(resumed, 3 - step // len(loader)) == batches[step:]


def test_the_example_learns_resumes_and_writes_the_labels_that_it_scored(tmp_path):
    script = (EXAMPLE, "--checkpoint", "state.pt")
    first = cold_job(2, *script, "--epochs", 1, cwd=tmp_path, env=NO_GPU)
    second = warm_job(2, *script, "--epochs", 2, "--steps", 2, "--predict", "out", cwd=tmp_path)
    (start, learnt), (loaded, last) = (list(map(float, re.findall(r"Dice ([\d.]+)", text))) for text in (first, second))
    shares = [json.loads(share) for share in re.findall(r"epoch 0: 20 steps, subjects (\[.*\])", first)]
    assert sorted(re.findall(r"rank (\d) trains on cpu", first)) == ["0", "1"]
    assert loaded == learnt > start + 0.3 and sorted(itertools.chain(*shares)) == list(range(10))
    assert "begins again" in second and re.findall(r"epoch (\d): 2 steps", second) == ["1", "1"]

    scores = []
    for path, subject in zip(
        sorted((tmp_path / "out").iterdir()), load_subjects(ROOT / "data_samples")[::6], strict=True
    ):
        found, true = tio.LabelMap(path), subject["label"]
        assert frozen(found.affine) == frozen(true.affine)
        pairs = [(found.data == c, true.data == c) for c in true.data.unique()[1:]]
        scores.append(sum(2 * (p & t).sum() / (p.sum() + t.sum()) for p, t in pairs) / len(pairs))
    assert sum(scores) / 2 == pytest.approx(last, abs=1e-3)


def test_the_example_ends_with_an_unbroken_runs_weights_after_a_rank_is_killed(tmp_path):
    options = ("--epochs", 2, "--steps", 12, "--patch-size", 16, "--save-every", 3)
    script = (EXAMPLE, *options, "--checkpoint")
    exports = re.findall(r"^export (\w+)=(\w+)", (ROOT / "examples/train.slurm").read_text(), re.MULTILINE)
    c10d = ("--rdzv-backend", "c10d", "--rdzv-endpoint", f"127.0.0.1:{free_port()}", "--rdzv-conf", "is_host=1")

    def killed_in_mid_epoch(checkpoint, launch, env):
        with running_warm(2, *script, checkpoint, launch=(*launch, "--max-restarts", 1), cwd=tmp_path, env=env) as job:
            eventually(lambda: checkpoint.exists() and torch.load(checkpoint)["loader"]["delivered"], 120)
            _, rank_1 = sorted(psutil.Process(job.agent.pid).children(), key=lambda one: (one.create_time(), one.pid))
            rank_1.kill()
            assert job.finish().count("start: Dice") == 2
        return frozen(dict(torch.load(checkpoint)["model"]))

    warm_job(2, *script, "unbroken.pt", cwd=tmp_path)
    unbroken = frozen(dict(torch.load(tmp_path / "unbroken.pt")["model"]))
    assert killed_in_mid_epoch(tmp_path / "plain.pt", (), {}) == unbroken
    assert killed_in_mid_epoch(tmp_path / "as_on_slurm.pt", c10d, dict(exports)) == unbroken


def test_the_example_learns_with_nnunets_recipe(tmp_path):
    first = load_subjects(ROOT / "data_samples")[:2]  # This compiles the kernels. Otherwise each rank would.
    list(make_queue(first, 1, 20, ForegroundSampler(24), Preprocess.fit(first), patch_transform=Augment()))
    output = warm_job(2, EXAMPLE, "--recipe", "nnunet", "--epochs", 1, cwd=tmp_path)
    start, learnt = map(float, re.findall(r"Dice ([\d.]+)", output))
    assert "Preprocess to the spacing" in output and learnt > start + 0.3


def test_the_lightning_example_runs_under_lightnings_own_launcher(tmp_path):
    python(ROOT / "examples/train_lightning.py", cwd=tmp_path, env={**NO_GPU, "MASTER_ADDR": "127.0.0.1"})
    assert [path.name for path in tmp_path.glob("**/*.ckpt")] == ["epoch=1-step=24.ckpt"]
