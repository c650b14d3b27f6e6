"""`Predictor`, `patchq predict` and the final validation give nnU-Net's own labels."""

import json
import os
import pickle
import shutil
from pathlib import Path

import blosc2
import nibabel as nib
import numpy as np
import pytest
import SimpleITK as sitk
import tifffile
from helpers import needs_cuda
from models import REGIONS, assert_same_labels, assert_same_nifti, by_nnunet, planned, saved, scan, trained, with_plans
from PIL import Image
from scipy.spatial.transform import Rotation
from stock import folders, nnUNetTrainer
from torchrun import warm_job
from typer.testing import CliRunner

import patchq
from patchq.cli import app
from patchq.nnunet import Predictor
from patchq.nnunet.trainer import nnUNetTrainerPatchq
from patchq.prediction import one_scan

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("one_thread")]

FINER = (0.7, 0.8, 1.3)


@pytest.fixture(scope="module", autouse=True)
def _no_workers():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("nnUNet_n_proc_DA", "0")
        yield


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = planned(tmp_path_factory.mktemp("labels"))
    folders.configure(root, "coarse", parent="3d", spacing=[1.4] * 3, next_stage="fine", preprocessed=True)
    folders.configure(root, "fine", parent="3d", previous_stage="coarse")
    return root


@pytest.fixture(scope="module")
def model(root):
    return trained(root, "3d", folds=(0, 1))


@pytest.fixture(scope="module")
def slices(root):
    return trained(root, "slices", steps=80)


@pytest.fixture(scope="module")
def cascade(root):
    folders.with_labels_as_previous_stage(root, "fine", nnUNetTrainerPatchq)
    return trained(root, "coarse"), trained(root, "fine")


@pytest.fixture(scope="module")
def regions(tmp_path_factory):
    root = planned(tmp_path_factory.mktemp("regions"), **REGIONS)
    return root, trained(root, "3d")


def new_case(folder, shape=(33, 29, 19), spacing=FINER, name="new", turn=None, seed=7):
    image, _, affine = scan(seed, shape, spacing)
    affine[:3] = (np.eye(3) if turn is None else turn) @ affine[:3] + [[0, 0, 0, 5.5]]
    return saved(folder, name, image, affine)


def compare(model, files, folder, **options):
    Predictor(model, device="cpu", **options).predict_files([files], [folder / "ours.nii.gz"])
    assert_same_nifti(folder / "ours.nii.gz", by_nnunet(model, files, folder / "theirs", **options))


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize(
    ("shape", "spacing"),
    [((33, 29, 19), FINER), ((30, 28, 7), (0.9, 0.8, 4)), ((12, 26, 22), (1, 1, 1))],
    ids=["resampled", "thick slices", "padded"],
)
def test_a_3d_model_gives_nnunets_file(model, shape, spacing, is_compiled, tmp_path, monkeypatch):
    monkeypatch.setattr(one_scan, "_WORTH_COMPILING", 0 if is_compiled else 1 << 60)
    compare(model, new_case(tmp_path, shape, spacing), tmp_path, **{"mirror": False} if is_compiled else {"folds": [1]})


def test_a_2d_model_gives_nnunets_file(slices, tmp_path):
    compare(slices, new_case(tmp_path), tmp_path)


def test_a_model_of_regions_gives_nnunets_file(regions, tmp_path):
    compare(regions[1], new_case(tmp_path), tmp_path, mirror=False)


def test_a_cascade_runs_both_stages(cascade, tmp_path):
    files = new_case(tmp_path)
    Predictor(cascade[1], mirror=False, device="cpu").predict_files([files], [tmp_path / "ours.nii.gz"])
    first = by_nnunet(cascade[0], files, tmp_path / "first/new", mirror=False)
    assert_same_nifti(tmp_path / "ours.nii.gz", by_nnunet(cascade[1], files, tmp_path / "theirs", first.parent, False))
    with pytest.raises(patchq.ArgumentError, match=r"needs the model of its coarse stage. Put that in .*Mine__coarse"):
        Predictor(shutil.copytree(cascade[1], tmp_path / "Mine__fine"))


