"""`nnUNetTrainerPatchq` serves the batches of nnU-Net's own trainers."""

import copy
import itertools
import json
import multiprocessing
import os
import random
import re
import shutil
import signal
import zipfile
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from helpers import ROOT
from scipy import stats
from stock import case, folders, nnUNetTrainer, variant
from torchrun import warm_job

import patchq
from patchq.nnunet import Preprocess
from patchq.nnunet.trainer import nnUNetTrainerPatchq
from patchq.nnunet.training.batches import BatchMaker
from patchq.workers.pool import WorkerOptions

pytestmark = pytest.mark.usefixtures("one_thread")

REGIONS = {"background": 0, "whole": [1, 2], "core": 2, "ignore": 3}


@pytest.fixture(autouse=True)
def _no_workers(monkeypatch):
    monkeypatch.setenv("nnUNet_n_proc_DA", "0")
    np.random.seed(0)


def prepared(root, masked=False, **description):
    shapes = [(26, 30, 22), (30, 24, 28), (22, 26, 9), (28, 28, 26), (24, 32, 24)]
    cases = [case(seed, shape, channels=2, masked=masked) for seed, shape in enumerate(shapes)]
    folders.plan(root, cases, ("MRI", "CT"), **description)
    for name in ("3d_fullres", "2d"):
        folders.preprocess(root, name)
    network = json.loads(folders.plans_file(root).read_text())["configurations"]["3d_fullres"]["architecture"]
    network["arch_kwargs"]["features_per_stage"] = [2] * network["arch_kwargs"]["n_stages"]
    folders.configure(root, "small", patch_size=[12, 12, 16], batch_size=3, architecture=network)
    folders.configure(root, "thick", parent="small", patch_size=[4, 16, 16])
    folders.configure(root, "slices", parent="2d", patch_size=[16, 16], batch_size=3)
    folders.configure(root, "3d_lowres", parent="small", spacing=[1.5] * 3, next_stage="cascade", preprocessed=True)
    folders.configure(root, "cascade", parent="small", previous_stage="3d_lowres")
    for kind in (nnUNetTrainer, nnUNetTrainerPatchq):
        folders.with_labels_as_previous_stage(root, "cascade", kind)
    return root


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return prepared(tmp_path_factory.mktemp("labels"))


@pytest.fixture(scope="module")
def hard_root(tmp_path_factory):
    """It has regions, an ignore label and a mask."""
    return prepared(tmp_path_factory.mktemp("regions"), True, labels=REGIONS, regions_class_order=[1, 2])


def loaders(kind, root, configuration="small", **attributes):
    vars(trainer := folders.trainer_for(kind, root, configuration)).update(attributes)
    return trainer.get_dataloaders()


def arrays(batch):
    return [batch["data"], *(batch["target"] if isinstance(batch["target"], list) else [batch["target"]])]


def frozen(loader, count):
    return [
        [*batch["keys"], *(one.numpy().tobytes() for one in arrays(batch))] for batch in itertools.islice(loader, count)
    ]


@pytest.mark.slow
@pytest.mark.parametrize("deep_supervision", [True, False])
@pytest.mark.parametrize("configuration", ["small", "thick", "slices", "3d_lowres", "cascade"])
@pytest.mark.parametrize("dataset", ["root", "hard_root"])
def test_the_same_places_give_the_stock_trainers_batches(dataset, configuration, deep_supervision, request):
    """Without the random steps, all that is left must be equal: keys, dtypes, padding, masks, regions and scales."""
    options = request.getfixturevalue(dataset), configuration
    both = [
        loaders(kind, *options, enable_deep_supervision=deep_supervision)
        for kind in (nnUNetTrainerPatchq, nnUNetTrainer)
    ]
    for own, stock in zip(*both, strict=True):
        placer, theirs, boxes = own.generator, stock.data_loader, []
        placer.get_bbox = lambda *given, old=placer.get_bbox, boxes=boxes: boxes.append(old(*given)) or boxes[-1]
        theirs.get_bbox = lambda *_, boxes=boxes: boxes.pop(0)
        for step in (*theirs.transforms.transforms, *placer.transforms.transforms):
            vars(step).update(p_rotation=0, p_scaling=0, apply_probability=0, allowed_axes=())
        for batch in itertools.islice(own, 8):
            theirs.get_indices = lambda batch=batch: batch["keys"]
            expected = next(stock)
            assert list(batch) == list(expected) and type(batch["target"]) is type(expected["target"])
            for made, wanted in zip(arrays(batch), arrays(expected), strict=True):
                assert made.dtype == wanted.dtype and made.is_contiguous() and torch.equal(made, wanted)


