"""An exact, fast, DDP-aware patch queue for 3D medical segmentation: a drop-in for `torchio.Queue`."""

from patchq import testing
from patchq.core import pickles as _pickles
from patchq.core import released_pickles as _released_pickles
from patchq.core.errors import ArgumentError, PatchqError, StateError, SubjectError, WorkerError
from patchq.core.stats import Stats
from patchq.data.datasets.listing import load_subjects
from patchq.data.files.stores.array_reader import ArrayReader
from patchq.loader import SubjectsLoader
from patchq.mixed import MixedLoader
from patchq.patches.sampling.foreground import ForegroundSampler
from patchq.plan.schedule import Plan
from patchq.plan.shards import ShardSampler, take_shard
from patchq.plan.world import World
from patchq.prediction.predicting import predict
from patchq.queue import Queue
from patchq.tools.check.report import Report
from patchq.volumes.cache.cacheable import cacheable

__version__ = "0.4.0"

__all__ = [
    "ArgumentError",
    "ArrayReader",
    "ForegroundSampler",
    "MixedLoader",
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

_pickles.publish(__name__, *map(globals().get, __all__))
globals().update(__getattr__=_pickles.find_held)  # Not by assignment, or type checkers would accept any name.
_released_pickles.register(__name__)
