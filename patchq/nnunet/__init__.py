"""nnU-Net's recipe for a patchq queue, and its trained models. `Augment` and `Preprocess` need no nnU-Net installed.

The recipe is the work of nnU-Net's authors: Isensee, Jaeger, Kohl, Petersen and Maier-Hein, Nature Methods 18 (2021).
"""

from patchq.core.pickles import publish as _publish
from patchq.nnunet.augment import Augment
from patchq.nnunet.predicting.predictor import Predictor
from patchq.nnunet.preprocess import Preprocess

__all__ = ["Augment", "Predictor", "Preprocess"]

_publish(__name__, Augment, Predictor, Preprocess)