def statistics(loader, count):
    """For each row of the batch, numbers that show where its patch lies and what was done to it."""
    found = []
    for batch in itertools.islice(loader, count):
        data, target = batch["data"][:, 0], batch["target"][0][:, 0].float()
        flat, axes = data.flatten(1), range(1, data.ndim)
        numbers = [flat.mean(1), flat.std(1), flat.amax(1), (flat == 0).float().mean(1), target.flatten(1).mean(1)]
        numbers.append(batch["data"][:, -1].flatten(1).mean(1))  # In a cascade, a class of the previous stage.
        numbers += [data.diff(dim=axis).abs().flatten(1).mean(1) for axis in axes]
        for axis in axes:  # Where the labels lie along each axis.
            along = target.movedim(axis, 1).flatten(2).sum(2)
            numbers.append(along @ torch.arange(along.shape[1]).float() / along.sum(1).clamp(min=1))
        found.append(torch.stack(numbers).flatten())
    return torch.stack(found).numpy().round(4).T


def least_chance(one, other):
    return min(stats.ks_2samp(*pair, method="asymp").pvalue for pair in zip(one, other, strict=True))


def with_patchq(base):
    return nnUNetTrainerPatchq if base is nnUNetTrainer else type("Mine", (nnUNetTrainerPatchq, base), {})


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dataset", "configuration", "base"),
    [
        ("root", "small", nnUNetTrainer),
        ("hard_root", "thick", nnUNetTrainer),
        ("root", "slices", nnUNetTrainer),
        ("root", "cascade", nnUNetTrainer),
        ("root", "small", variant("DA5")),
        ("root", "small", variant("DAOrd0", "_DASegOrd0")),
    ],
)
def test_many_patches_have_the_statistics_of_nnunets_own(dataset, configuration, base, request):
    root, is_default = request.getfixturevalue(dataset), (configuration, base) == ("small", nnUNetTrainer)
    stock, own = (loaders(kind, root, configuration) for kind in (base, with_patchq(base)))
    training = statistics(stock[0], 400 if is_default else 150)
    assert least_chance(statistics(own[0], 300), training) > 1e-4
    if base is nnUNetTrainer:
        assert least_chance(statistics(own[1], 200), statistics(stock[1], 100)) > 1e-4
    if is_default:  # The comparison can fail.
        fewer = loaders(nnUNetTrainerPatchq, root, oversample_foreground_percent=0.1)[0]
        assert least_chance(statistics(fewer, 300), training) < 1e-4
        own[0].generator.transforms.transforms[2].apply_probability = 0.8  # The blur.
        assert least_chance(statistics(own[0], 300), training) < 1e-4


def test_cases_come_evenly_and_each_batch_has_its_foreground(root):
    batches = list(itertools.islice(loaders(nnUNetTrainerPatchq, root)[1], 50))
    keys = [key for batch in batches for key in batch["keys"]]
    assert all(len(set(keys[first : first + 5])) == 5 for first in range(0, 150, 5))
    assert len({tuple(keys[first : first + 5]) for first in range(0, 150, 5)}) > 15
    has_foreground = np.array([batch["target"][0][:, 0, 6, 6, 8] > 0 for batch in batches])
    assert has_foreground[:, 2].mean() > 0.7 > 0.4 > has_foreground[:, :2].mean()  # At a border, the centre moves.


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn"])  # nnU-Net's ranks are spawned, and so are their workers.
def test_workers_give_the_same_stream_and_a_dead_one_is_replaced(root, method, monkeypatch):
    monkeypatch.setattr("patchq.nnunet.training.stream.WorkerOptions", lambda: WorkerOptions(context=method))
    expected = frozen(loaders(nnUNetTrainerPatchq, root)[0], 30)
    monkeypatch.setenv("nnUNet_n_proc_DA", "2" if method == "fork" else "1")
    torch.manual_seed(0)
    before = set(multiprocessing.active_children())
    streams = loaders(nnUNetTrainerPatchq, root)
    held = list(itertools.islice(streams[0], 10))
    for worker in set(multiprocessing.active_children()) - before:
        os.kill(worker.pid, signal.SIGKILL)
    held += itertools.islice(streams[0], 20)
    assert frozen(held, 30) == expected and len(frozen(streams[1], 5)) == 5
    for stream in streams:
        stream.close()
    assert set(multiprocessing.active_children()) <= before


