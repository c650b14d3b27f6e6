"""All that knows how TorchIO's objects are put together. No other package imports TorchIO.

The names here are those that the others annotate with, test for, or inherit from.
"""

from torchio import Image, Subject, SubjectsLoader, Transform
from torchio.data import PatchSampler

__all__ = ["Image", "PatchSampler", "Subject", "SubjectsLoader", "Transform"]
