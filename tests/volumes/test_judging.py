"""Training, the cache and `check` judge voxels by one set of rules, and serve ordinary data."""

import json
import sys
import traceback
import warnings

import nibabel as nib
import numpy as np
import pytest
import torch
import torchio as tio
from caches import entries, hits
from helpers import SHAPE, arrays, make_queue, python, stream
from PIL import Image

from patchq import ArgumentError, ArrayReader, ForegroundSampler, Queue, SubjectError, load_subjects

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

IMAGE, LABEL = arrays(1)


def nii(path, data, spacing=1, **options):
    path.parent.mkdir(exist_ok=True)
    nib.save(nib.Nifti1Image(data, np.diag([spacing] * 3 + [1.0]), **options), path)
    return path


def nrrd(path, data):
    tio.ScalarImage(tensor=data[None]).save(path)
    return path


def subject_of(folder, image=IMAGE, label=LABEL, **options):
    label = tio.LabelMap(nii(folder / "l.nii", label, **options))
    return tio.Subject(image=tio.ScalarImage(nrrd(folder / "i.nrrd", image)), label=label)


def described(folder, label=LABEL, channels=("MR",), classes=3):
    nii(folder / "imagesTr/a_0000.nii", IMAGE), nii(folder / "labelsTr/a.nii", label)
    names, labels = dict(enumerate(channels)), {f"class {value}": value for value in range(classes)}
    (folder / "dataset.json").write_text(json.dumps({"channel_names": names, "labels": labels, "file_ending": ".nii"}))
    image = tio.ScalarImage(folder / "imagesTr/a_0000.nii")
    return tio.Subject(image=image, label=tio.LabelMap(folder / "labelsTr/a.nii"))


def pictured(folder, label, name):
    Image.fromarray(label).save(folder / name, quality=95)
    Image.fromarray(np.random.default_rng(0).integers(255, size=(32, 32), dtype=np.uint8)).save(folder / "i.png")
    return tio.Subject(image=tio.ScalarImage(folder / "i.png"), label=tio.LabelMap(folder / name))


def changed(data, value):
    data = data.astype(np.float32)
    data[0, 0, 0] = value
    return data


def whole(subject, transform=None, **options):
    (patch,) = make_queue([subject], 1, 1, tio.UniformSampler(subject_shape(subject)), transform, **options)
    return patch


def subject_shape(subject):
    return (32, 32, 1) if str(subject.image.path).endswith(".png") else SHAPE


class OwnDataset(tio.SubjectsDataset):
    def __getitem__(self, index):
        return super().__getitem__(index)


DISC = (np.square(np.indices((32, 32)) - 15).sum(0) < 70).astype(np.uint8)
ONLY_LABEL = {"include": ["label"]}
PROBLEMS = {
    "NaN": (lambda to: subject_of(to, changed(IMAGE, np.inf)), None, tio.Lambda(lambda x: x.clamp(max=1e6))),
    "fractional label": (lambda to: subject_of(to, label=changed(LABEL, 0.4)), None, tio.Lambda(torch.round)),
    "undeclared label": (lambda to: described(to, LABEL * 100), None, tio.RemapLabels({100: 1, 200: 2})),
    "undeclared channels": (
        lambda to: described(to, channels=("T1", "T2")),
        None,
        tio.Lambda(lambda x: x.repeat(2, 1, 1, 1), include=["image"]),
    ),
    "lossy label": (
        lambda to: pictured(to, DISC * 255, "l.jpg"),
        None,
        tio.Lambda(lambda x: (x > 127).float(), **ONLY_LABEL),
    ),
    "label of colours": (
        lambda to: pictured(to, DISC[..., None] * np.uint8([255, 0, 9]), "l.png"),
        None,
        tio.Lambda(lambda x: (x[:1] > 0).float(), **ONLY_LABEL),
    ),
    "mask as intensities": (
        lambda to: tio.Subject(image=subject_of(to).image, target=tio.ScalarImage(to / "l.nii")),
        tio.ZNormalization(),
        tio.Compose([tio.ZNormalization(include=["image"]), tio.Flip(0)]),
    ),
}
"""By kind: a subject, a transform that it is refused with, and one that mends it or leaves it alone."""