def test_workers_need_no_shared_memory(hard_root, monkeypatch, file_size_limit):
    expected = frozen(loaders(nnUNetTrainerPatchq, hard_root)[0], 6)
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    torch.manual_seed(0)
    streams = loaders(nnUNetTrainerPatchq, hard_root)
    assert frozen(streams[0], 6) == expected
    for stream in streams:
        stream.close()


def test_a_damaged_case_is_named(root, tmp_path, workers, monkeypatch):
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    next(tmp_path.rglob("nnUNetPlans_3d_fullres/case03.b2nd")).write_bytes(b"nothing")
    monkeypatch.setenv("nnUNet_n_proc_DA", str(workers))
    streams = loaders(nnUNetTrainerPatchq, tmp_path)
    with pytest.raises(patchq.SubjectError, match=r"Case case03 in .*nnUNetPlans_3d_fullres"):
        frozen(streams[0], 2)
    streams[1].close()


class Noting(nnUNetTrainerPatchq):
    def train_step(self, batch):
        self.seen += frozen([batch], 1)
        return super().train_step(batch)

    def validation_step(self, batch):
        self.seen += frozen([batch], 1)
        return super().validation_step(batch)


def train(root, seed, epochs, checkpoint=None):
    """The batches of a run, and its last checkpoint."""
    torch.manual_seed(seed)
    trainer = folders.trainer_for(Noting, root, "small")
    vars(trainer).update(seen=[], num_epochs=epochs, num_iterations_per_epoch=3, num_val_iterations_per_epoch=2)
    trainer.initialize()
    if checkpoint:
        trainer.load_checkpoint(checkpoint)
    trainer.run_training()
    return trainer.seen, f"{trainer.output_folder}/checkpoint_final.pth"


@pytest.mark.slow
def test_a_resumed_run_continues_the_stream_exactly(root, monkeypatch):
    whole, _ = train(root, 0, 2)
    monkeypatch.setenv("nnUNet_n_proc_DA", "2")
    first, checkpoint = train(root, 0, 1)
    monkeypatch.setenv("nnUNet_n_proc_DA", "1")
    assert len(whole) == 10 and first + train(root, 1, 2, checkpoint)[0] == whole


@pytest.mark.slow
def test_a_released_checkpoint_continues_its_stream(root):
    """That release saved the checkpoint in `train(root, 0, 1)`, and noted the cases that it served next."""
    folder = ROOT / "tests/fixtures/a044f8e"
    resumed, _ = train(root, 1, 2, str(folder / "nnunet_checkpoint.pth"))
    assert [batch[:3] for batch in resumed] == json.loads((folder / "nnunet_next_cases.json").read_text())
    assert resumed == train(root, 0, 2)[0][5:]


@pytest.mark.slow
def test_two_ranks_share_one_stream_and_the_validation(root, tmp_path):
    shutil.copytree(root, tmp_path, dirs_exist_ok=True)
    folders.configure(tmp_path, "small", patch_size=[12, 12, 16], batch_size=5)
    warm_job(2, ROOT / "tests/jobs/nnunet_ranks.py", tmp_path, env={"nnUNet_n_proc_DA": "1"})
    ranks = [list(map(json.loads, (tmp_path / f"rank{rank}.jsonl").read_text().splitlines())) for rank in (0, 1)]
    assert [batch["epoch"] for batch in ranks[1]] == [0, 0, 0, 1, 1, 1]
    for first, second in zip(*ranks, strict=True):
        assert (len(first["keys"]), len(second["keys"]), len({*first["keys"], *second["keys"]})) == (3, 2, 5)
    assert Counter(total for rank in ranks for batch in rank for total in batch["sums"]).most_common(1)[0][1] == 1
    summary = json.loads(next(tmp_path.rglob("validation/summary.json")).read_text())
    assert [Path(one["prediction_file"]).name for one in summary["metric_per_case"]] == [
        f"case0{n}.nii.gz" for n in range(1, 6)
    ]


