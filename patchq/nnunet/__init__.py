"""nnU-Net's recipe for a patchq queue. `Augment` and `Preprocess` need no nnU-Net installed.

The recipe is the work of nnU-Net's authors: Isensee, Jaeger, Kohl, Petersen and Maier-Hein, Nature Methods 18 (2021).
"""

from patchq.core.pickles import publish as _publish
from patchq.nnunet.augment import Augment
from patchq.nnunet.preprocess import Preprocess

__all__ = ["Augment", "Preprocess"]

_publish(__name__, Augment, Preprocess)
