"""nnU-Net's ways to normalise one channel."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from patchq.core.errors import SubjectError
from patchq.core.voxels import Array
from patchq.nnunet import kernels

SCHEMES = {
    "CTNormalization": "ct",
    "ZScoreNormalization": "z-score",
    "NoNormalization": "none",
    "RescaleTo01Normalization": "0 to 1",
    "RGBTo01Normalization": "rgb",
}
"""The scheme for each of nnU-Net's classes."""
SCHEMES_BY_NAME = {"ct": "ct", "nonorm": "none", "rescale_to_0_1": "0 to 1", "rgb_to_0_1": "rgb"}
"""The scheme for a channel's name in dataset.json, in lower case. Any other name gets a z-score."""
MASKED = "masked z-score"
POINTWISE = ("ct", "none", "rgb")
"""The schemes that need no statistics of the scan itself."""
CT_FIGURES = ("mean", "std", "percentile_00_5", "percentile_99_5")

_TINY = 1e-8


def normalised(voxels: Array, how: Mapping[str, Any], inside: Array | None) -> Array:
    """Return a normalised, contiguous float32 copy. The masked scheme changes only the voxels that are `inside`."""
    channel, scheme = np.array(voxels, np.float32, order="C"), how["scheme"]
    if scheme == MASKED and len(values := channel[inside]):
        channel[inside] = normalised(values, {"scheme": "z-score"}, None)
    if scheme in (MASKED, "none"):
        return channel
    shift, scale = 0.0, 1.0
    if scheme == "ct":
        np.clip(channel, how["percentile_00_5"], how["percentile_99_5"], out=channel)
        shift, scale = how["mean"], how["std"]
    elif scheme == "z-score":
        shift, squares = kernels.moments(channel.reshape(-1))
        scale = math.sqrt(squares / channel.size)
    elif scheme == "0 to 1":
        shift, scale = float(channel.min()), float(channel.max() - channel.min())
    elif scheme == "rgb":
        if channel.min() < 0 or channel.max() > 255:
            raise SubjectError(
                "The dataset's description takes 'image' for colours, and it has values beyond 0 to 255. "
                "Give its channels another name than rgb_to_0_1 there, and fit or plan again."
            )
        scale = 255
    channel -= np.float32(shift)
    channel /= np.float32(max(scale, _TINY))
    return channel