def started(kind, root, configuration="small"):
    (trainer := folders.trainer_for(kind, root, configuration)).initialize()
    trainer.dataloader_train, trainer.dataloader_val = trainer.get_dataloaders()
    return trainer


def keys_of(loader, count):
    return [key for batch in itertools.islice(loader, count) for key in batch["keys"]]


def test_new_loaders_continue_the_stream_and_so_do_the_old_ones(root, workers, monkeypatch):
    torch.manual_seed(0)
    training, validation = (frozen(loader, 8) for loader in loaders(nnUNetTrainerPatchq, root))
    monkeypatch.setenv("nnUNet_n_proc_DA", str(min(workers, 1)))
    torch.manual_seed(0)
    first = (trainer := folders.trainer_for(nnUNetTrainerPatchq, root, "small")).get_dataloaders()
    served = frozen(first[0], 2)
    first[0]._finish()
    second = trainer.get_dataloaders()
    assert served + frozen(second[0], 2) + frozen(first[0], 1) + frozen(second[0], 1) == training[:6]
    assert frozen(second[1], 2) == validation[:2]
    trainer.batch_size = 2
    assert keys_of(trainer.get_dataloaders()[0], 3) == training[6][:3] + training[7][:3]
    trainer._patchq_close()


def test_a_checkpoint_holds_the_position_of_loaders_that_a_subclass_has_wrapped(root, tmp_path):
    trainer = started(nnUNetTrainerPatchq, root)
    trainer.dataloader_train = (batch for batch in trainer.dataloader_train)
    frozen(trainer.dataloader_train, 2)
    trainer.save_checkpoint(file := str(tmp_path / "checkpoint.pth"))
    (resumed := folders.trainer_for(nnUNetTrainerPatchq, root, "small")).load_checkpoint(file)
    assert frozen(resumed.get_dataloaders()[0], 2) == frozen(trainer.dataloader_train, 2)


def test_the_loaders_have_nnunets_generator(root):
    for own, stock in zip(*(loaders(kind, root) for kind in (nnUNetTrainerPatchq, nnUNetTrainer)), strict=True):
        assert own.generator is own.data_loader and own.generator.indices == stock.data_loader.indices
        assert [one.shape for one in arrays(next(own.generator))] == [one.shape for one in arrays(next(stock))]


def test_a_checkpoint_names_the_plain_trainer_that_builds_its_network(root, tmp_path):
    other_network = variant("BN", folder="network_architecture")
    builder = {"build_network_architecture": staticmethod(nnUNetTrainer.build_network_architecture)}
    for kind, name in [
        (nnUNetTrainerPatchq, "nnUNetTrainer"),
        (Gentle, "nnUNetTrainer"),
        (type("Mine", (nnUNetTrainerPatchq, other_network), {}), "nnUNetTrainerBN"),
        (type("OwnNetwork", (nnUNetTrainerPatchq,), builder), "OwnNetwork"),
    ]:
        (trainer := started(kind, root)).save_checkpoint(str(file := tmp_path / "checkpoint.pth"))
        assert torch.load(file, weights_only=False)["trainer_name"] == name and type(trainer) is kind
        with zipfile.ZipFile(file) as parts:  # A pickle names each module that it needs.
            assert b"patchq." not in parts.read("checkpoint/data.pkl")


def test_a_models_folder_gives_its_own_preprocessing_under_any_name(root, tmp_path):
    trainer = started(nnUNetTrainerPatchq, root, "3d_lowres")
    trainer.logger.log("train_losses", np.float32(1), 0)
    (fold := tmp_path / "model/fold_0").mkdir(parents=True)
    trainer.save_checkpoint(str(fold / "checkpoint_final.pth"))
    plans = shutil.copy(folders.plans_file(root), fold.with_name("plans.json"))
    assert Preprocess.from_plans(fold.parent).spacing == Preprocess.from_plans(plans).spacing == (1.5,) * 3
    assert Preprocess.from_plans(plans, "small").spacing == Preprocess.from_plans(folders.plans_file(root)).spacing
    (fold / "checkpoint_final.pth").write_bytes(b"nothing")
    with pytest.raises(patchq.ArgumentError, match="does not tell its configuration"):
        Preprocess.from_plans(fold.parent)
    assert Preprocess.from_plans(fold.parent.rename(tmp_path / "Mine__Plans__3d_lowres")).spacing == (1.5,) * 3