@pytest.mark.parametrize("way", ["read", "cached", "cached in part", "own dataset"])
@pytest.mark.parametrize("kind", PROBLEMS)
def test_a_problem_is_refused_unless_it_is_allowed_or_the_transform_mends_it(tmp_path, kind, way):
    make, harmful, mending = PROBLEMS[kind]
    subject = make(tmp_path)

    def queue(transform, **options):
        steps = [tio.RandomFlip(flip_probability=0)] * (way == "cached in part") + [transform] * bool(transform)
        dataset = (OwnDataset if way == "own dataset" else tio.SubjectsDataset)([subject], tio.Compose(steps))
        cache_dir = tmp_path / "cache" if "cached" in way else None
        return make_queue(dataset, 1, 1, tio.UniformSampler(subject_shape(subject)), cache_dir=cache_dir, **options)

    for _ in ("cold", "warm"):
        assert len(list(queue(harmful, allow=[kind]))) == len(list(queue(mending))) == 1
        with pytest.raises(SubjectError, match=rf'Subject 0 \(.*allow=\["{kind}"\]'):
            list(queue(harmful))


@pytest.mark.slow
@pytest.mark.parametrize("kind", PROBLEMS)
def test_check_names_the_kind_that_training_refuses(tmp_path, kind):
    make, harmful, mending = PROBLEMS[kind]
    subject = make(tmp_path)

    def kinds(transform, **options):
        queue = make_queue([subject], sampler=tio.UniformSampler(1), transform=transform, num_workers=1, **options)
        return [problem.kind for problem in queue.check().problems]

    assert kinds(harmful) == [kind] and kinds(harmful, allow=[kind]) == []
    assert kind == "mask as intensities" or kinds(mending) == []


def test_a_refused_subject_can_be_skipped(tmp_path, subjects, workers):
    bad = subject_of(tmp_path, label=changed(LABEL, 0.4))
    with pytest.warns(UserWarning, match="Skipping a subject.*fractional"):
        patches = list(make_queue([*subjects, bad], on_error="skip", num_workers=workers))
    assert len(patches) == 12 and all("index" in patch for patch in patches)


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("in_memory", [False, True])
def test_a_map_that_is_masked_with_nans_is_served_with_zeros_or_as_the_user_says(tmp_path, in_memory, cached):
    masked = np.where(LABEL > 0, IMAGE, np.nan)
    subject = tio.Subject(
        image=tio.ScalarImage(**{"tensor": masked[None]} if in_memory else {"path": nrrd(tmp_path / "a.nrrd", masked)})
    )

    def image(transform=None, **options):
        return (
            whole(subject, transform, cache_dir=tmp_path / "cache" if cached else None, **options).image.data[0].numpy()
        )

    zeroed = np.nan_to_num(masked)
    for _ in ("cold", "warm"):
        np.testing.assert_array_equal(image(), zeroed)
        np.testing.assert_array_equal(image(allow=["NaN"]), masked)
        np.testing.assert_allclose(
            image(tio.ZNormalization()), (zeroed - zeroed.mean()) / zeroed.std(ddof=1), atol=1e-5
        )
        filled = tio.Compose([tio.Flip(0), tio.Lambda(lambda x: x.nan_to_num(-7)), tio.Flip(0)])
        np.testing.assert_array_equal(image(filled), np.nan_to_num(masked, nan=-7))
        np.testing.assert_array_equal(image(tio.Lambda(lambda x: x * 2)), zeroed * 2)
    assert subject.image.data.isnan().any()


def test_nans_that_a_users_step_makes_or_spreads_are_refused(tmp_path):
    with pytest.raises(SubjectError, match=r"NaN.*The transform has made them"):
        whole(subject_of(tmp_path), tio.Lambda(lambda x: (x - x.mean()).sqrt(), include=["image"]))
    with pytest.raises(SubjectError, match=r"1,320 NaN.*nan_to_num"):
        whole(subject_of(tmp_path, changed(IMAGE, np.nan)), tio.Lambda(lambda x: x - x.mean(), include=["image"]))


