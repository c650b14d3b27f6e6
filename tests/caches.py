"""What the tests of the cache share."""

import multiprocessing

import torchio as tio
from helpers import make_queue, stream


def entries(folder):
    return sorted(path for path in folder.glob("*.patchq") if path.name.count(".") == 1)


def hits(queue):
    return queue.stats.to_dict()["cache_hits"]


def assert_same_off_cold_and_warm(subjects, folder, workers=0, **options):
    expected = stream(make_queue(subjects, **options), 2)
    for _ in ("cold", "warm"):
        queue = make_queue(subjects, cache_dir=folder, num_workers=workers, **options)
        assert stream(queue, 2) == expected
    assert hits(queue) == len(subjects)


def assert_follows_change(folder, make, change):
    """After `change`, the cached stream is the new uncached one, and is cached again."""
    before = stream(make(cache_dir=folder))
    change()
    expected = stream(make())
    assert stream(make(cache_dir=folder)) == expected != before
    assert stream(queue := make(cache_dir=folder)) == expected and hits(queue) == queue.num_subjects


class Scale:
    def __init__(self, factor):
        self.factor, self.calls = factor, 0

    def __call__(self, subject):
        self.calls += 1
        subject.image.set_data(subject.image.data * self.factor)
        return subject


def in_processes(target, count):
    processes = [multiprocessing.get_context("fork").Process(target=target) for _ in range(count)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(120)
        process.kill()
    return [process.exitcode for process in processes]


def tag(subject):
    subject["peak"] = subject.image.data.max().numpy()[()] + subject["index"]
    subject["shape then"] = {1: subject.image.data.shape, "affine": subject.image.affine}
    return subject


def above(level):
    return tio.ZNormalization(masking_method=lambda x: x > level)