def log_of(trainer):
    return next(line for line in Path(trainer.log_file).read_text().splitlines() if "patchq:" in line)


class Gentle(nnUNetTrainerPatchq):
    def configure_rotation_dummyDA_mirroring_and_inital_patch_size(self):
        _, is_thick, initial_size, _ = super().configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        return (-0.1, 0.2), is_thick, initial_size, (1,)


def test_a_subclass_may_change_the_oversampling(root):
    stream, _ = loaders(Gentle, root, oversample_foreground_percent=1)
    assert all(batch["target"][0].flatten(1).any(1).all() for batch in itertools.islice(stream, 20))


def changed(change):
    class Changed(nnUNetTrainerPatchq):
        @staticmethod
        def get_training_transforms(*arguments, **options):
            change((transform := nnUNetTrainer.get_training_transforms(*arguments, **options)).transforms)
            return transform

    return Changed


class Stamp:
    """Writes one number from each kind of RNG into the patch."""

    def __init__(self):
        self.random = np.random.default_rng()

    def __call__(self, image, **others):
        image[0, 0, 0, :4] = torch.tensor([self.random.random(), np.random.rand(), random.random(), torch.rand(())])
        return {"image": image, **others}


def test_an_added_step_runs_in_its_place_and_follows_the_seed(root, workers, monkeypatch):
    kind, both = changed(lambda steps: steps.insert(-1, Stamp())), []
    for count in (0, workers):
        monkeypatch.setenv("nnUNet_n_proc_DA", str(count))
        torch.manual_seed(0)
        trainer = folders.trainer_for(kind, root, "small")
        both.append(torch.cat([batch["data"] for batch in itertools.islice(trainer.get_dataloaders()[0], 6)]))
        trainer._patchq_close()
    stamps = both[1][:, 0, 0, 0, :4]
    assert torch.equal(*both) and len(stamps.unique()) == 6 * 3 * 4 and 0 < stamps.min() < stamps.max() < 1
    assert re.search("in a fast form: Spatial, GaussianNoise.*as they are: .*Contrast, Stamp", log_of(trainer))


@pytest.mark.slow
def test_the_cascades_stream_does_not_depend_on_the_patches_before(root):
    torch.manual_seed(0)
    first, second = (loaders(nnUNetTrainerPatchq, root, "cascade")[0].maker for _ in range(2))
    second.seed, positions = first.seed, range(0, 60, 3)
    forwards = [first.make(position).arrays[0].copy() for position in positions]
    assert np.array_equal(forwards[::-1], [second.make(position).arrays[0].copy() for position in positions[::-1]])


def test_patches_of_unequal_shapes_are_refused(root):
    def crop(image, **others):
        return {"image": image[:, : np.random.randint(2, 12)], **others}

    with pytest.raises(patchq.SubjectError, match=r"Case case0\d in .*same shapes"):
        frozen(loaders(changed(lambda steps: steps.append(crop)), root)[0], 5)


def test_a_base_with_loaders_of_its_own_keeps_them(root):
    base = type("Own", (nnUNetTrainer,), {"get_dataloaders": lambda _: ("training", "validation")})
    assert (trainer := folders.trainer_for(with_patchq(base), root, "small")).get_dataloaders()[0] == "training"
    assert "runs as it is" in log_of(trainer)


def test_the_loader_of_a_later_nnunet_gives_the_same_batches(root):
    """There, `load_case` leaves the properties out, and `get_bbox` takes the case's name."""
    expected = (stream := loaders(nnUNetTrainerPatchq, root)[0]).maker.make(0).arrays
    loader, dataset = copy.copy(stream.generator), stream.generator._data

    def get_bbox(identifier, data_shape, force_fg, overwrite_class=None):
        return stream.generator.get_bbox(data_shape, force_fg, dataset.load_case(identifier)[3]["class_locations"])

    loader._data = SimpleNamespace(**vars(dataset), load_case=lambda key: dataset.load_case(key)[:3])
    loader.get_bbox = get_bbox
    assert all(map(np.array_equal, BatchMaker(loader, stream.maker.seed).make(0).arrays, expected))
