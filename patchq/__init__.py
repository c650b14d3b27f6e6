"""An exact, fast, DDP-aware patch queue for 3D medical segmentation: a drop-in for `torchio.Queue`."""

from patchq import testing
from patchq.errors import ArgumentError, PatchqError, StateError, SubjectError, WorkerError
from patchq.loader import SubjectsLoader
from patchq.patches.foreground import ForegroundSampler
from patchq.plan.shards import ShardSampler, take_shard
from patchq.plan.world import World
from patchq.queue import Queue
from patchq.volumes.fingerprint import cacheable
from patchq.volumes.folders import load_subjects

__all__ = [
    "ArgumentError",
    "ForegroundSampler",
    "PatchqError",
    "Queue",
    "ShardSampler",
    "StateError",
    "SubjectError",
    "SubjectsLoader",
    "WorkerError",
    "World",
    "cacheable",
    "load_subjects",
    "take_shard",
    "testing",
]