def test_a_subject_that_was_sound_is_judged_again_after_a_change(tmp_path):
    in_memory = tio.Subject(label=tio.LabelMap(tensor=LABEL[None].astype(np.float32)))
    queues = [make_queue([subject]) for subject in (subject_of(tmp_path), in_memory)]
    assert [len(list(queue)) for queue in queues] == [3, 3]
    subject_of(tmp_path, label=changed(LABEL, 0.4))
    in_memory.label.data[0, 0, 0, 0] = 0.4
    for queue in queues:
        with pytest.raises(SubjectError, match="fractional"):
            list(queue)


@pytest.mark.parametrize("classes", [3, 100])
def test_a_label_that_was_scaled_on_saving_keeps_its_classes(tmp_path, folder, classes):
    label = (IMAGE % classes).astype(np.float32)
    subject = subject_of(tmp_path, label=label, dtype=np.uint8)
    assert classes == 3 or not np.array_equal(tio.LabelMap(subject.label.path).data[0], label)
    for cache_dir in (None, folder, folder):
        np.testing.assert_array_equal(whole(subject, cache_dir=cache_dir).label.data[0], label)


def test_ordinary_labels_are_served_as_they_are(tmp_path):
    soft = np.stack([LABEL / 2, 1 - LABEL / 2], -1).astype(np.float32)
    for label in (LABEL * 100, LABEL.astype(np.int16) - 1, LABEL.astype(np.float32), soft):
        np.testing.assert_array_equal(
            whole(subject_of(tmp_path, label=label)).label.data.movedim(0, -1).squeeze(), label
        )
    assert whole(pictured(tmp_path, DISC * 0, "l.jpg")).label.data.max() == 0
    beside_a_label = tio.Subject(**subject_of(tmp_path), prompt=tio.ScalarImage(tmp_path / "l.nii"))
    assert whole(beside_a_label, tio.ZNormalization())["prompt"].data.min() < 0


def test_a_value_that_the_sampler_ignores_needs_no_declaration(tmp_path, folder):
    subject = described(tmp_path, changed(LABEL, 255).astype(np.uint8))
    assert len(list(make_queue([subject], sampler=ForegroundSampler(4, ignore=255), cache_dir=folder))) == 3
    with pytest.raises(SubjectError, match="value 255"):
        list(make_queue([subject], sampler=ForegroundSampler(4), cache_dir=folder))


def test_a_cached_subject_is_served_once_its_description_is_mended(tmp_path, folder):
    with pytest.raises(SubjectError, match="declares only 0, 1"):
        whole(described(tmp_path, classes=2), cache_dir=folder)
    list(queue := make_queue([described(tmp_path)], cache_dir=folder))
    assert hits(queue) == len(entries(folder)) == 1


@pytest.mark.slow
def test_a_datalists_description_reaches_workers_that_are_not_forked(tmp_path):
    case = {"image": nii(tmp_path / "i.nii", IMAGE).name, "label": nii(tmp_path / "l.nii", LABEL).name}
    (tmp_path / "list.json").write_text(json.dumps({"labels": {"0": "background", "1": "organ"}, "training": [case]}))
    with pytest.raises(SubjectError, match="value 2"):
        list(make_queue(load_subjects(tmp_path / "list.json"), num_workers=1, multiprocessing_context="forkserver"))


def test_a_label_in_a_store_is_judged(tmp_path):
    np.save(tmp_path / "l.npy", changed(LABEL, 0.4))
    queue = make_queue([tio.Subject(label=tio.LabelMap(tmp_path / "l.npy", reader=ArrayReader()))])
    with pytest.raises(SubjectError, match="fractional"):
        list(queue)
    np.save(tmp_path / "l.npy", changed(LABEL, 1))
    assert len(list(queue)) == 3


@pytest.mark.parametrize("allow", [["NAN"], "damaged", [None], 3])
def test_allow_takes_only_kinds(allow):
    with pytest.raises(ArgumentError, match="allow takes a list of the kinds 'ambiguous'"):
        make_queue(allow=allow)


def test_of_several_label_maps_the_sampler_follows_label_or_asks(tmp_path, folder):
    body = tio.LabelMap(nii(tmp_path / "body.nii", np.ones_like(LABEL)))
    subject, sampler = subject_of(tmp_path), ForegroundSampler(1, foreground=1)
    patches = make_queue([tio.Subject(body=body, **subject)], 20, 20, sampler, cache_dir=folder)
    assert all(patch.label.data.item() for patch in patches)
    with pytest.raises(SubjectError, match=r"several label maps.*label_name"):
        list(make_queue([tio.Subject(body=body, organ=subject.label)], sampler=sampler))


