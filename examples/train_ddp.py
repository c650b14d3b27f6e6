"""Train a small 3D U-Net on patches, on every rank of a torchrun job.

torchrun --nproc-per-node 2 examples/train_ddp.py [--data DIR] [--checkpoint FILE]
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torchio as tio
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DistributedSampler
from tqdm import tqdm
from unet import UNet, dice_and_cross_entropy

from patchq import ForegroundSampler, Queue, ShardSampler, SubjectsLoader, load_subjects

PREPROCESS = tio.Compose([tio.ToCanonical(), tio.ZNormalization()])
AUGMENT = tio.Compose([tio.RandomFlip("LR"), tio.RandomAffine(0.1, 10, p=0.5), tio.RandomNoise(std=0.1, p=0.5)])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    samples = Path(__file__).parent.parent / "data_samples"
    parser.add_argument("--data", type=Path, default=samples, help="a Decathlon or nnU-Net folder, or a table")
    parser.add_argument("--classes", type=int, help="with the background; by default read from the labels")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--patch-size", type=int, default=24, help="a multiple of 4")
    parser.add_argument("--samples-per-volume", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=1, help="for each rank")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache-dir", type=Path, default=Path("patchq-cache"))
    parser.add_argument("--checkpoint", type=Path, help="saved as training goes, and resumed from if it exists")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    return parser.parse_args()


def make_loader(subjects: list[tio.Subject], args: argparse.Namespace, device: torch.device) -> SubjectsLoader:
    dataset = tio.SubjectsDataset(subjects, transform=PREPROCESS)
    queue = Queue(
        dataset,
        max_length=64,
        samples_per_volume=args.samples_per_volume,
        sampler=ForegroundSampler(args.patch_size),
        subject_sampler=DistributedSampler(dataset, seed=args.seed),
        num_workers=args.workers,
        uneven="pad",  # For tables in which subjects have their own num_samples.
        cache_dir=args.cache_dir,
        patch_transform=AUGMENT,
    )
    return SubjectsLoader(queue, batch_size=args.batch_size, device=device)


@torch.no_grad()
def validate(model: UNet, subjects: list[tio.Subject], patch_size: int, device: torch.device) -> float:
    """The mean Dice of whole volumes. No rank is padded, so each subject counts once."""
    total = torch.zeros((), device=device)
    for index in ShardSampler(subjects, shuffle=False, pad=False):
        subject = PREPROCESS(subjects[index])
        subject = tio.CropOrPad([max(n, patch_size) for n in subject.spatial_shape])(subject)
        grid = tio.GridSampler(subject, patch_size, patch_overlap=patch_size // 8 * 2)
        aggregator = tio.GridAggregator(grid, overlap_mode="average")
        for batch in SubjectsLoader(grid, batch_size=8):
            aggregator.add_batch(model(batch["image"][tio.DATA].to(device)).softmax(1), batch[tio.LOCATION])
        predicted, true = aggregator.get_output_tensor().argmax(0), subject["label"].data[0]
        masks = [(predicted == c, true == c) for c in true.unique() if c > 0]
        total += sum(2 * (p & t).sum() / (p.sum() + t.sum()) for p, t in masks) / max(1, len(masks))
    dist.all_reduce(total)
    return total.item() / len(subjects)


def count_classes(subjects: list[tio.Subject], device: torch.device) -> int:
    own = ShardSampler(subjects, shuffle=False)
    highest = torch.tensor(max(int(tio.LabelMap(subjects[i]["label"].path).data.max()) for i in own), device=device)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return int(highest) + 1


def save(parts: dict, path: Path | None) -> None:
    if path is not None and dist.get_rank() == 0:  # Rank 0's loader state restores every rank.
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.part")
        os.replace(f"{path}.part", path)


def join_the_job(backend: str) -> None:
    """torchrun's store outlives a restart and still holds the dead ranks' addresses, so each try has its own keys."""
    store, rank, size = next(dist.rendezvous("env://"))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.PrefixStore(f"try {os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size)


def main() -> None:
    args, gpus = parse_arguments(), torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    join_the_job("nccl" if gpus else "gloo")
    rank = dist.get_rank()
    torch.manual_seed(args.seed)

    subjects = load_subjects(args.data)
    held_out, training = subjects[::6], [subject for i, subject in enumerate(subjects) if i % 6]
    loader = make_loader(training, args, device)
    model = UNet(subjects[0]["image"].shape[0], args.classes or count_classes(subjects, device)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint and args.checkpoint.exists():
        for name, state in torch.load(args.checkpoint, map_location="cpu").items():
            parts[name].load_state_dict(state)
    parallel, queue = DistributedDataParallel(model), loader.dataset

    def report(when: str) -> None:
        dice = validate(model, held_out, args.patch_size, device)
        if rank == 0:
            print(f"{when}: Dice {dice:.3f} on {len(held_out)} held-out subjects\n", end="", flush=True)

    report("start")
    for epoch in range(queue.epoch, args.epochs):
        loader.set_epoch(epoch)
        print(
            f"rank {rank}, epoch {epoch}: {len(loader)} steps, subjects {queue.plan().subjects}\n", end="", flush=True
        )
        for step, batch in enumerate(tqdm(loader, f"epoch {epoch}", disable=rank > 0, leave=False), 1):
            loss = dice_and_cross_entropy(parallel(batch["image"][tio.DATA]), batch["label"][tio.DATA])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % args.save_every == 0:
                save(parts, args.checkpoint)
        save(parts, args.checkpoint)
        report(f"epoch {epoch}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
