"""Train from a real S3 server, behind a proxy that adds 30 ms to each request: python -m benchmarks.remote

The server and the proxy run on the same cores as the loader, so their work counts against it.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
import warnings
from dataclasses import replace
from pathlib import Path

import s3fs
import torchio as tio

import patchq
from benchmarks import servers
from benchmarks.contestants import composed, torchio_parts
from benchmarks.trial import leave, run_epoch
from benchmarks.workloads import WORKLOADS, volumes

DELAY = 0.03
WARM_SECONDS = 3
LISTED = 50_000


class Downloading:
    """TorchIO's reader, on a temporary copy of an object."""

    def __init__(self, options: dict) -> None:
        self._options = options

    def __call__(self, path: Path) -> tuple:
        with tempfile.TemporaryDirectory() as folder:
            s3fs.S3FileSystem(**self._options).get_file(str(path), copy := f"{folder}/{path.name}")
            return tio.io.read_image(copy)


def trial(name: str, contestant: str, workers: int, count: int, data: str, port: int, limit: int | None) -> dict:
    """Time a first epoch in a new process, from the making of the queue. With a cache, time further epochs too."""
    work, options, cache = replace(WORKLOADS[name], subjects=count), servers.s3_options(port), Path(data, "cache")
    _, steps, _, sampler = torchio_parts([], work)
    subjects = patchq.load_subjects(
        f"{data}/{count}" if contestant == "disk" else f"s3://scans/{count}", storage_options=options
    )
    settings = {"cache_dir": cache, "cache_limit": limit} if work.preprocess else {}
    library = tio if contestant == "TorchIO" else patchq
    if library is tio:
        for image in (image for subject in subjects for image in subject.values()):
            image.path, image.reader, settings = Path(str(image.path).removeprefix("s3://")), Downloading(options), {}
        tio.Image._parse_single_path = lambda _, path, **__: path  # Its copies would look for the file on the disk.
    shutil.rmtree(cache, ignore_errors=True)
    began = time.perf_counter()
    dataset = tio.SubjectsDataset(subjects, composed(steps))
    queue = library.Queue(dataset, work.max_length, work.per_volume, sampler, num_workers=workers, **settings)
    loader, patches = library.SubjectsLoader(queue, batch_size=work.batch), count * work.per_volume

    def epoch() -> float:
        return run_epoch(lambda: (batch["image"][tio.DATA] for batch in loader), work).seconds

    epoch()
    figures = {"first": patches / (time.perf_counter() - began)}
    if settings:
        epoch(), os.sync()
        seconds = [epoch()]
        while sum(seconds) < WARM_SECONDS:
            seconds.append(epoch())
        figures |= {"warm": patches * len(seconds) / sum(seconds), "hits": queue.stats.to_dict()["cache_hit_rate"]}
        figures["bytes"] = sum(file.stat().st_size for file in cache.iterdir())
    return figures


def in_a_process(*arguments: object) -> dict:
    command = [sys.executable, "-m", "benchmarks.remote", "--trial", json.dumps(arguments)]
    return json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.splitlines()[-1])


def upload(files: s3fs.S3FileSystem, data: Path, count: int) -> None:
    """Lay out `count` subjects on the disk and in the bucket. Beyond the workload's own, they repeat its scans."""
    pairs = volumes(data, WORKLOADS["label"])
    for number in range(count):
        for folder, source in zip(("imagesTr", "labelsTr"), pairs[number % len(pairs)], strict=True):
            (file := data / f"{count}/{folder}/{number}.nii.gz").parent.mkdir(parents=True, exist_ok=True)
            if not file.exists():  # A file's end is free to differ, and so each gets an entry of its own.
                file.write_bytes(source.read_bytes() + bytes(number // len(pairs)))
            files.put_file(file, f"scans/{file.relative_to(data)}")


def compare(name: str, count: int, data: Path, port: int, runs: int, with_torchio: bool) -> None:
    """Print each contestant's median over `runs`, in which they take turns. Ratios are between their best settings."""
    entries = [(who, workers) for workers in (0, 2) for who in ("disk", "S3")]
    entries += [("TorchIO", workers) for workers in (2, 4)] * with_torchio
    results = [[in_a_process(name, *entry, count, str(data), port, None) for entry in entries] for _ in range(runs)]
    print(f"\n{name}, {count} subjects: patches a second")
    for figure in [figure for figure in ("first", "warm") if figure in results[0][0]]:
        best = {}
        for (who, workers), own in zip(entries, zip(*results, strict=True), strict=True):
            if figure in own[0]:
                rate = statistics.median(one[figure] for one in own)
                best[who] = max(rate, best.get(who, 0))
                print(f"{figure} epoch | {who} | {workers} workers | {rate:.1f}")
        print(f"{figure} epoch, S3 over:", *(f"{who} {best['S3'] / best[who]:.2f}" for who in best if who != "S3"))
    if with_torchio and (size := results[0][1].get("bytes")):
        half = in_a_process(name, "S3", 2, count, str(data), port, round(size * 0.51))
        print(f"With room for half: hit rate {half['hits']:.2f}, {half['warm']:.1f} a second", flush=True)


def time_listing(files: s3fs.S3FileSystem, port: int) -> None:
    names = [f"scans/many/{folder}/{n}.nii.gz" for n in range(LISTED // 2) for folder in ("imagesTr", "labelsTr")]
    files.pipe(dict.fromkeys(names, b"x"), batch_size=16)
    began = time.perf_counter()
    subjects = patchq.load_subjects("s3://scans/many", storage_options=servers.s3_options(port))
    print(f"\n{2 * len(subjects):,} objects are listed in {time.perf_counter() - began:.1f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parts = ["label", "cached", "label-long", "cached-long", "listing"]
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts)}; by default all")
    parser.add_argument("--data", type=Path, help="keep the volumes here, on a real disk, for the next run")
    parser.add_argument("--runs", type=int, default=3)
    parser.add_argument("--trial", help=argparse.SUPPRESS)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    if args.trial:
        print(json.dumps(trial(*json.loads(args.trial))), flush=True)
        leave()
    with tempfile.TemporaryDirectory() as temporary, servers.s3_server(Path(temporary)) as server:
        (files := s3fs.S3FileSystem(**servers.s3_options(server))).mkdir("scans")
        with servers.proxy_before(server, DELAY) as proxy:
            for part in args.parts or parts:
                if part == "listing":
                    time_listing(files, proxy.port)
                    continue
                name, _, is_long = part.partition("-")
                upload(
                    files,
                    data := args.data or Path(temporary),
                    count := WORKLOADS[name].subjects * (10 if is_long else 1),
                )
                compare(name, count, data, proxy.port, args.runs, with_torchio=part != "cached-long")


if __name__ == "__main__":
    main()