@pytest.mark.parametrize("reader", ["SimpleITKIO", "NibabelIO", "SimpleITKIOWithReorient", "NibabelIOWithReorient"])
def test_each_reader_gives_its_own_axes_and_header(model, reader, tmp_path):
    model = with_plans(
        model, tmp_path / "model", image_reader_writer=reader, transpose_forward=[1, 2, 0], transpose_backward=[2, 0, 1]
    )
    turn = Rotation.from_euler("xz", [100, 170], degrees=True).as_matrix()
    compare(model, new_case(tmp_path, turn=turn), tmp_path, mirror=False, folds=[0])


def with_format(model, folder, reader, ending):
    description = json.loads(
        (model := with_plans(model, folder, image_reader_writer=reader)).joinpath("dataset.json").read_text()
    )
    (model / "dataset.json").write_text(json.dumps(description | {"file_ending": ending}))
    return model


@pytest.mark.parametrize("ending", [".nrrd", ".tif", ".png"])
def test_other_formats_come_back_in_their_own_format(model, slices, ending, tmp_path):
    reader = {".nrrd": "SimpleITKIO", ".tif": "Tiff3DIO", ".png": "NaturalImage2DIO"}[ending]
    model, files = with_format(slices if ending == ".png" else model, tmp_path / "model", reader, ending), []
    for file in new_case(tmp_path):
        voxels = sitk.GetArrayFromImage(image := sitk.ReadImage(file))
        files.append(file := tmp_path / file.name.replace(".nii.gz", ending))
        if ending == ".nrrd":
            sitk.WriteImage(image, file)
        elif ending == ".tif":
            tifffile.imwrite(file, voxels)
            (tmp_path / "new.json").write_text(json.dumps({"spacing": FINER[::-1]}))
        else:
            Image.fromarray(voxels[8].clip(0).astype(np.uint16)).save(file)
    Predictor(model, mirror=False, device="cpu").predict_files([files], [ours := tmp_path / f"ours{ending}"])
    both = [sitk.ReadImage(one) for one in (ours, by_nnunet(model, files, tmp_path / "theirs", mirror=False))]
    assert_same_labels(*map(sitk.GetArrayFromImage, both))
    assert len({(one.GetSpacing(), one.GetOrigin(), one.GetDirection()) for one in both}) == 1
    if ending == ".tif":
        assert json.loads(ours.with_suffix(".json").read_text())["spacing"] == pytest.approx(FINER[::-1])
        (tmp_path / "new.json").unlink()
        thick = with_plans(model, tmp_path / "thick", original_median_spacing_after_transp=[2, 1, 1])
        with pytest.raises(patchq.SubjectError, match=r"states no spacing.*new\.json"):
            Predictor(thick).predict_files([files], [ours])


def test_a_format_that_the_reader_lacks_gets_the_same_labels(model, tmp_path):
    outputs = [tmp_path / "a.nii.gz", tmp_path / "new/b.mgz"]
    Predictor(model, mirror=False).predict_files([new_case(tmp_path)] * 2, outputs)
    one, other = map(nib.load, outputs)
    assert np.array_equal(one.dataobj, other.dataobj) and np.allclose(one.affine, other.affine, atol=1e-4)


def test_a_saved_postprocessing_is_applied(model, tmp_path):
    from nnunetv2.postprocessing import remove_connected_components as theirs

    image = np.concatenate([scan(seed, (20, 22, 14 + seed))[0] for seed in (1, 8)], axis=3)
    files, model = saved(tmp_path, "two", image, np.eye(4)), shutil.copytree(model, tmp_path / "model")
    Predictor(model, mirror=False).predict_files([files], [tmp_path / "plain.nii.gz"])
    steps = (
        [theirs.remove_all_but_largest_component_from_segmentation] * 3,
        [{"labels_or_regions": one} for one in (1, (2, 3), [1, (2, 9)])],
    )
    (model / "crossval_results_folds_0_1").mkdir()
    (model / "crossval_results_folds_0_1/postprocessing.pkl").write_bytes(pickle.dumps(steps))
    Predictor(model, mirror=False).predict_files([files], [tmp_path / "cleaned.nii.gz"])
    plain, cleaned = (np.asarray(nib.load(tmp_path / f"{name}.nii.gz").dataobj) for name in ("plain", "cleaned"))
    assert np.array_equal(cleaned, theirs.apply_postprocessing(plain, *steps)) and (cleaned != plain).sum() > 20


