"""Draw the pictures of the README and the docs from the sample subjects."""

from pathlib import Path

import torchio as tio
from matplotlib import pyplot
from matplotlib.patches import Rectangle

from patchq import ForegroundSampler, Queue, load_subjects

HERE = Path(__file__).parent
SUBJECTS = load_subjects(HERE.parent.parent / "data_samples")
START, SIZE = (10, 38, 16), 28


class FixedPlace(tio.UniformSampler):
    def extract_patch(self, subject, index_ini):
        return super().extract_patch(subject, START)


def main() -> None:
    augment = tio.Compose([tio.RandomFlip(), tio.RandomAffine(degrees=20)])
    queue = Queue(SUBJECTS, 32, 2, ForegroundSampler(32, foreground=0.8), seed=1, patch_transform=augment)
    queue.plot().savefig(HERE / "patches.png", dpi=75)

    rotate, subject = tio.Affine(1, (0, 0, 30), 0, default_pad_value=0), SUBJECTS[0]

    def patch(transform=None, **options):
        return Queue(tio.SubjectsDataset([subject], transform), 1, 1, FixedPlace(SIZE), **options)[0]

    panels = {
        "the volume": subject,
        "the plain patch": patch(),
        "transform:\nabout the volume's centre": patch(rotate),
        "patch_transform:\nabout the patch's centre": patch(patch_transform=rotate),
        "TorchIO on the patch:\npadded corners": rotate(patch()),
    }
    figure, row = pyplot.subplots(1, len(panels), figsize=(12, 2.9), layout="constrained")
    for axes, (title, shown) in zip(row, panels.items(), strict=True):
        plane = SIZE // 2 + START[2] * (shown is subject)
        axes.imshow(shown.image.data[0, :, :, plane].T, cmap="gray", origin="lower", vmin=0, vmax=255)
        axes.set_title(title, fontsize=11)
        axes.set_axis_off()
    row[0].add_patch(Rectangle((START[0] - 0.5, START[1] - 0.5), SIZE, SIZE, fill=False, color="gold"))
    figure.savefig(HERE / "augmentation.png", dpi=75)


if __name__ == "__main__":
    main()
