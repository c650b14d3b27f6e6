"""A model that gives probabilities gets the right labels or an error, and one with small logits is left alone."""

import pytest
import torch
from predictions import predicted, scan
from torch import nn

from patchq import ArgumentError

pytestmark = [pytest.mark.usefixtures("one_thread"), pytest.mark.filterwarnings("ignore::DeprecationWarning")]


def head(classes, weight=None, bias=None):
    torch.manual_seed(classes)
    layer = nn.Conv3d(1, classes, 1)
    if weight is not None:
        nn.init.constant_(layer.weight, weight), nn.init.constant_(layer.bias, bias)
    return layer


SIGMOIDS = {
    "module": lambda layer: nn.Sequential(layer, nn.Sigmoid()),
    "function": lambda layer: lambda x: layer(x).sigmoid_()[..., 0:6].float(),
    "scripted": lambda layer: torch.jit.script(nn.Sequential(layer, nn.Sigmoid())),
    "compiled": lambda layer: torch.compile(nn.Sequential(layer, nn.Sigmoid()), backend="eager", fullgraph=True),
    "ensemble": lambda layer: [nn.Sequential(layer, nn.Sigmoid()), lambda x: torch.sigmoid(layer(x))],
}


@pytest.mark.parametrize(("classes", "output"), [(1, "labels"), (3, "regions"), (3, "labels")])
@pytest.mark.parametrize("kind", SIGMOIDS)
def test_a_sigmoid_gives_the_labels_of_its_logits(kind, classes, output):
    layer, subject = head(classes), scan((9, 6, 6))
    wanted = predicted(layer, subject, output=output).data
    assert len(wanted.unique()) > 1
    assert torch.equal(predicted(SIGMOIDS[kind](layer), subject, output=output, mirror=0).data, wanted)


def test_a_softmax_gives_labels_regions_and_values():
    model, subject = nn.Sequential(head(3), nn.Softmax(1)), scan()
    values = model(subject.image.data[None])[0].detach()
    torch.testing.assert_close(predicted(model, subject, output="values").data, values)
    assert torch.equal(predicted(model, subject).data[0], values.argmax(0).byte())
    assert torch.equal(predicted(model, subject, output="regions").data, (values > 0.5).byte())
    assert torch.equal(predicted(lambda x: model(x)[:, 1:2], subject).data[0], (values[1] > 0.5).byte())


@pytest.mark.parametrize(
    ("model", "output", "cause"),
    [
        (torch.sigmoid, "logits", "ends in a sigmoid or a softmax"),
        ([lambda x: x.repeat(1, 2, 1, 1, 1), nn.Sequential(head(2), nn.Softmax(1))], "labels", "cannot be averaged"),
        (lambda x: 1 / (1 + torch.exp(-x)), "labels", "seem to be probabilities"),
        (lambda x: torch.from_numpy((x.numpy() / (1 + abs(x.numpy())) + 1) / 2), "regions", "seem to be probab"),
        (nn.Sequential(head(2), nn.LogSoftmax(1)), "regions", "log_softmax"),
    ],
    ids=["logits", "mixed", "written out", "outside torch", "log"],
)
def test_probabilities_that_would_be_taken_for_logits_are_refused(model, output, cause):
    with pytest.raises(ArgumentError, match=rf'{cause}.*allow=\["probabilities"\]'):
        predicted(model, scan(), output=output)
    assert predicted(model, scan(), output=output, allow=["probabilities"]).spatial_shape == (13, 11, 9)


@pytest.mark.parametrize(
    "model",
    [
        head(1, 0.001, 0.2),
        nn.Sequential(nn.InstanceNorm3d(1), nn.Sigmoid(), head(1, 0.1, 0.2)),
        lambda x: x * 0 + 0.2,
        lambda x: torch.tanh(0.2 + x / 1000),
    ],
    ids=["linear", "a sigmoid inside", "constant", "tanh"],
)
def test_small_logits_are_logits(model):
    logits = predicted(model, scan(), output="logits").data
    assert ((logits > 0) & (logits < 0.5)).all() and predicted(model, scan()).data.all()