@needs_cuda
def test_a_gpu_gives_the_labels_of_the_cpu(model, tmp_path):
    for device in ("cpu", "cuda"):
        Predictor(model, device=device).predict_files([new_case(tmp_path)], [tmp_path / f"{device}.nii.gz"])
    assert_same_nifti(tmp_path / "cuda.nii.gz", tmp_path / "cpu.nii.gz")


def arguments(model, folder, *others):
    return ["predict", "-m", str(model), "-i", str(folder / "in"), "-o", str(folder / "out"), "--disable-tta", *others]


def test_a_bad_scan_is_named_and_stops_no_other(model, tmp_path):
    cases = {name: new_case(tmp_path / "in", (16, 16, 14), name=name, seed=ord(name)) for name in "abcdefg"}
    cases["b"][1].write_bytes(cases["b"][1].read_bytes()[:-200])
    cases["c"][0].unlink()
    cases["d"][1].unlink()
    saved(tmp_path / "in", "e", np.ones((1, 5, 5, 5), "f"), np.eye(4))
    (tmp_path / "out/f.nii.gz").mkdir(parents=True)
    done = CliRunner().invoke(app, arguments(model, tmp_path, "-f", "0", "1"))
    assert done.exit_code == 2 and "5 of 7 cases failed" in done.output
    for cause in (
        "b_0001.nii.gz is ",
        "c_0000.nii.gz does not exist",
        "has 1 channels",
        "e_0000.nii.gz",
        "out/f.nii.gz",
    ):
        assert cause in done.output
    assert sorted(os.listdir(tmp_path / "out")) == ["a.nii.gz", "f.nii.gz", "g.nii.gz"]
    pickled = pickle.dumps(Predictor(model, mirror=False))
    assert b"patchq.nnunet." not in pickled
    pickle.loads(pickled).predict_files([cases["g"]], [tmp_path / "alone.nii.gz"])
    assert (tmp_path / "out/g.nii.gz").read_bytes() == (tmp_path / "alone.nii.gz").read_bytes()


def test_a_result_that_is_cut_short_never_takes_the_place_of_a_whole_one(model, tmp_path):
    resource = pytest.importorskip("resource")
    predictor, files, before = (
        Predictor(model, mirror=False),
        new_case(tmp_path / "in"),
        resource.getrlimit(resource.RLIMIT_FSIZE),
    )
    (output := tmp_path / "labels.nii").write_text("older")
    resource.setrlimit(resource.RLIMIT_FSIZE, (5000, before[1]))
    try:
        with pytest.raises(patchq.SubjectError, match=r"new_0000\.nii\.gz.*labels\.nii"):
            predictor.predict_files([files], [output])
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert output.read_text() == "older" and sorted(os.listdir(tmp_path)) == ["in", "labels.nii"]


def test_continue_skips_the_results_that_exist(model, tmp_path):
    for name in ("a", "b"):
        new_case(tmp_path / "in", (16, 16, 14), name=name)
    (tmp_path / "out").mkdir()
    (tmp_path / "out/a.nii.gz").write_text("kept")
    assert CliRunner().invoke(app, arguments(model, tmp_path, "--continue")).exit_code == 0
    assert (tmp_path / "out/a.nii.gz").read_text() == "kept"
    assert CliRunner().invoke(app, arguments(model, tmp_path)).exit_code == 0
    assert (tmp_path / "out/a.nii.gz").read_bytes() == (tmp_path / "out/b.nii.gz").read_bytes()


def test_ranks_share_the_cases_and_a_failure_waits_for_the_others(model, tmp_path):
    for name in "abcd":
        new_case(tmp_path / "in", (16, 16, 14), name=name)
    (tmp_path / "in/a_0001.nii.gz").write_text("nothing")
    warm_job(2, Path(__file__).parents[1] / "jobs/nnunet_predicting.py", tmp_path, model)
    first, second = (json.loads((tmp_path / f"rank{rank}.jsonl").read_text()) for rank in (0, 1))
    assert first["saved"] == ["c.nii.gz"] and second["saved"] == ["b.nii.gz", "d.nii.gz"]
    assert "1 of 2 cases failed" in first["errors"][0] and first["found"] == ["b.nii.gz", "c.nii.gz", "d.nii.gz"]
    assert all("different cases" in one["errors"][-1] for one in (first, second))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"folds": [0, 3]}, r"no fold_3/checkpoint_final.pth. It has \['fold_0/checkpoint_final.pth'"),
        ({"checkpoint": "best.pth"}, r"no fold_\*/best.pth"),
        ({"folds": ["../x"]}, "folds must be numbers"),
        ({"device": "abacus"}, "The device 'abacus' cannot be used"),
    ],
)
def test_wrong_arguments_are_refused(model, options, message):
    with pytest.raises(patchq.ArgumentError, match=message):
        Predictor(model, **options)


