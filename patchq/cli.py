"""The `patchq` command."""

import contextlib
import enum
import gc
import io
import json
import math
import re
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from patchq.core.errors import PatchqError, printable
from patchq.core.machine import pretty_size
from patchq.core.refusals import recording
from patchq.data.datasets.cases import Choices
from patchq.data.datasets.listing import listing_of
from patchq.data.subjects import Subject
from patchq.data.subjects.access import images_of, is_label
from patchq.patches.sampling.foreground import ForegroundSampler
from patchq.patches.sampling.torchio_samplers import stock_sampler
from patchq.plan.world import World
from patchq.queue import Queue
from patchq.serving.engine import engine_of
from patchq.tools.check.report import check as run_check
from patchq.volumes.cache import upkeep

# Plain output, so that brackets in a file's name are never taken for markup.
app = typer.Typer(no_args_is_help=True, add_completion=False, rich_markup_mode=None, pretty_exceptions_enable=False)
cache_app = typer.Typer(no_args_is_help=True, rich_markup_mode=None, help="Show, prune or clear a cache folder.")
app.add_typer(cache_app, name="cache")

Folder = Annotated[Path, typer.Argument(exists=True, file_okay=False, metavar="DIR", help="A queue's cache_dir.")]


class Sampler(str, enum.Enum):
    """The choices of `check --sampler`."""

    label = "label"
    uniform = "uniform"
    foreground = "foreground"


class Split(str, enum.Enum):
    """The choices of `check --split`."""

    train = "train"
    validation = "validation"
    test = "test"


class Missing(str, enum.Enum):
    """The choices of `check --missing`."""

    error = "raise"
    zeros = "zeros"


@app.callback()
def _escape_what_cannot_be_printed() -> None:
    # On Windows, output that goes to a file is in a code page, which may lack a letter of a file's name.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


@app.command()
def check(
    data: Annotated[
        str,
        typer.Argument(
            help="A Decathlon or nnU-Net folder, a datalist, a table, any folder with --patterns, or a URL."
        ),
    ],
    patch_size: Annotated[str, typer.Option(help="One size, or three as in 96,96,48.")] = "96",
    world_size: Annotated[int, typer.Option(min=1, help="The number of ranks, which split as with shard=True.")] = 1,
    sampler: Annotated[Sampler | None, typer.Option(help="By default label, or uniform without labels.")] = None,
    samples_per_volume: Annotated[int, typer.Option(min=1)] = 8,
    max_length: Annotated[int, typer.Option(min=1)] = 64,
    batch_size: Annotated[int, typer.Option(min=1)] = 1,
    num_workers: Annotated[int, typer.Option(min=0, help="Workers per rank. With 0, spare cores are used.")] = 0,
    cache_compression: Annotated[bool, typer.Option("--cache-compression", help="Assume compression.")] = False,
    as_json: Annotated[bool, typer.Option("--json", help="Print the report as JSON.")] = False,
    split: Annotated[Split, typer.Option(help="The cases to read from a folder or a datalist.")] = Split.train,
    channels: Annotated[list[str] | None, typer.Option(help="The columns to stack as image, as in t1,t2.")] = None,
    labels: Annotated[list[str] | None, typer.Option(help="The columns that are label maps.")] = None,
    missing: Annotated[Missing, typer.Option(help="With zeros, an empty image cell gives zeros.")] = Missing.error,
    encoding: Annotated[str | None, typer.Option(help="The text encoding of the table or description.")] = None,
    patterns: Annotated[list[str] | None, typer.Option(help="Once for each column: image={case}/ct.nii.gz")] = None,
    root: Annotated[str | None, typer.Option(help="The folder that relative paths start at.")] = None,
    allow: Annotated[list[str] | None, typer.Option(help="The kinds of problem that are intended.")] = None,
) -> None:
    """Report every problem in a dataset, and what a run will take. Exits with 1 if there are problems."""
    if not re.fullmatch(r"[1-9]\d{0,3}([,x× ]+[1-9]\d{0,3}){2}|[1-9]\d{0,3}", patch_size.strip()):
        raise typer.BadParameter("give one size, or three as in 96,96,48.", param_hint="--patch-size")
    sizes = tuple(map(int, re.findall(r"\d+", patch_size)))
    with _plain_errors():
        choices = Choices(split.value, _names(channels), _names(labels), missing is Missing.zeros, encoding)
        with warnings.catch_warnings(record=True) as remarks, recording(lets_all_pass=True):
            listing = listing_of(data, choices._replace(patterns=_patterns(patterns)), root)
        for remark in remarks:
            typer.echo(printable(f"Warning: {remark.message}"), err=True)
        queue = Queue(
            listing.subjects,
            max_length,
            samples_per_volume,
            _patch_sampler(sampler, sizes * 3 if len(sizes) == 1 else sizes, listing.subjects),
            num_workers=num_workers,
            seed=0,
            shard=World(0, world_size),
            cache_compression=cache_compression,
            allow=_names(allow),
        )
        report = run_check(engine_of(queue).setup(), 0, batch_size, listing)
    print(json.dumps(report.to_dict(), indent=2) if as_json else report)
    raise typer.Exit(0 if report.ok else 1)


