"""`ForegroundSampler`'s class weights, ignored classes and padding, on every path that a patch can take."""

import warnings

import numpy as np
import pytest
import torch
import torchio as tio
from centres import assert_follows, lesions, starts
from helpers import frozen, make_queue, make_subjects, stream
from matplotlib import pyplot

from patchq import ArgumentError, ForegroundSampler, SubjectError, SubjectsLoader

VALUES = (0, 1, 7, 300)


class Subclass(ForegroundSampler):
    pass


@pytest.mark.parametrize("form", ["classes", "float", "one-hot", "direct"])
@pytest.mark.parametrize(
    ("weights", "ignored", "shares"),
    [
        ({7: 3, 9: 50}, [], {1: 0.2, 7: 0.6, 300: 0.2}),
        ({}, [300], {1: 0.5, 7: 0.5}),
        ({1: 0.25, 7: 100}, [7], {1: 0.2, 300: 0.8}),
        ({1: 0}, [7, 300], {}),
    ],
)
@pytest.mark.slow
def test_classes_are_drawn_by_weight_among_those_present(form, weights, ignored, shares):
    label, size = lesions(), np.array([4, 3, 2])
    room = np.array(label.shape[1:]) - size
    expected = np.full(room + 1, (1 - 0.8 * sum(shares.values())) / np.prod(room + 1))
    for value, share in shares.items():
        for centre in (centres := np.argwhere(label[0] == value)):
            expected[tuple(np.clip(centre - size // 2, 0, room))] += 0.8 * share / len(centres)
    if form == "one-hot":
        label, channels = np.concatenate([label == value for value in VALUES]), (*VALUES, 9)
        weights, ignored = {channels.index(k): w for k, w in weights.items()}, map(channels.index, ignored)
    subject = tio.Subject(label=tio.LabelMap(tensor=label.astype(np.float32 if form == "float" else np.int16)))
    sampler = ForegroundSampler(size.tolist(), foreground=0.8, class_weights=weights, ignore=ignored)
    if form == "direct":
        assert_follows(np.array([patch["location"][:3].tolist() for patch in sampler(subject, 6000)]), expected)
    else:
        assert_follows(starts(subject, sampler, 6000), expected)


def test_samplers_share_a_cached_index_and_keep_their_own_weights(tmp_path, workers):
    subjects, streams = make_subjects(2, tmp_path), []
    for options in ({}, {"ignore": 1}, {"ignore": np.array([2])}, {"class_weights": {np.uint8(2): torch.tensor(9.0)}}):
        sampler = ForegroundSampler(1, foreground=1, **options)
        patches = list(make_queue(subjects, 4, 12, sampler, cache_dir=tmp_path / "cache", num_workers=workers))
        assert stream(patches) == stream(make_queue(subjects, 4, 12, sampler))
        streams.append([int(patch.label.data) for patch in patches])
    assert [set(labels) for labels in streams[:3]] == [{1, 2}, {2}, {1}] and streams[3].count(2) > streams[0].count(2)


def small_ct(folder=None):
    image = torch.randint(-900, 900, (2, 40, 40, 5), dtype=torch.int16)
    image[1] += 2000
    label = torch.randint(1, 3, (1, 40, 40, 5), dtype=torch.uint8)
    subject = tio.Subject(image=tio.ScalarImage(tensor=image), label=tio.LabelMap(tensor=label))
    if folder is not None:
        for name, kept in subject.get_images_dict(intensity_only=False).items():
            kept.save(folder / f"{name}.nii.gz")
        subject = tio.Subject(
            image=tio.ScalarImage(folder / "image.nii.gz"), label=tio.LabelMap(folder / "label.nii.gz")
        )
    return subject, image, label


FLIPS = tio.Compose([tio.Flip(0), tio.Flip(0)])
PATHS = {
    "plain": {},
    "cached": {"cache_dir": "cache"},
    "deferred": {"transform": tio.Compose([tio.RandomFlip(0, flip_probability=1)] * 2)},
    "patch transform": {"patch_transform": FLIPS},
    "subclass": {},
}


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("value", [-1024, "minimum"])
def test_images_are_padded_with_the_value_and_labels_with_0(tmp_path, monkeypatch, workers, path, value):
    monkeypatch.chdir(tmp_path)
    subject, image, label = small_ct(tmp_path)
    fill = image.amin(dim=(1, 2, 3), keepdim=True) if value == "minimum" else value
    wanted = {"image": torch.zeros(2, 40, 40, 32, dtype=torch.int16) + fill, "label": torch.zeros(1, 40, 40, 32)}
    wanted["image"][..., 13:18], wanted["label"][..., 13:18] = image, label
    sampler = (Subclass if path == "subclass" else ForegroundSampler)(32, pad_value=value)
    queue = make_queue([subject], 4, 4, sampler, num_workers=workers, **PATHS[path])
    rows = [(b["location"][0], {name: b[name]["data"][0] for name in wanted}) for b in SubjectsLoader(queue)]
    rows += [(patch["location"], {name: patch[name].data for name in wanted}) for patch in queue]
    assert len(rows) == 8
    for (i, j, k, *_), data in rows:
        assert k == -13
        for name, whole in wanted.items():
            assert torch.equal(data[name].float(), whole[:, i : i + 32, j : j + 32].float())


def test_a_fused_warp_reads_the_padded_volume():
    subject, *_ = small_ct()
    shift = tio.Affine(1, 0, (0, 0, 2), default_pad_value=7)
    sampler = ForegroundSampler((40, 40, 12), pad_value=-1024)
    (plain,), (moved,) = (make_queue([subject], 1, 1, sampler, patch_transform=step) for step in (None, shift))
    expected = shift(plain)
    assert (moved.image.data == -1024).any() and torch.allclose(moved.image.data, expected.image.data, atol=1e-2)
    assert torch.equal(moved.label.data, expected.label.data)


def test_the_history_of_a_padded_patch_replays_and_inverts():
    (subject,) = make_subjects(1)
    (patch,) = make_queue([subject], 1, 1, ForegroundSampler((4, 12, 15), pad_value=-5))
    replayed, inverted = patch.get_composed_history()(subject), patch.apply_inverse_transform()
    for name in ("image", "label"):
        assert frozen(replayed[name].data) == frozen(patch[name].data)
        assert np.allclose(replayed[name].affine, patch[name].affine)
        assert inverted[name].shape == subject[name].shape and np.allclose(inverted[name].affine, subject[name].affine)


@pytest.mark.parametrize("dtype", [torch.float32, torch.int16])
def test_a_history_replays_and_inverts_the_padding_with_each_channels_minimum(dtype, workers):
    ramp = torch.arange(64).view(1, 4, 4, 4)
    images = {"one": torch.cat([ramp - 1000, ramp + 2, ramp]), "two": ramp + 5, "three": ramp}
    subject = tio.Subject({name: tio.ScalarImage(tensor=data.to(dtype)) for name, data in images.items()})
    sampler = ForegroundSampler((6, 7, 4), foreground=0, pad_value="minimum")
    patch = make_queue([subject], sampler=sampler, num_workers=workers)[0]
    replayed, inverted = patch.get_composed_history()(subject), patch.apply_inverse_transform()
    assert [patch[name].data[:, 0, 0, 0].tolist() for name in images] == [[-1000, 2, 0], [5], [0]]
    for name in images:
        assert frozen(replayed[name].data) == frozen(patch[name].data)
        assert frozen(inverted[name].data) == frozen(subject[name].data)


def test_without_foreground_a_subject_needs_no_label_and_patches_lie_as_with_one():
    labelled = make_subjects(3)
    bare = [tio.Subject(image=subject.image) for subject in labelled]
    places = [
        [
            patch["location"].tolist()
            for patch in make_queue(subjects, sampler=ForegroundSampler((4, 4, 14), foreground=n))
        ]
        for subjects, n in [(bare, 0), (labelled, 1e-12)]
    ]
    assert places[0] == places[1] and make_queue(bare, sampler=ForegroundSampler(16, foreground=0)).check().ok
    assert next(ForegroundSampler(16, foreground=0)(bare[0])).spatial_shape == (16, 16, 16)


def test_the_minimum_passes_over_nans():
    (subject,) = make_subjects(1)
    subject.image.data[0, 0, 0, :2] = torch.nan
    assert next(ForegroundSampler(16, pad_value="minimum")(subject)).image.data[0, 0, 0, 0] == 2


@pytest.mark.parametrize("cached", [False, True])
@pytest.mark.parametrize("value", [0.5, 40_000])
def test_a_pad_value_that_an_image_cannot_hold_is_refused(tmp_path, workers, value, cached):
    subjects, sampler = [small_ct(tmp_path)[0]], ForegroundSampler(8, pad_value=value)
    options = {"num_workers": workers, "cache_dir": tmp_path / "cache" if cached else None}
    with pytest.raises(SubjectError, match=f"image.nii.gz.*'image' is int16, which cannot hold pad_value={value}"):
        list(make_queue(subjects, 4, 2, sampler, **options))
    with pytest.warns(UserWarning, match="Skipping"):
        patches = list(make_queue([*subjects, *make_subjects(1)], 4, 2, sampler, on_error="skip", **options))
    assert [patch["index"] for patch in patches] == [0] * 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"class_weights": [1, 2]}, "must map label values"),
        ({"class_weights": {"liver": 2}}, "names the class 'liver'"),
        ({"class_weights": {1: -1}}, "class 1 the weight -1"),
        ({"class_weights": {1: float("nan")}}, "class 1 the weight nan"),
        ({"ignore": "255"}, "names the class '255'"),
        ({"ignore": [1.5]}, "names the class 1.5"),
        ({"pad_value": "mean"}, 'number or "minimum"'),
        ({"pad_value": None}, 'number or "minimum"'),
    ],
)
def test_bad_arguments_are_refused_at_once(options, message):
    with pytest.raises(ArgumentError, match=message):
        ForegroundSampler(4, **options)


