"""Users' scripts that each hold a number in another way, for the tests of the cache's keys."""

import re
import types
from pathlib import Path

import numpy as np
from caches import Scale

from patchq import cacheable


def from_script(source, number, folder):
    """What a script makes, as it is with `number` for N. Its module `settings` has that number too."""
    np.save(folder / "factor.npy", number)
    (settings := types.ModuleType("settings")).FACTOR = number
    names = {"__name__": "script", "settings": settings, "FILE": folder / "factor.npy", "Scale": Scale}
    imports = "import collections, dataclasses, functools, re, torch, numpy as np, pandas as pd, SimpleITK as sitk"
    exec(
        "\n".join([imports, "def times(s, n): return Scale(float(n))(s)", re.sub(r"\bN\b", str(number), source)]),
        names,
    )
    return cacheable(names["step"], 1)


HOLDER = (
    "class Holder:\n def __init__(self, held): self.held = held\n def __call__(self, s): return times(s, self.held{})\n"
)
CALL = "\n def __call__(self, s): return times(s, self.n)\n"
SCRIPTS = {
    "slots": "@dataclasses.dataclass(slots=True)\nclass A:\n n: int" + CALL + "step = A(N)",
    "data frame": HOLDER.format(".x[0]") + "step = Holder(pd.DataFrame({'x': [N], 'name': ['a']}))",
    "wrapped C++": HOLDER.format(".GetOffset()[0]") + "step = Holder(sitk.TranslationTransform(3, (N, 0, 0)))",
    "array of objects": HOLDER.format("[0]") + "step = Holder(np.array([N, None]))",
    "deque": HOLDER.format("[0]") + "step = Holder(collections.deque([N]))",
    "pattern": HOLDER.format(".pattern") + "step = Holder(re.compile('N'))",
    "weights": HOLDER.format(".weight.detach()") + "step = Holder(torch.nn.PReLU(init=N))",
    "one of two seen before": HOLDER.format("[2].factor")
    + "a, b = Scale(2), Scale(3)\nstep = Holder([a, b, [a, b][N - 2]])",
    "forward": "class A(torch.nn.Module):\n def forward(self, s): return times(s, N)\nstep = A()",
    "a base's method": "class A:\n @property\n def n(self): return N\nclass B(A):" + CALL + "step = B()",
    "class attribute": "class A:\n n = N" + CALL + "step = A()",
    "named tuple": "class A(collections.namedtuple('A', 'x')):\n n = N" + CALL + "step = A(0)",
    "global": "mean = N\nstep = lambda s: times(s, mean)",
    "another class's value": "class Config:\n n = N\nstep = lambda s: times(s, Config.n)",
    "helper": "@functools.cache\ndef helper(): return N\nstep = torch.no_grad()(lambda s: times(s, helper()))",
    "library function": "f = [np.sin, np.cos][N - 2]\nstep = lambda s: times(s, f(1))",
    "module of settings": "step = lambda s: times(s, settings.FACTOR)",
    "module as a value": HOLDER.format(".FACTOR") + "step = Holder(settings)",
    "module by getattr": "name = 'FACTOR'\nstep = lambda s: times(s, getattr(settings, name))",
    "named file": "step = lambda s: times(s, np.load(FILE))",
}


def digests(folder):
    return [from_script(source, 2, Path(folder)).parameters().digest for source in SCRIPTS.values()]
