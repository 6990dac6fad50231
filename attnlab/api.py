from attnlab.runs.workdir import Workdir
from attnlab.training import run


def train(config, workdir):
    return run.train(config, Workdir(workdir))