def test_a_class_count_that_depends_on_the_patch_is_refused():
    with pytest.raises(ArgumentError, match="num_classes"):
        list(make_queue(patch_transform=tio.OneHot()))
    assert {patch.label.num_channels for patch in make_queue(patch_transform=tio.OneHot(3))} == {3}
    assert len(stream(make_queue(patch_transform=tio.SequentialLabels(), allow=["patch_transform"]))) == 18


def scan_at(folder, spacing):
    return tio.Subject(image=tio.ScalarImage(nii(folder / f"{spacing}.nii", IMAGE, spacing)))


@pytest.mark.parametrize(
    ("spacing", "cause"), [(1000, "12000×11000×10000 voxels.*cannot fit"), (0.001, "1×1×1 voxels")]
)
def test_a_spacing_in_other_units_is_refused_before_it_is_resampled(tmp_path, spacing, cause):
    sampler = ForegroundSampler(4, foreground=0)
    with pytest.raises(SubjectError, match=f"spacing {spacing} .*{cause}"):
        list(make_queue([scan_at(tmp_path, spacing)], sampler=sampler, transform=tio.Resample(1)))
    assert (
        len(list(make_queue([scan_at(tmp_path, spacing)], sampler=sampler, transform=tio.Resample(spacing * 3)))) == 3
    )


@pytest.mark.slow
def test_check_finds_a_spacing_in_other_units_in_either_direction(tmp_path):
    report = make_queue([scan_at(tmp_path, spacing) for spacing in (1, 0.3, 5, 1000, 0.001)], num_workers=1).check()
    assert [(problem.kind, problem.subject) for problem in report.problems] == [("spacing", 3), ("spacing", 4)]


