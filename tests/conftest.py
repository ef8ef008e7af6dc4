import logging
import os
import shutil
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from clusters import TESTS, Job, Task, Zygote, request_for

from estimator_kit.cli.isolation import enter_private_network
from estimator_kit.core.log import log


def pytest_configure():
    os.environ.pop("TF_CONFIG", None)
    with suppress(OSError):  # TensorFlow's servers listen on every interface.
        enter_private_network()


@pytest.fixture(scope="session")
def zygote():
    started = Zygote()
    yield started
    started.close()


@pytest.fixture(scope="session")
def compat_zygote():
    started = Zygote(compat=True)
    yield started
    started.close()


@pytest.fixture(scope="session")
def repeating_seeds(tmp_path_factory):
    """A task's `preload`, under which TensorFlow's request ids repeat every few calls."""
    if sys.platform != "linux" or not shutil.which("cc"):
        pytest.skip("This needs Linux and a C compiler.")
    library = tmp_path_factory.mktemp("preload") / "repeating_seeds.so"
    command = ["cc", "-shared", "-fPIC", "-pthread", "-o", library, TESTS / "repeating_seeds.c"]
    subprocess.run(command, check=True, timeout=60)
    return str(library)


@pytest.fixture
def job(zygote, tmp_path_factory):
    """`job(function, {"worker": 2}, **arguments)` makes a Job, which ends with the test."""
    yield from _jobs(zygote, tmp_path_factory)


@pytest.fixture
def compat_job(compat_zygote, tmp_path_factory):
    """Like `job`, with tf.estimator installed in the tasks. It never is in pytest's process."""
    yield from _jobs(compat_zygote, tmp_path_factory)


@pytest.fixture
def in_compat(compat_zygote, tmp_path_factory):
    """`in_compat(function, **arguments)` is its result in a compat task that has no TF_CONFIG."""
    tasks = []

    def call(function, **arguments):
        stem = tmp_path_factory.mktemp("tasks") / "alone"
        tasks.append(task := Task(compat_zygote, stem, request_for(function, arguments)))
        assert task.wait() == 0, task.output
        return task.result

    yield call
    for task in tasks:
        task.send(signal.SIGKILL)


def _jobs(zygote, tmp_path_factory):
    jobs = []

    def make(function, shape, **options):
        jobs.append(Job(zygote, tmp_path_factory.mktemp("tasks"), function, shape, **options))
        return jobs[-1]

    yield make
    for one in jobs:
        one.kill()


@pytest.fixture
def logged(caplog):
    """The kit's log, as `logged.text`."""
    log.addHandler(caplog.handler)
    caplog.handler.setLevel(logging.INFO)
    yield caplog
    log.removeHandler(caplog.handler)
