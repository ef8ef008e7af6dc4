"""Large gradients travel as rows, and give the numbers of dense ones."""

import itertools

import keras
import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given, settings
from hypothesis import strategies as st
from models import saved, train

import estimator_kit as ek
from estimator_kit.cluster.exchange import capacities
from estimator_kit.core.sharding import Share
from estimator_kit.model.factors import Lookups, Products, factor_gradient
from estimator_kit.model.table_adam import can_step_tables

WIDTH, TABLE_ROWS, STEPS, RATE, CLIP = 1024, 2**20 + 50, 6, 0.1, 0.5
# Short, empty, and too long for rows to pay, in every mix.
SIZES = [8, 3, 0, 17, 200, 5, 1, 8, 0, 0, 2, 4]
_random = np.random.default_rng(0)
START = {
    "table": _random.normal(size=(TABLE_ROWS, 1)).astype(np.float32),
    "kernel": _random.normal(size=(WIDTH, WIDTH)).astype(np.float32) / 32,
}
BATCHES = [
    (
        {
            "ids": TABLE_ROWS - 1 - _random.integers(100, size=(size, 3)),
            "x": _random.normal(size=(size, WIDTH)).astype(np.float32),
        },
        _random.normal(size=size).astype(np.float32),
    )
    for size in SIZES
]


def errors(weights, features, labels):
    looked_up = tf.reduce_sum(tf.gather(weights["table"], features["ids"]), [1, 2])
    return (tf.reduce_mean(tf.tanh(features["x"] @ weights["kernel"]), 1) + looked_up - labels) ** 2


def one_head(features, labels, mode, params):
    weights = {name: tf.Variable(value, name=name) for name, value in START.items()}
    return {"loss": errors(weights, features, labels)}


def two_heads(features, labels, mode, params):
    """Each is NaN for a batch with none of its examples."""
    loss = one_head(features, labels, mode, params)["loss"]
    masks = {"high": labels > 0, "low": labels <= 0}
    return {
        "loss": {name: tf.reduce_mean(loss[mask]) for name, mask in masks.items()},
        "loss_weight": {name: tf.math.count_nonzero(mask) for name, mask in masks.items()},
    }


def input_fn(split, batch_size):
    spec = tf.nest.map_structure(lambda a: tf.TensorSpec([None, *a.shape[1:]], a.dtype), BATCHES[0])
    return tf.data.Dataset.from_generator(lambda: BATCHES, output_signature=spec).repeat()


RUNS = {
    "one_head": (one_head, lambda: keras.optimizers.SGD(RATE)),
    "two_heads": (two_heads, lambda: keras.optimizers.SGD(RATE)),
    # A large epsilon, or Adam would hide a wrong scale and magnify rounding.
    "adam": (one_head, lambda: keras.optimizers.Adam(RATE / 10, epsilon=0.01)),
}


def train_all(folder):
    for name, (model_fn, optimizer_fn) in RUNS.items():
        options = {"optimizer_fn": optimizer_fn, "clip_norm": CLIP}
        train(f"{folder}/{name}", STEPS, model_fn, input_fn, eval_steps=1, **options)


def reference(replicas, model_fn, optimizer_fn):
    optimizer = optimizer_fn()
    weights = {name: tf.Variable(value) for name, value in START.items()}
    stream = itertools.cycle(BATCHES)
    for _ in range(STEPS):
        features, labels = tf.nest.map_structure(
            lambda *parts: np.concatenate(parts), *itertools.islice(stream, replicas)
        )
        masks = [labels > 0, labels <= 0] if model_fn is two_heads else [labels == labels]
        if not labels.size:
            continue
        with tf.GradientTape() as tape:
            loss = errors(weights, features, labels)
            loss = sum(tf.reduce_mean(loss[mask]) for mask in masks if mask.any())
        dense = [tf.convert_to_tensor(g) for g in tape.gradient(loss, list(weights.values()))]
        optimizer.apply(tf.clip_by_global_norm(dense, CLIP)[0], list(weights.values()))
    return weights


@pytest.mark.slow
@pytest.mark.parametrize(("workers", "devices"), [(1, 1), (2, 1), (2, 2)])
def test_rows_give_the_dense_result(job, tmp_path, workers, devices):
    job(train_all, {"worker": workers}, devices=devices, folder=tmp_path).start().succeed()
    for name, run in RUNS.items():
        found = saved(tmp_path / name)
        for key, expected in reference(workers * devices, *run).items():
            assert np.abs(expected - START[key]).max() > 1e-5
            np.testing.assert_allclose(found[key], expected, rtol=1e-6, atol=2e-7)


def train_checking_numerics(folder):
    def model_fn(features, labels, mode, params):
        return {"loss": tf.reduce_sum(tf.gather(tf.Variable(tf.zeros([2**15, 32])), features), 1)}

    tf.debugging.enable_check_numerics()
    train(folder, 2, model_fn, lambda split, size: tf.data.Dataset.range(9).batch(2), eval_steps=1)
    return True


@pytest.mark.slow
def test_a_table_trains_while_numerics_are_checked(job, tmp_path):
    assert job(train_checking_numerics, {"worker": 1}, folder=tmp_path).start().succeed()
    tables = [v for v in saved(tmp_path).values() if np.shape(v) == (2**15, 32) and v[0, 0] < 0]
    assert [np.flatnonzero(table[:, 0]).tolist() for table in tables] == [[0, 1, 2, 3]]


