"""Predict a folder on several ranks, without a process group. Rank 1 is slow."""

import os
import sys
import time

from common import FOLDER, note

import patchq
from patchq.nnunet import Predictor

rank, saved, errors = int(os.environ["RANK"]), [], []


class Noting(Predictor):
    def _save(self, case, *others):
        time.sleep(0.5 * rank)
        super()._save(case, *others)
        saved.append(case.output.name)


inputs = [sorted(FOLDER.glob(f"in/{name}_*")) for name in "abcd"]
outputs = [FOLDER / f"out/{name}.nii.gz" for name in "abcd"]
predictor, found = Noting(sys.argv[2], mirror=False, device="cpu"), None
for part in (slice(None), slice(rank, None, 2)):
    try:
        predictor.predict_files(inputs[part], outputs[part])
    except patchq.PatchqError as error:
        errors.append(str(error))
    found = found or sorted(os.listdir(FOLDER / "out"))
note(rank, saved=saved, errors=errors, found=found)
