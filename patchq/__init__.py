"""An exact, fast, DDP-aware patch queue for 3D medical segmentation: a drop-in for `torchio.Queue`."""

from patchq import testing
from patchq.datasets.listing import load_subjects
from patchq.errors import ArgumentError, PatchqError, StateError, SubjectError, WorkerError
from patchq.files.array_reader import ArrayReader
from patchq.legacy import pickles as _pickles
from patchq.loader import SubjectsLoader
from patchq.plan.schedule import Plan
from patchq.plan.shards import ShardSampler, take_shard
from patchq.plan.world import World
from patchq.prediction import predict
from patchq.queue import Queue
from patchq.sampling.foreground import ForegroundSampler
from patchq.stats import Stats
from patchq.tools.check import Report
from patchq.visits.cacheable import cacheable

__version__ = "0.4.0"

__all__ = [
    "ArgumentError",
    "ArrayReader",
    "ForegroundSampler",
    "PatchqError",
    "Plan",
    "Queue",
    "Report",
    "ShardSampler",
    "StateError",
    "Stats",
    "SubjectError",
    "SubjectsLoader",
    "WorkerError",
    "World",
    "cacheable",
    "load_subjects",
    "predict",
    "take_shard",
    "testing",
]

_pickles.register()
