"""Train a mean teacher on a few labelled scans and many unlabelled ones, on every rank of a torchrun job.

torchrun --nproc-per-node 2 examples/train_mean_teacher.py [--checkpoint FILE]

The student learns from the labels, and from agreeing with the teacher on the unlabelled patches. The teacher's weights
are a running average of the student's (Tarvainen and Valpola, 2017).
"""

import argparse
import copy
from pathlib import Path

import torch
import torch.distributed as dist
import torchio as tio
from torch.nn.parallel import DistributedDataParallel
from train_ddp import PREPROCESS, SAMPLES, count_classes, join_the_job, save, say, validate
from unet import UNet, dice_and_cross_entropy

from patchq import ForegroundSampler, MixedLoader, Queue, load_subjects

TWO_VIEWS = tio.Compose(
    [
        tio.RandomFlip("LR"),
        tio.RandomNoise(std=0.1, keep={"image": "strong"}, include=["image"]),
        tio.RandomNoise(std=0.3, include=["strong"]),
    ]
)
"""Both views have the same flip, so that their predictions can be compared voxel by voxel."""


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=SAMPLES, help="a Decathlon or nnU-Net folder, or a table")
    parser.add_argument("--labelled", type=int, default=2, help="the subjects whose labels are used")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--steps", type=int, help="in an epoch; by default enough for the unlabelled patches")
    parser.add_argument("--patch-size", type=int, default=24, help="a multiple of 4")
    parser.add_argument("--cache-dir", type=Path, default=Path("patchq-cache"))
    parser.add_argument("--checkpoint", type=Path, help="saved as training goes, and resumed from if it exists")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.set_defaults(preprocess=PREPROCESS, predict=None)
    return parser.parse_args()


def make_loader(subjects: list[tio.Subject], args: argparse.Namespace, device: torch.device) -> MixedLoader:
    def queue_of(own: list[tio.Subject], sampler: tio.data.PatchSampler, augment: tio.Transform) -> Queue:
        work = {"num_workers": 1, "cache_dir": args.cache_dir, "patch_transform": augment}
        return Queue(tio.SubjectsDataset(own, PREPROCESS), 32, 15, sampler, shard=True, **work)

    unlabelled = [tio.Subject(image=subject["image"]) for subject in subjects[args.labelled :]]
    queues = {
        "labelled": queue_of(subjects[: args.labelled], ForegroundSampler(args.patch_size), tio.RandomFlip("LR")),
        "unlabelled": queue_of(unlabelled, tio.UniformSampler(args.patch_size), TWO_VIEWS),
    }
    return MixedLoader(queues, {"labelled": 4, "unlabelled": 3}, steps=args.steps, device=device)


def loss_of(student: torch.nn.Module, teacher: UNet, step: dict, consistency: float) -> torch.Tensor:
    labelled, unlabelled = step["labelled"], step["unlabelled"]
    with torch.no_grad():
        target = teacher(unlabelled["image"][tio.DATA]).softmax(1)
    images = labelled["image"][tio.DATA], unlabelled["strong"][tio.DATA]
    known, guessed = student(torch.cat(images)).split([len(one) for one in images])
    disagreement = (guessed.softmax(1) - target).square().mean()
    return dice_and_cross_entropy(known, labelled["label"][tio.DATA]) + consistency * disagreement


def main() -> None:
    args, device = parse_arguments(), join_the_job()
    torch.manual_seed(0)

    subjects = load_subjects(args.data)
    held_out, training = subjects[::6], [subject for i, subject in enumerate(subjects) if i % 6]
    student = UNet(subjects[0]["image"].shape[0], count_classes(training[: args.labelled], device)).to(device)
    teacher, optimizer = copy.deepcopy(student), torch.optim.AdamW(student.parameters(), lr=5e-3)
    with make_loader(training, args, device) as loader:
        parts = {"student": student, "teacher": teacher, "optimizer": optimizer, "loader": loader}
        if args.checkpoint and args.checkpoint.exists():
            saved = torch.load(args.checkpoint, map_location="cpu")
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        parallel = DistributedDataParallel(student)
        validate("start", teacher, held_out, args, device)
        for epoch in range(loader.epoch, args.epochs):
            loader.set_epoch(epoch)
            say(f"rank {dist.get_rank()}, epoch {epoch}: {len(loader)} steps")
            for number, step in enumerate(loader, 1):
                optimizer.zero_grad()
                loss_of(parallel, teacher, step, consistency=epoch / args.epochs).backward()
                optimizer.step()
                for mean, own in zip(teacher.parameters(), student.parameters(), strict=True):
                    mean.data.lerp_(own.data, 0.2)
                if number % args.save_every == 0:
                    save(parts, args.checkpoint)
            validate(f"epoch {epoch}", teacher, held_out, args, device)
            save(parts, args.checkpoint)
    del parallel  # If it outlives the process group, gloo can deadlock when it is freed.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
