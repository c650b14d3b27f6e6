"""A queue reads only boxes from a store, and serves what it would serve from memory."""

import os
import time

import numpy as np
import psutil
import pytest
import torch
import torchio as tio
from helpers import frozen, make_queue
from stores import LAZY_KINDS, Noting, h5py, held_subject, store, stored_subject, zarr

from patchq import ArrayReader, ForegroundSampler, SubjectError, predict
from patchq.data.files import trees
from patchq.data.files.stores import array_reader
from patchq.volumes.cache import upkeep

SHAPE = (21, 23, 19)
WARP = tio.Compose([tio.RandomAffine(degrees=30), tio.RandomFlip((0, 1, 2)), tio.RandomNoise()])


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(array_reader, "_PIECE", 200)
    Noting.reads.clear()


def case(index=0, label="classes", shape=SHAPE):
    random = np.random.default_rng(index)
    classes = (random.integers(0, 4, shape) * (random.random(shape) < 0.1)).astype(np.uint8)
    classes[: shape[0] // 2, : shape[1] // 2] = 0
    one_hot = np.stack([classes == n for n in range(4)]).astype(np.uint8)
    regions = one_hot.copy()
    regions[0, -1, -1, -1] = regions[1:, -1, -1, -1] = 0  # Only the last piece shows that they are not one-hot.
    labels = {"classes": classes, "one-hot": one_hot, "regions": regions, "weights": classes * random.random(shape)}
    return {"image": random.integers(-1000, 1000, shape).astype(np.int16), "label": labels[label]}


def contents(patches):
    """Everything in the patches but their paths."""
    images = ("image", "label")
    return [
        frozen([one["index"], one["location"], one.applied_transforms, *([one[n].data, one[n].affine] for n in images)])
        for one in patches
    ]


def both(folder, kind, count=2, **options):
    cases = [case(index, **options) for index in range(count)]
    stored = [stored_subject(kind, folder, index, **one) for index, one in enumerate(cases)]
    return stored, [held_subject(index, **one) for index, one in enumerate(cases)]


def noted(folder, transform=None, **arrays):
    subject = stored_subject("hdf5", folder, **(arrays or case()))
    for image in subject.get_images(intensity_only=False):
        image.reader = Noting()
    return tio.SubjectsDataset([subject], transform)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npy", "hdf5", "zarr3-sharded"])
@pytest.mark.parametrize(
    ("label", "sampler"),
    [
        ("classes", tio.LabelSampler(6)),
        ("classes", tio.LabelSampler((5, 8, 3), label_probabilities={0: 1, 3: 2, 1: 1, 9: 1})),
        ("one-hot", tio.LabelSampler(6, label_probabilities={2: 1, 0: 1})),
        ("weights", tio.WeightedSampler(6, "label")),
        ("classes", ForegroundSampler(6, foreground=0.8, class_weights={2: 5}, ignore=1)),
        ("one-hot", ForegroundSampler(6, foreground=1)),
        ("regions", ForegroundSampler((6, 30, 6), foreground=1)),
    ],
)
def test_every_known_sampler_gives_the_stream_of_the_same_voxels_in_memory(tmp_path, kind, label, sampler):
    stored, held = (contents(make_queue(one, 20, 40, sampler)) for one in both(tmp_path, kind, label=label))
    assert stored == held and len(set(stored)) > 40


@pytest.mark.slow
@pytest.mark.parametrize("kind", LAZY_KINDS)
@pytest.mark.parametrize("size", [8, (8, 30, 6)])
def test_a_patch_transform_sees_the_real_surroundings(tmp_path, kind, size):
    sampler = ForegroundSampler(size, pad_value="minimum")
    stored, held = (contents(make_queue(one, 4, 6, sampler, patch_transform=WARP)) for one in both(tmp_path, kind, 1))
    assert stored == held


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_workers_give_the_same_stream_after_this_process_has_read_the_stores(tmp_path, method):
    cases = [case(index) for index in range(len(LAZY_KINDS))]
    stored = [stored_subject(kind, tmp_path, index, **cases[index]) for index, kind in enumerate(LAZY_KINDS)]
    held, sampler = [held_subject(index, **one) for index, one in enumerate(cases)], ForegroundSampler(8)
    next(unfinished := iter(make_queue(stored[-1:], 1, 4, sampler)))
    queue = make_queue(stored, 8, 4, sampler, num_workers=2, multiprocessing_context=method)
    assert contents(queue) == contents(make_queue(held, 8, 4, sampler)) and len(list(unfinished)) == 3


def test_a_label_in_an_ordinary_file_may_go_with_a_stored_image(tmp_path):
    (stored,), held = both(tmp_path, "hdf5", 1)
    held[0].label.save(tmp_path / "label.nii.gz")
    stored.add_image(tio.LabelMap(tmp_path / "label.nii.gz"), "label")
    stored.image.reader = Noting()
    queues = (make_queue(one, 4, 6, tio.LabelSampler(4), patch_transform=WARP) for one in ([stored], held))
    assert contents(next(queues)) == contents(next(queues)) and max(map(max, Noting.reads)) <= 14


def test_only_the_boxes_are_read_and_the_index_is_built_once(tmp_path):
    queue = make_queue(noted(tmp_path), 4, 5, tio.LabelSampler(6))
    list(queue)
    assert max(map(np.prod, Noting.reads)) <= 6**3
    Noting.reads.clear()
    list(queue)
    assert Noting.reads.count((6, 6, 6)) == 2 * 5
    assert [shape[0] for shape in Noting.reads if shape != (6, 6, 6)] == [1] * 5  # A band for each draw.


def test_a_cache_holds_the_index_for_all_and_no_voxels(tmp_path, monkeypatch):
    queue = make_queue(noted(tmp_path), 4, 5, ForegroundSampler(6, foreground=1), cache_dir=tmp_path / "cache")
    queue.prepare()
    assert not Noting.reads and list(upkeep.survey(tmp_path / "cache")) == ["The sampler's index of a store"]
    assert contents(queue) == contents(make_queue([held_subject(**case())], 4, 5, queue.sampler))
    assert len(Noting.reads) == 3 * 5 and upkeep.remove(tmp_path / "cache")[0] == 1


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["npy", "b2nd", "hdf5", "zarr2-flat", "zarr3", "ome-0.5"])
@pytest.mark.parametrize("workers", [0, 1])
def test_a_store_that_is_rewritten_between_epochs_is_not_served_stale(tmp_path, kind, workers):
    sampler, after = tio.LabelSampler(6), case(1)
    queue = make_queue(both(tmp_path, kind, 1)[0], 8, 4, sampler, num_workers=workers, cache_dir=tmp_path / "cache")
    list(queue)
    time.sleep(0.2)  # The workers read ahead.
    for name, data in after.items():
        if kind.startswith("zarr"):
            zarr.open_array(tmp_path / f"{name}0.zarr")[:] = data  # Only the chunks change.
        else:
            store(kind, tmp_path / f"{name}0", data)
    wanted = make_queue([held_subject(**after)], 8, 4, sampler)
    wanted.set_epoch(1)
    assert contents(queue) == contents(wanted)


