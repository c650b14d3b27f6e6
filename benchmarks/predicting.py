"""Whole volumes from a network that costs one copy: python -m benchmarks.predicting [CASE ...]"""

import re
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch
import torchio as tio
from monai.data import MetaTensor
from monai.inferers import sliding_window_inference
from monai.transforms import Invertd, Spacingd

import patchq

WINDOW = 96
Network = Callable[[torch.Tensor], torch.Tensor]


class Case(NamedTuple):
    contestants: tuple[str, ...]
    classes: int = 16
    length: int = 576
    spacing: int | None = None
    """What the scan of 1 mm is resampled to for the network. That is timed too."""
    allocates: bool = False
    """The network's result is new memory each time, whose page faults cost several copies more."""
    output: str = "labels"
    models: int = 1


CASES = {
    "predict": Case(("patchq", "MONAI") * 3 + ("tio.GridAggregator",)),
    "regions": Case(("patchq", "MONAI") * 3, output="regions"),
    "ensemble": Case(("patchq",), models=5),
    "allocating": Case(("patchq", "MONAI"), allocates=True),
    "resampled": Case(("patchq", "MONAI"), spacing=2),
    "long": Case(("patchq",), length=4 * 576),
    "100-classes": Case(("patchq", "MONAI"), classes=100),
}


def with_patchq(network: Network, volume: torch.Tensor, case: Case) -> torch.Tensor:
    subject = tio.Subject(image=tio.ScalarImage(tensor=volume))
    dataset = tio.SubjectsDataset([subject], tio.Resample(case.spacing) if case.spacing else None)
    ((_, labels),) = patchq.predict([network] * case.models, dataset, WINDOW, output=case.output, progress=False)
    return labels.data


def with_monai(network: Network, volume: torch.Tensor, case: Case) -> torch.Tensor:
    """In float32, which is faster than its default for resampling. `max` is faster than `argmax`."""
    if spacing := case.spacing:
        resample = Spacingd("image", float(spacing), dtype=torch.float32)
        volume = resample({"image": MetaTensor(volume)})["image"]
    plain = volume.as_subclass(torch.Tensor)[None]
    logits = sliding_window_inference(plain, WINDOW, 1, network, overlap=0.5, mode="gaussian")[0]
    if spacing:
        invert = Invertd("logits", resample, "image", nearest_interp=False)
        logits = invert({"image": volume, "logits": MetaTensor(logits)})["logits"].as_tensor()
    return (logits > 0).view(torch.uint8) if case.output == "regions" else logits.max(0, True).indices.byte()


def with_torchio(network: Network, volume: torch.Tensor, case: Case) -> torch.Tensor:
    grid = tio.GridSampler(tio.Subject(image=tio.ScalarImage(tensor=volume)), WINDOW, WINDOW // 2)
    aggregator = tio.GridAggregator(grid, overlap_mode="hann")
    for batch in tio.SubjectsLoader(grid):
        aggregator.add_batch(network(batch["image"][tio.DATA]), batch[tio.LOCATION])
    return aggregator.get_output_tensor().max(0, True).indices.byte()


CONTESTANTS = {"patchq": with_patchq, "MONAI": with_monai, "tio.GridAggregator": with_torchio}


def resident_mib(field: str) -> float:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


@torch.no_grad()
def trial(case: Case, contestant: str) -> str:
    """The network's label is the last class wherever a voxel is above 0, so each answer can be checked."""
    i, j, k = (torch.sin(torch.arange(length) / 60) for length in (240, 240, case.length))
    volume = (i[:, None, None] * j[:, None] * k)[None].sub_(0.1)
    slopes = torch.arange(float(case.classes)).view(1, -1, 1, 1, 1)
    out = None if case.allocates else torch.empty(1, case.classes, WINDOW, WINDOW, WINDOW)

    def network(images: torch.Tensor) -> torch.Tensor:
        return torch.mul(images, slopes, out=out)

    run = CONTESTANTS[contestant]
    run(network, volume[:, :WINDOW, :WINDOW, :WINDOW].clone(), case)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before, began = resident_mib("VmRSS"), time.perf_counter()
    labels = run(network, volume, case)
    seconds, mib = time.perf_counter() - began, resident_mib("VmHWM") - before
    last = 1 if case.output == "regions" else case.classes - 1
    if (right := (labels[-1] == last * (volume[0] > 0).byte()).float().mean()) < 0.98:
        raise SystemExit(f"Only {right:.1%} of {contestant}'s labels are right.")
    return f"{contestant} | {seconds:.2f} | {mib:.0f} | {labels.nbytes >> 20}"


if __name__ == "__main__":
    if sys.argv[1:2] == ["--trial"]:
        print(trial(CASES[sys.argv[2]], sys.argv[3]))
    else:
        for name in sys.argv[1:] or CASES:
            print(f"\n{name}\ncontestant | s | peak MiB beyond the input | of which the result", flush=True)
            for who in CASES[name].contestants:
                subprocess.run([sys.executable, "-m", "benchmarks.predicting", "--trial", name, who], check=True)