def two_labels():
    subjects = make_subjects(3)
    for subject in subjects:
        subject.add_image(tio.LabelMap(tensor=5 * (subject.label.data == 2), affine=subject.label.affine), "_$tumour$")
    return subjects


def said(action):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        action()
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


def test_it_says_once_that_a_weight_for_the_background_has_no_effect(workers):
    sampler = ForegroundSampler(4, class_weights={0: 1, 2: 3})
    (message,) = said(lambda: stream(make_queue(two_labels(), sampler=sampler, num_workers=workers), 2))
    assert "0, which is the background" in message
    assert said(lambda: [next(sampler(subject)) for subject in two_labels()]) == [message]


@pytest.mark.parametrize("kind", [ForegroundSampler, Subclass, tio.LabelSampler])
def test_plot_overlays_the_label_that_the_sampler_follows_with_a_legend(kind):
    queue = make_queue(
        two_labels(), sampler=kind(5, "_$tumour$", **({} if kind is tio.LabelSampler else {"foreground": 1}))
    )
    figure = queue.plot(3)
    figure.canvas.draw()
    pyplot.close()
    (legend,) = figure.legends
    assert [(text.get_text(), text.get_parse_math()) for text in legend.texts] == [
        ("_$tumour$ 5", False),
        ("patch", False),
    ]
    for patch, axes in zip(queue, figure.axes[:3], strict=False):
        overlay, inside = axes.images[1].get_array(), patch["_$tumour$"].numpy()[0, :, :, 2].T > 0
        assert inside.any() and np.array_equal(overlay[..., 3] > 0, inside)
        assert np.allclose(overlay[inside][:, :3], legend.legend_handles[0].get_facecolor()[:3])


@pytest.mark.parametrize("foreground", [0, 1])
def test_labels_are_padded_with_pad_label(foreground, workers, folder):
    subject = make_subjects(1)[0]
    sampler = ForegroundSampler((16, 11, 10), foreground=foreground, pad_value=-1, pad_label=255)
    expected = np.pad(subject.label.numpy(), [(0, 0), (2, 2), (0, 0), (0, 0)], constant_values=255)
    queue = make_queue([subject], sampler=sampler, num_workers=workers, cache_dir=folder)
    for patch in (queue[0], next(sampler(subject))):
        assert np.array_equal(patch.label.numpy(), expected) and patch.image.data.min() == -1
        assert np.array_equal(patch.get_composed_history()(subject).label.numpy(), expected)
    with pytest.raises(SubjectError, match="cannot hold pad_label=-1"):
        make_queue([subject], sampler=ForegroundSampler(16, pad_label=-1))[0]
    with pytest.raises(ArgumentError, match="pad_label"):
        ForegroundSampler(16, pad_label=0.5)
