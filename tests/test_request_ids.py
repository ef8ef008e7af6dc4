"""TensorFlow refuses a call whose id it has seen before, and its ids repeat in any long job."""

import ctypes
import multiprocessing
import os

import numpy as np
import pytest
import tensorflow as tf
from clusters import wait_until
from models import Dawdle, linear_weights, numpy_adam, train, updates_of
from test_backup import assert_counts_add_up, counting_job, counts

from estimator_kit import _request_ids
from estimator_kit.cluster.cluster import this_cluster
from estimator_kit.cluster.remote import Remote, Server

pytestmark = pytest.mark.slow
CALLS = 50


def count_in_three_ways():
    server = tf.distribute.Server.create_local_server()
    remote = Remote(Server(server.target.removeprefix("grpc://"), "/job:localhost"), 60)
    with remote.graph.as_default():
        total, ones = tf.Variable(0), tf.compat.v1.placeholder(tf.int32)
        add = total.assign_add(tf.reduce_max(ones))
    plain = tf.compat.v1.Session(server.target, remote.graph)

    def count(session, size=1):
        remote.run(total.initializer)
        totals = []
        for _ in range(CALLS):
            try:
                totals.append(session.run(add, {ones: np.ones(size)}))
            except tf.errors.AbortedError as error:
                assert "request was received twice" in error.message
        return totals

    # TensorFlow would take hours to parse an error that quotes so large a feed.
    results = {"plain": count(plain), "retried": count(remote, 10**6)}
    this_cluster()
    return results | {"mended": count(plain)}


def test_either_remedy_loses_no_call(job, repeating_seeds):
    started = job(count_in_three_ways, {"worker": 1, "ps": 1})
    assert started.start("ps 0", preload=repeating_seeds).codes() == [0], started.output
    totals, in_full = started["ps 0"].result, list(range(1, CALLS + 1))
    assert totals["plain"] == in_full[: len(totals["plain"])] != in_full
    assert totals["retried"] == totals["mended"] == in_full


def ids_of_forks(is_mended_first):
    library = ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), _request_ids._LIBRARY))
    forks, ids = multiprocessing.get_context("fork"), multiprocessing.SimpleQueue()

    def draw():
        _request_ids.use_shared_generator()
        ids.put(getattr(library, _request_ids._DRAW_ID)())

    if is_mended_first:
        _request_ids.use_shared_generator()
    getattr(library, _request_ids._SHARED_GENERATOR)()  # As building any graph does.
    for _ in range(2):
        forks.Process(target=draw).start()
    return [ids.get(), ids.get()]


@pytest.mark.parametrize("is_mended_first", [False, True])
def test_forked_tasks_draw_different_ids(job, repeating_seeds, is_mended_first):
    started = job(ids_of_forks, {"worker": 1}, is_mended_first=is_mended_first)
    first, second = started.start(preload=repeating_seeds).succeed()
    assert first != second


def unhurried_job(folder):
    return train(folder, 30, hooks=[Dawdle(1)])


def test_a_healthy_chief_is_not_taken_for_a_restarted_one(job, repeating_seeds, tmp_path):
    job(unhurried_job, {"worker": 2}, folder=tmp_path).start(preload=repeating_seeds).succeed()
    np.testing.assert_allclose(linear_weights(tmp_path), numpy_adam(updates_of(2))[0], atol=1e-4)


def test_backup_workers_count_each_gradient_once(job, repeating_seeds, tmp_path):
    folder, stop_file = tmp_path / "run", tmp_path / "stop"
    started = job(counting_job, {"worker": 3}, folder=folder, stop_file=stop_file)
    started.start(preload=repeating_seeds)
    wait_until(lambda: counts(started.chief).sum() >= 20, 180, lambda: started.output)
    stop_file.touch()
    assert_counts_add_up(folder, started.succeed(60)["global_step"])
