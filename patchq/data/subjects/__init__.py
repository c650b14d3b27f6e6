"""The code that knows how TorchIO's subjects, images and datasets are built inside.

The names below are the ones that other folders use in annotations, in `isinstance` and as base classes.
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