@app.command(context_settings={"allow_extra_args": True})
def predict(
    context: typer.Context,
    model: Annotated[Path, typer.Option("-m", "--model", help="The folder with plans.json and the folds.")],
    scans: Annotated[Path, typer.Option("-i", "--input", exists=True, help="A folder of scans, or one scan.")],
    results: Annotated[Path, typer.Option("-o", "--output", file_okay=False, help="The folder for the labels.")],
    folds: Annotated[list[str] | None, typer.Option("-f", "--folds", help="As in -f 0 1. By default all.")] = None,
    checkpoint: Annotated[str, typer.Option(help="The checkpoint's name in each fold.")] = "checkpoint_final.pth",
    disable_tta: Annotated[bool, typer.Option("--disable-tta", help="Do not average over flips.")] = False,
    device: Annotated[str | None, typer.Option(help="By default this rank's GPU, or else the CPU.")] = None,
    resume: Annotated[bool, typer.Option("--continue", help="Skip the cases whose results exist.")] = False,
    allow: Annotated[list[str] | None, typer.Option(help="The kinds of problem that are intended.")] = None,
) -> None:
    """Segment scans with a trained nnU-Net. Under torchrun, the ranks share them. Exits with 2 if any has failed."""
    from patchq.nnunet.predicting.cases import cases_in  # Numba takes a second to import.
    from patchq.nnunet.predicting.predictor import Predictor, predict_cases

    if context.args and not folds:
        raise typer.BadParameter(f"{context.args[0]} belongs to no option.")
    with _plain_errors():
        cases, chosen = cases_in(scans, results), _names([*(folds or ()), *context.args]) or None
        options: dict[str, Any] = {"checkpoint": checkpoint, "device": device, "allow": _names(allow)}
        predictor = Predictor(model, folds=chosen, mirror=not disable_tta, **options)
        gc.freeze()  # Otherwise the collector would go through all that nnU-Net has imported, again and again.
        predict_cases(predictor, cases, skips_existing=resume)


@app.command()
def nnunet() -> None:
    """Print the folder to put in nnUNet_extTrainer, so that nnU-Net finds nnUNetTrainerPatchq."""
    print(Path(__file__).resolve().parent / "nnunet" / "external")


@cache_app.command()
def info(folder: Folder) -> None:
    """List the entries by transform, with their sizes and last use."""
    with _plain_errors():
        groups = upkeep.survey(folder)
    for transform, entries in groups.items():
        used = time.strftime("%Y-%m-%d %H:%M", time.localtime(max(entry.used for entry in entries)))
        print(f"{transform}: {_total(entries)}, last used {used}")
        for entry in entries:
            print(f"{entry.key[:12]}  {pretty_size(entry.size):>10}  {printable(entry.source)}")
        print()
    print(_total([entry for entries in groups.values() for entry in entries]))


@cache_app.command()
def prune(
    folder: Folder,
    unused_days: Annotated[float, typer.Option(min=0, help="Keep what any job has used within this many days.")],
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Only report what would be removed.")] = False,
) -> None:
    """Remove the entries that are no longer used. Jobs may go on running."""
    if math.isnan(unused_days):
        raise typer.BadParameter("give a number.", param_hint="--unused-days")
    with _plain_errors():
        entries, size = upkeep.remove(folder, time.time() - 86400 * unused_days, dry_run=dry_run)
    print(f"{'Would remove' if dry_run else 'Removed'} {entries} entries, {pretty_size(size)}")


@cache_app.command()
def clear(folder: Folder) -> None:
    """Remove the entries. Other files, and entries that are being written, are left alone."""
    with _plain_errors():
        entries, size = upkeep.remove(folder)
    print(f"Removed {entries} entries, {pretty_size(size)}")


def _names(options: list[str] | None) -> tuple[str, ...]:
    return tuple(name.strip() for option in options or () for name in option.split(",") if name.strip())


def _patterns(options: list[str] | None) -> dict[str, str] | None:
    pairs = [pair for option in options or () for pair in re.split(r",\s*(?=\w+=)", option)]
    found = {column: pattern for column, _, pattern in (pair.partition("=") for pair in pairs) if pattern}
    if len(found) < len(pairs):
        raise typer.BadParameter("give each column once, as in image={case}/ct.nii.gz.", param_hint="--patterns")
    return found or None


def _patch_sampler(choice: Sampler | None, size: tuple[int, ...], subjects: list[Subject]) -> Any:
    labels = [name for name, image in images_of(subjects[0]).items() if is_label(image)]
    followed = "label" if "label" in labels else next(iter(labels), None)
    if choice is None and followed is not None:
        is_labelled = all(subject.get(f"has_{followed}", True) for subject in subjects)
        choice = Sampler.label if is_labelled else Sampler.foreground
    if choice is Sampler.foreground:
        return ForegroundSampler(size, followed)
    return (
        stock_sampler("label", size, label_name=followed) if choice is Sampler.label else stock_sampler("uniform", size)
    )


def _total(entries: list[upkeep.EntryFiles]) -> str:
    return f"{len(entries)} entries, {pretty_size(sum(entry.size for entry in entries))}"


@contextlib.contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        yield
    except (PatchqError, OSError) as error:
        typer.echo(printable(f"Error: {error}"), err=True)
        raise typer.Exit(2) from None
