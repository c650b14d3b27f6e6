"""A transform that starts other programs."""

import os
import subprocess
import time
from pathlib import Path


class Command:
    """Leaves a command, its child and a plain fork running, and notes their ids."""

    def __init__(self, path, wait=False):
        self.path, self.wait = Path(path), wait

    def __call__(self, subject):
        shell = subprocess.Popen(["sh", "-c", "sleep 100 & echo $!; wait"], stdout=subprocess.PIPE)
        if not (fork := os.fork()):
            time.sleep(100)
            os._exit(0)
        with open(self.path, "a") as file:
            print(shell.pid, int(shell.stdout.readline()), fork, file=file)
        if self.wait:
            shell.wait()
        return subject

    def pids(self):
        return list(map(int, self.path.read_text().split()))