def test_a_table_steps_as_under_dense_adam_and_resumes_exactly(tmp_path):
    random = np.random.default_rng(2)
    start = random.normal(size=(2**14, 64)).astype(np.float32)
    # The third batch has too many rows to stay sparse. Most rows are then left to decay.
    batches = [random.integers(len(start), size=size) for size in (50, 7, 17_000, 50, 1, 300)]

    def loss_of(table, ids):
        return tf.reduce_sum(tf.sin(tf.gather(table, ids)), 1)

    def model_fn(features, labels, mode, params):
        return {"loss": loss_of(tf.Variable(start, name="table"), features)}

    def ids(split, batch_size):
        return tf.data.Dataset.from_generator(
            lambda: batches, output_signature=tf.TensorSpec([None], tf.int64)
        )

    def adam():
        return keras.optimizers.Adam(0.1, beta_1=0.8, beta_2=0.9, epsilon=1e-4)

    assert can_step_tables()
    for name, steps in [("whole", 6), ("resumed", 2), ("resumed", 4), ("resumed", 6)]:
        options = {"optimizer_fn": adam, "clip_norm": CLIP, "eval_steps": 1}
        train(tmp_path / name, steps, model_fn, ids, save_checkpoints_steps=1, **options)
    table, optimizer = tf.Variable(start), adam()
    for batch in batches:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(loss_of(table, batch))
        dense = tf.convert_to_tensor(tape.gradient(loss, table))
        optimizer.apply([tf.clip_by_norm(dense, CLIP)], [table])
    whole, resumed = saved(tmp_path / "whole"), saved(tmp_path / "resumed")
    found = [value for _, value in sorted(whole.items()) if np.shape(value) == start.shape]
    for value, expected in zip(found, [*optimizer.variables[2:], table], strict=True):
        np.testing.assert_allclose(value, expected, atol=1e-5 * np.abs(expected).max())
    for name, value in whole.items():
        np.testing.assert_array_equal(resumed[name], value)


def test_a_skipped_update_leaves_adam_and_the_weights_alone(tmp_path):
    def with_nan(split, batch_size):
        def spoil(number, batch):
            features, labels = batch
            return features | {"x": features["x"] / tf.cast(number != 1, tf.float32)}, labels

        clean = input_fn(split, batch_size)
        return clean.enumerate().map(spoil) if split == "train" else clean

    config = ek.RunConfig(max_skipped_updates=1)
    for steps in (1, 2):
        train(tmp_path / str(steps), steps, one_head, with_nan, config=config, eval_steps=1)
    before, after = saved(tmp_path / "1"), saved(tmp_path / "2")
    changed = {name for name in before if not np.array_equal(before[name], after[name])}
    assert changed == {"global_step", "skipped_updates"}


def test_only_large_gradients_with_few_rows_are_factored():
    weights = {name: tf.Variable(value) for name, value in START.items()}
    weights["small"] = tf.Variable(tf.ones([WIDTH, 8]))
    kinds = {}

    @tf.function(autograph=False)
    def trace(ids, x, share):
        with tf.GradientTape() as tape:
            loss = errors(weights, {"ids": ids, "x": x}, tf.reduce_sum(x @ weights["small"]))
        for name, gradient in tape.gradient(loss, weights).items():
            found = factor_gradient(gradient, None, weights[name], tf.float32, share)
            kinds[name, x.shape[0], share.shared_stream] = found and type(found[0])

    for rows, is_shared in [(32, True), (1000, True), (1000, False)]:
        share = Share(workers=2, rank=0, devices=1, shared_stream=is_shared)
        trace.get_concrete_function(tf.zeros([rows, 3], tf.int64), tf.zeros([rows, WIDTH]), share)
    assert {kind for (name, *_), kind in kinds.items() if name == "table"} == {Lookups}
    assert {kind for (name, *_), kind in kinds.items() if name == "small"} == {None}
    assert kinds["kernel", 32, True] is Products
    assert kinds["kernel", 1000, True] is None
    assert kinds["kernel", 1000, False] is Products  # Another worker's batches may be shorter.


@pytest.mark.parametrize("mean", [0, 30, 3000])
def test_the_norm_survives_examples_that_cancel(mean):
    random = np.random.default_rng(1)
    inputs, slopes = random.normal(size=(2, 32, WIDTH))
    rows = np.c_[inputs + mean, slopes - slopes.mean(0)].astype(np.float32)
    factoring = Products(tf.TensorShape([WIDTH, WIDTH]), tf.float32, 1)
    exact = rows[:, :WIDTH].astype(float).T @ rows[:, WIDTH:].astype(float)
    found = factoring.l2_loss(factoring.as_rows(tf.constant(rows)))
    assert float(found) == pytest.approx(np.sum(exact**2) / 2, rel=1e-4)


def test_the_norm_merges_repeated_ids_and_drops_padding():
    factoring = Lookups(tf.TensorShape([10, 1]), tf.float32, 1)
    rows = tf.constant([[0, 3, 1], [0, 3, 2], [-1, 2**20 - 1, 50], [0, 10, 70], [0, 4, 4]], "float")
    summed = factoring.as_rows(rows)
    assert factoring.l2_loss(summed) == (3**2 + 4**2) / 2
    assert factoring.times(summed, tf.constant(2.0))[:, 0].numpy().tolist()[2:6] == [0, 6, 8, 0]


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 10**9), st.data())
def test_padding_is_small_and_always_fits(most_rows, data):
    rows, sizes = data.draw(st.integers(1, most_rows)), capacities(most_rows)
    assert sizes == sorted(set(sizes))
    assert len(sizes) < 64
    assert rows <= sizes[sum(size < rows for size in sizes)] <= max(2, 1.5 * rows)
