import shutil

import pytest

import attnlab
from tests.support import tiny_config, write_reversals


@pytest.fixture(scope="session")
def corpus(tmp_path_factory):
    return write_reversals(tmp_path_factory.mktemp("corpus") / "pairs.tsv")


@pytest.fixture(scope="session")
def undisturbed(tmp_path_factory, corpus):
    """Six steps with dropout; checkpoints 2, 4 and 6."""
    workdir = tmp_path_factory.mktemp("undisturbed")
    attnlab.train(tiny_config(corpus), workdir)
    return workdir


@pytest.fixture
def finished(undisturbed, tmp_path):
    """A copy to change."""
    return shutil.copytree(undisturbed, tmp_path / "run")
