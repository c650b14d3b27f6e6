"""Train a small 3D U-Net on patches and predict whole scans with it, on every rank of a torchrun job.

torchrun --nproc-per-node 2 examples/train_ddp.py [--data DIR] [--checkpoint FILE] [--predict DIR] [--recipe nnunet]
"""

import argparse
import os
from pathlib import Path

import torch
import torch.distributed as dist
import torchio as tio
from torch.nn.parallel import DistributedDataParallel
from tqdm import tqdm
from unet import UNet, dice_and_cross_entropy

from patchq import ForegroundSampler, Queue, StateError, SubjectsLoader, load_subjects, predict
from patchq.nnunet import Augment, Preprocess

SAMPLES = Path(__file__).parent.parent / "data_samples"
PREPROCESS = tio.Compose([tio.ToCanonical(), tio.ZNormalization()])
AUGMENT = tio.Compose([tio.RandomFlip("LR"), tio.RandomAffine(0.1, 10, p=0.5), tio.RandomNoise(std=0.1, p=0.5)])


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--data", type=Path, default=SAMPLES, help="a Decathlon or nnU-Net folder, or a table")
    parser.add_argument("--classes", type=int, help="with the background; by default read from the labels")
    parser.add_argument("--recipe", choices=["torchio", "nnunet"], default="torchio", help="the transforms to use")
    parser.add_argument("--ct", type=int, nargs="*", help="the channels that are CT, if dataset.json does not say")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--steps", type=int, help="in an epoch; by default enough for every subject's patches")
    parser.add_argument("--patch-size", type=int, default=24, help="a multiple of 4")
    parser.add_argument("--samples-per-volume", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--workers", type=int, default=1, help="for each rank")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cache-dir", type=Path, default=Path("patchq-cache"))
    parser.add_argument("--checkpoint", type=Path, help="saved as training goes, and resumed from if it exists")
    parser.add_argument("--save-every", type=int, default=50, help="steps between checkpoints")
    parser.add_argument("--predict", type=Path, metavar="DIR", help="write the held-out subjects' labels there")
    return parser.parse_args()


def transforms_for(subjects: list[tio.Subject], args: argparse.Namespace) -> tuple[tio.Transform, tio.Transform]:
    """Return the preprocessing and the augmentation. Every rank fits the same figures."""
    if args.recipe == "torchio":
        return PREPROCESS, AUGMENT
    preprocess = Preprocess.fit(subjects, ct=args.ct, num_workers=args.workers)
    if dist.get_rank() == 0:
        say(str(preprocess))
    return preprocess, Augment()


def make_loader(subjects: list[tio.Subject], args: argparse.Namespace, device: torch.device) -> SubjectsLoader:
    batch, patches = args.batch_size * dist.get_world_size(), len(subjects) * args.samples_per_volume
    dataset, sampler = tio.SubjectsDataset(subjects, args.preprocess), ForegroundSampler(args.patch_size)
    epoch = {"shard": True, "order_seed": args.seed, "patches_per_epoch": batch * (args.steps or -(-patches // batch))}
    work = {"num_workers": args.workers, "cache_dir": args.cache_dir, "patch_transform": args.augment}
    queue = Queue(dataset, 64, args.samples_per_volume, sampler, **epoch, **work)
    return SubjectsLoader(queue, batch_size=args.batch_size, device=device)


def say(text: str) -> None:
    print(f"{text}\n", end="", flush=True)  # One write, so that ranks do not mix their lines.


def validate(when: str, model: UNet, subjects: list, args: argparse.Namespace, device: torch.device) -> None:
    """Print the mean Dice of whole scans, each on its own grid."""
    dataset, total = tio.SubjectsDataset(subjects, args.preprocess), torch.zeros((), device=device)
    for index, labels in predict(model, dataset, args.patch_size, batch_size=8, shard=True, cache_dir=args.cache_dir):
        true = tio.LabelMap(subjects[index]["label"].path)
        masks = [(labels.data == c, true.data == c) for c in true.data.unique() if c > 0]
        total += sum(2 * (p & t).sum() / (p.sum() + t.sum()) for p, t in masks) / max(1, len(masks))
        if args.predict:
            args.predict.mkdir(parents=True, exist_ok=True)
            labels.save(args.predict / f"{index}_{true['stem']}.nii.gz")
    dist.all_reduce(total)
    if dist.get_rank() == 0:
        say(f"{when}: Dice {total.item() / len(subjects):.3f} on {len(subjects)} held-out subjects")


def count_classes(subjects: list[tio.Subject], device: torch.device) -> int:
    own = (tio.LabelMap(one["label"].path) for one in subjects[dist.get_rank() :: dist.get_world_size()])
    highest = torch.tensor(max((int(label.data.max()) for label in own), default=0), device=device)
    dist.all_reduce(highest, dist.ReduceOp.MAX)
    return int(highest) + 1


def save(parts: dict, path: Path | None) -> None:
    if path is not None and dist.get_rank() == 0:  # Rank 0's loader state restores every rank.
        torch.save({name: part.state_dict() for name, part in parts.items()}, f"{path}.part")
        os.replace(f"{path}.part", path)


def join_the_job() -> torch.device:
    """Make the process group, and return this rank's device."""
    gpus = torch.cuda.is_available()
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"])) if gpus else torch.device("cpu")
    if gpus:
        torch.cuda.set_device(device)
    # torchrun's store outlives a restart and still holds the dead ranks' addresses, so each try has its own keys.
    store, rank, size = next(dist.rendezvous("env://"))
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") == "True":
        store = dist.PrefixStore(f"try {os.environ['TORCHELASTIC_RESTART_COUNT']}", store)
    dist.init_process_group("nccl" if gpus else "gloo", store=store, rank=rank, world_size=size)
    say(f"rank {rank} trains on {device}" + (f" ({torch.cuda.get_device_name()})" if gpus else ""))
    return device


def main() -> None:
    args, device = parse_arguments(), join_the_job()
    torch.manual_seed(args.seed)

    subjects = load_subjects(args.data)
    held_out, training = subjects[::6], [subject for i, subject in enumerate(subjects) if i % 6]
    args.preprocess, args.augment = transforms_for(training, args)
    loader = make_loader(training, args, device)
    model = UNet(subjects[0]["image"].shape[0], args.classes or count_classes(subjects, device)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-3)
    parts = {"model": model, "optimizer": optimizer, "loader": loader}
    if args.checkpoint and args.checkpoint.exists():
        saved = torch.load(args.checkpoint, map_location="cpu")
        try:
            for name, part in parts.items():
                part.load_state_dict(saved[name])
        except StateError as error:  # Its epochs were laid out otherwise.
            say(f"The checkpoint's epoch begins again. {error}")
            loader.set_epoch(saved["loader"]["epoch"])
    parallel, queue = DistributedDataParallel(model), loader.dataset
    validate("start", model, held_out, args, device)
    for epoch in range(queue.epoch, args.epochs):
        loader.set_epoch(epoch)
        say(f"rank {dist.get_rank()}, epoch {epoch}: {len(loader)} steps, subjects {queue.plan().subjects}")
        for step, batch in enumerate(tqdm(loader, f"epoch {epoch}", disable=dist.get_rank() > 0, leave=False), 1):
            loss = dice_and_cross_entropy(parallel(batch["image"][tio.DATA]), batch["label"][tio.DATA])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            if step % args.save_every == 0:
                save(parts, args.checkpoint)
        save(parts, args.checkpoint)
        validate(f"epoch {epoch}", model, held_out, args, device)
    del parallel  # If it outlives the process group, gloo can deadlock when it is freed.
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