def test_noticing_a_change_looks_at_a_bounded_number_of_files(tmp_path):
    path = store("zarr2-flat", tmp_path / "a", np.ones((10, 10, 10), np.uint8), chunk=(1, 1, 1))
    assert len(before := trees.store_stamps(path)) == trees.SEEN_OF_A_STORE < len(os.listdir(path))
    time.sleep(0.02)
    zarr.open_array(path)[9, 9, 9] = 2
    assert trees.store_stamps(path) != before


def test_few_stores_are_open_at_once(tmp_path):
    def open_now():
        return sum(str(tmp_path) in file.path for file in psutil.Process().open_files())

    queue = make_queue(both(tmp_path, "hdf5", 10)[0], 3, 4)
    assert max(open_now() for _ in queue) == 2 and open_now() == 0


class OwnSampler(tio.UniformSampler):
    pass


@pytest.mark.parametrize(
    ("kind", "options", "reason"),
    [
        ("zarr3", {"transform": tio.Clamp(0, 2)}, "the dataset has a transform. Move Clamp to patch_transform"),
        ("hdf5", {"sampler": OwnSampler(4)}, "the sampler is a class of your own"),
        ("npz", {}, r"a \.npz file cannot be read in pieces"),
    ],
)
def test_otherwise_it_is_read_whole_and_cached_and_explain_says_why(tmp_path, monkeypatch, kind, options, reason):
    stored, held = both(tmp_path, kind)
    queue = make_queue(stored, cache_dir=tmp_path / "cache", **options)
    assert contents(queue) == contents(make_queue(held, **options)) and queue.stats.to_dict()["cache_misses"] == 2
    assert queue.explain()[0].where == "volume" and reason.replace("\\", "") in queue.explain()[0].reason
    monkeypatch.setattr(array_reader, "memory_limit", lambda: 1000)
    with pytest.raises(MemoryError, match=f"Subject . .* of memory here. It is read whole, because {reason}"):
        list(queue)


