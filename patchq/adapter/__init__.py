"""All that knows how TorchIO's objects are put together. No other package imports TorchIO.

The names here are those that the others annotate with, test for, or inherit from.
"""

import torchio

if int(torchio.__version__.partition(".")[0]) >= 2:  # Before any name is imported, since TorchIO 2 has other names.
    raise ImportError(
        f"patchq works with TorchIO 0.20 to 1.x, and TorchIO {torchio.__version__} is installed. "
        'Install the version that patchq is fastest with: pip install "torchio>=1.2,<1.3"'
    )

from torchio import Image, Subject, SubjectsLoader, Transform
from torchio.data import PatchSampler

__all__ = ["Image", "PatchSampler", "Subject", "SubjectsLoader", "Transform"]