CAPPED = """
import resource, patchq, torchio as tio
from helpers import make_queue
used = int(open("/proc/self/statm").read().split()[5]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_DATA, (used + 2**30,) * 2)
cases = [(900, 1, 1, None), (200, 999, 1, None), (200, 1, 99, None), (4, 1, 1, tio.Resample(0.02))]
for size, length, batch, step in cases:
    queue = make_queue(1, length, 999, patchq.ForegroundSampler(size), step)
    try:
        next(iter(patchq.SubjectsLoader(queue, batch)))
    except patchq.PatchqError as error:
        print("refused:", error)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux shows how much of a ulimit is used")
def test_sizes_that_cannot_fit_are_refused_under_a_cap_on_memory():
    lines = [line for line in python("-c", CAPPED).splitlines() if line.startswith("refused:")]
    causes = ["smaller patch_size", "At most max_length", "smaller batch_size", "spacing"]
    assert [cause in line for cause, line in zip(causes, lines, strict=True)] == [True] * 4


@pytest.mark.slow
def test_a_name_cannot_steer_a_terminal(tmp_path):
    (path := tmp_path / "a\x1b[2J\r\x9b.nii").write_text("no scan")
    queue = make_queue([tio.Subject(image=tio.ScalarImage(path))], num_workers=1)
    with pytest.raises(SubjectError) as caught:
        list(make_queue(queue.subjects_dataset))
    for text in ("".join(traceback.format_exception(caught.value)), str(queue.check())):
        assert r"a\x1b[2J\r\x9b.nii" in text and not set(text) & set("\x1b\r\x9b")


def served(step, place, label=LABEL, shape=None, **options):
    """Return the one patch of a subject in memory, with `step` in the dataset's transform or in the patch's."""
    image, label = tio.ScalarImage(tensor=IMAGE[None]), tio.LabelMap(tensor=label.astype(np.uint8)[None])
    subjects = [tio.Subject(image=image, label=label)]
    sampler = tio.UniformSampler(SHAPE if place == "patch_transform" else shape or SHAPE)
    (patch,) = make_queue(subjects, 1, 1, sampler, **{place: step}, **options)
    return patch


@pytest.mark.parametrize("place", ["transform", "patch_transform"])
def test_nans_from_a_normalisation_with_an_empty_mask_are_refused(place):
    warnings.filterwarnings("ignore", "std")
    step = tio.Compose([tio.ZNormalization(masking_method="label"), tio.RandomFlip()])
    assert served(step, place).image.data.isfinite().all()
    assert served(step, place, LABEL * 0, allow=["NaN"]).image.data.isnan().all()
    with pytest.raises(SubjectError, match=r"NaN .* an empty mask"):
        served(step, place, LABEL * 0)


def test_one_nan_from_a_users_patch_transform_is_refused():
    step = tio.Lambda(lambda data: data / (data != data.max()), include=["image"])
    with pytest.raises(SubjectError, match="'image' has 1 NaN or infinite"):
        served(step, "patch_transform")


@pytest.mark.parametrize("place", ["transform", "patch_transform"])
def test_a_number_that_a_label_cannot_hold_never_becomes_another(place):
    def classes(*steps, shape=None):
        return set(served(tio.Compose(steps), place, shape=shape).label.data.unique().tolist())

    own, larger = set(np.unique(LABEL).tolist()), tuple(size + 2 for size in SHAPE)
    apart = tio.Pad(1, padding_mode=-1, include=["label"]), tio.Pad(1, exclude=["label"])
    assert classes(tio.RemapLabels({1: -1, 2: 300})) == own - {1, 2} | {-1, 300}
    assert classes(*apart, shape=larger) == own | {-1}
    assert classes(tio.CropOrPad(larger, padding_mode=-1024), shape=larger) == own
    assert classes(tio.CropOrPad(SHAPE, padding_mode=-1000)) == own
    with pytest.raises(SubjectError, match="'label' is uint8, which cannot hold the padding_mode=-1000"):
        classes(tio.CropOrPad(larger, padding_mode=-1000))


@pytest.mark.parametrize("place", ["transform", "patch_transform"])
def test_a_transform_that_mixes_a_labels_classes_is_refused(place):
    def on_label(function):
        return tio.Lambda(lambda data: function(data.float()), include=["label"])

    mixed = on_label(lambda data: (data + data.roll(1, 1)) / 2)
    with pytest.raises(SubjectError, match="fractions between the classes of the label 'label'"):
        served(mixed, place)
    assert 0.5 in served(mixed, place, allow=["fractional label"]).label.data
    for innocent in (tio.Compose([mixed, on_label(torch.ceil)]), on_label(lambda data: data * 0.9 + 0.05)):
        assert len(served(innocent, place).label.data.unique()) == len(np.unique(LABEL))
    assert np.array_equal(served(on_label(lambda data: data * 0.99999), place).label.numpy()[0], LABEL)


def test_a_dataset_of_its_own_that_mixes_a_labels_classes_is_refused(tmp_path):
    dataset = OwnDataset([subject_of(tmp_path, label=LABEL.astype(np.float32))])
    dataset.set_transform(tio.Resample(0.7, label_interpolation="linear"))
    with pytest.raises(SubjectError, match="fractions between the classes"):
        list(Queue(dataset, 1, 1, tio.UniformSampler(4)))


def test_a_volume_with_three_slices_is_not_taken_for_colours(tmp_path):
    warnings.filterwarnings("ignore", "Error loading image with SimpleITK")
    nib.save(nib.MGHImage(IMAGE[:, :, :3], np.eye(4)), tmp_path / "a.mgz")
    subject = tio.Subject(image=tio.ScalarImage(tmp_path / "a.mgz"))
    (patch,) = Queue([subject], 1, 1, tio.UniformSampler((*SHAPE[:2], 3)))
    assert np.array_equal(patch.image.numpy(), IMAGE[None, :, :, :3])


def test_images_that_the_transform_loads_are_judged_too(tmp_path):
    steps = tio.Compose([lambda subject: subject, tio.RemapLabels({1: -1}), tio.Pad(1)])
    dataset = tio.SubjectsDataset([subject_of(tmp_path, label=LABEL.astype(np.uint8))], steps, load_getitem=False)
    (patch,) = Queue(dataset, 1, 1, tio.UniformSampler([size + 2 for size in SHAPE]))
    assert (patch.label.data == -1).sum() == (LABEL == 1).sum() > 0