@pytest.mark.parametrize("ending", [".zarr", ".h5"])
def test_a_volume_far_larger_than_memory_trains_and_is_refused_whole(tmp_path, ending):
    path, layout = tmp_path / f"huge{ending}", {"shape": (40_000,) * 3, "chunks": (32,) * 3, "dtype": "i2"}
    if ending == ".zarr":
        zarr.create_array(path, fill_value=7, **layout)
    else:
        with h5py.File(path, "w") as file:
            file.create_dataset("raw", fillvalue=7, compression="lzf", **layout)
    subjects = [tio.Subject(image=tio.ScalarImage(path, reader=ArrayReader()))]
    queue = make_queue(subjects, patch_transform=tio.RandomAffine(), cache_dir=tmp_path / "cache")
    assert [(patch.image.data == 7).all() for patch in queue] == [True] * 3
    with pytest.raises(MemoryError, match="Move RandomAffine to patch_transform"):
        list(make_queue(subjects, transform=tio.RandomAffine(), cache_dir=tmp_path / "cache"))
    with pytest.raises(MemoryError, match="Use patch_transform"):
        subjects[0].load()


@pytest.mark.slow
@pytest.mark.parametrize("label", ["classes", "one-hot", "regions"])
def test_check_gives_the_figures_of_the_whole_volume(tmp_path, label):
    stored, held = (make_queue(one, sampler=tio.LabelSampler(4)).check() for one in both(tmp_path, "hdf5", label=label))
    assert stored.ok and stored.cache_bytes == 0 and stored.images["label"] == held.images["label"]
    assert vars(stored.images["image"].channels[0]) == pytest.approx(vars(held.images["image"].channels[0]))


@pytest.mark.slow
def test_check_finds_faults_in_any_piece(tmp_path):
    image, label = (data.astype(np.float32) for data in case().values())
    image[0, 0, 0] = image[-1, -1, -1] = np.nan
    label[-1, -1, -1] = 1.5
    subjects = [{"image": image, "label": label}, {"image": label.round(), "label": 0 * label}]
    report = make_queue([stored_subject("zarr3", tmp_path, n, **one) for n, one in enumerate(subjects)]).check()
    kinds = [(0, "NaN"), (0, "fractional label"), (1, "mask as intensities"), (1, "empty label")]
    assert [(one.subject, one.kind) for one in report.problems] == kinds and " 2 NaN" in report.problems[0].message


class SmallReadsOnly(Noting):
    def note(self, values):
        assert values.size < np.prod(SHAPE) // 10


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 1])
def test_check_plot_and_predict_read_in_pieces(tmp_path, workers):
    (stored,), held = both(tmp_path, "hdf5", 1)
    stored.image.reader = stored.label.reader = SmallReadsOnly()
    queue = make_queue([stored], sampler=ForegroundSampler(6), num_workers=workers)
    assert queue.check().ok
    pictures = [
        [im.get_array() for axes in q.plot(2).axes for im in axes.images]
        for q in (queue, make_queue(held, sampler=queue.sampler))
    ]
    assert len(pictures[0]) == 8 and all(map(np.array_equal, *pictures))
    model, options = torch.nn.Conv3d(1, 3, 3, padding=1), {"output": "values", "progress": False}
    ((_, ours),), ((_, theirs),) = (predict(model, one, 8, num_workers=workers, **options) for one in ([stored], held))
    assert torch.equal(ours.data, theirs.data) and np.array_equal(ours.affine, theirs.affine)


def test_a_stored_label_on_another_grid_gets_its_cause(tmp_path):
    label = np.zeros((21, 23, 40), np.uint8)
    label[3, 3, 3] = label[20, 20, 37:] = 1
    stored = stored_subject("hdf5", tmp_path, image=case()["image"], label=label)
    stored.image.reader = stored.label.reader = SmallReadsOnly()
    with pytest.raises(SubjectError, match="Only 25% of the foreground of 'label' lies within 'image'"):
        list(make_queue([stored]))