def test_a_damaged_or_unusual_model_is_refused(model, tmp_path):
    with pytest.raises(patchq.ArgumentError, match=r"has no plans\.json"):
        Predictor(model / "fold_0")
    with pytest.raises(patchq.ArgumentError, match=r"resampling_fn_probabilities is 'own'.*nnUNetv2_predict"):
        Predictor(with_plans(model, tmp_path / "own", "3d", resampling_fn_probabilities="own"))
    later = {"is_seg": True, "order": 1, "order_z": 0, "force_separate_z": None, "seg_tiebreak": "nearest"}
    Predictor(copy := with_plans(model, tmp_path / "later", "3d", resampling_fn_seg_kwargs=later))
    os.truncate(copy / "fold_1/checkpoint_final.pth", 1000)
    with pytest.raises(patchq.ArgumentError, match=r"fold_1.checkpoint_final.pth is not a whole checkpoint"):
        Predictor(copy)


@pytest.mark.parametrize(
    ("inputs", "outputs", "message"),
    [
        ("a.nii", ["b.nii"], "inputs must be a list"),
        ([["a.nii"], []], ["b.nii", "c.nii"], "1 cases with files, and 2 outputs"),
        ([["a.nii"]], ["./a.nii"], "would overwrite a scan"),
        ([["a.nii"], ["b.nii"]], ["c.nii", "c.nii"], "or another result"),
        ([["a.nii"]], ["b"], "has no ending"),
    ],
)
def test_wrong_lists_are_refused_at_once(model, inputs, outputs, message):
    with pytest.raises(patchq.ArgumentError, match=message):
        Predictor(model).predict_files(inputs, outputs)


def validated(kind, root, configuration, model, saves_probabilities):
    if configuration == "fine":
        folders.with_labels_as_previous_stage(root, "fine", kind)
    trainer = folders.trainer_for(kind, root, configuration)
    trainer.load_checkpoint(str(model / "fold_0/checkpoint_final.pth"))
    trainer.inference_allowed_mirroring_axes, trainer.do_split = (1,), lambda: ([], ["case01", "case03"])
    with folders.on_threads():
        trainer.perform_actual_validation(saves_probabilities)
    return Path(trainer.output_folder, "validation")


@pytest.mark.parametrize("configuration", ["coarse", "fine", "slices", "regions"])
def test_the_final_validation_writes_nnunets_files(root, cascade, slices, regions, configuration):
    models = {"coarse": cascade[0], "fine": cascade[1], "slices": slices, "regions": regions[1]}
    where = (regions[0], "3d") if configuration == "regions" else (root, configuration)
    saves_probabilities = configuration in ("slices", "regions")
    ours, theirs = (
        validated(kind, *where, models[configuration], saves_probabilities)
        for kind in (nnUNetTrainerPatchq, nnUNetTrainer)
    )
    assert sorted(os.listdir(ours)) == sorted(os.listdir(theirs))
    assert_same_nifti(ours / "case03.nii.gz", theirs / "case03.nii.gz")
    own, other = (json.loads((one / "summary.json").read_text()) for one in (ours, theirs))
    assert own["mean"].keys() == other["mean"].keys() and len(own["metric_per_case"]) == 2
    assert own["foreground_mean"]["Dice"] == pytest.approx(other["foreground_mean"]["Dice"], abs=0.005)
    if saves_probabilities:
        own, other = (np.load(one / "case03.npz")["probabilities"] for one in (ours, theirs))
        assert own.shape == other.shape and np.abs(own - other).mean() < 1e-3
    if configuration == "coarse":
        own, other = (
            blosc2.open(str(one.parents[1] / "predicted_next_stage/fine/case03.b2nd")) for one in (ours, theirs)
        )
        assert_same_labels(own[:], other[:])
        assert (own.chunks, own.blocks) == (other.chunks, other.blocks)
