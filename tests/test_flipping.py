"""A few rows times a large transposed matrix are computed the other way round."""

import keras
import numpy as np
import pytest
import tensorflow as tf
from models import saved, train

from estimator_kit.model.flipping import flip_products

SIDE = 1024
_random = np.random.default_rng(0)


def normal(*shape):
    return _random.normal(size=shape).astype(np.float32)


@pytest.mark.parametrize(
    ("count", "shape", "source"),
    [
        (32, (SIDE, 2 * SIDE), "Transpose"),
        (None, (2 * SIDE, SIDE), "Identity"),  # The end of a branch on the count.
        (4, (SIDE, SIDE), "MatMul"),
        (129, (2 * SIDE, 2 * SIDE), "MatMul"),
        (32, (SIDE // 2, SIDE), "MatMul"),
        (None, (2**14, 64), "MatMul"),
    ],
)
def test_only_products_that_gain_are_flipped_and_keep_their_value(count, shape, source):
    matrix, sources = normal(*shape), []

    @tf.function(input_signature=[tf.TensorSpec([count, shape[1]])])
    def squares(rows):
        product = tf.matmul(rows, matrix, transpose_b=True)
        result = product * product
        flip_products(result.graph)
        sources.extend(given.op.type for given in result.op.inputs)
        return result

    for size in [count] if count else [0, 3, 32, 200]:
        rows = normal(size, shape[1])
        np.testing.assert_allclose(np.sqrt(squares(rows)), abs(rows @ matrix.T), atol=1e-3)
    assert sources == [source, source]


@pytest.mark.parametrize("drop_remainder", [False, True])
def test_training_through_tied_matrices_matches_a_plain_loop(tmp_path, drop_remainder):
    start = {"scale": normal(SIDE), "kernel": normal(SIDE, SIDE) / 32}
    data = tf.data.Dataset.from_tensor_slices((normal(70, SIDE), normal(70, SIDE)))
    batches = data.batch(32, drop_remainder).repeat()

    def errors(weights, features, labels):
        hidden = tf.tanh((features * weights["scale"]) @ weights["kernel"])
        outputs = tf.matmul(hidden, weights["kernel"], transpose_b=True)
        return tf.reduce_mean((outputs - labels) ** 2, 1)

    def variables():
        return {name: tf.Variable(value, name=name) for name, value in start.items()}

    def model_fn(features, labels, mode, params):
        return {"loss": errors(variables(), features, labels)}

    options = {"optimizer_fn": lambda: keras.optimizers.SGD(1.0), "clip_norm": 1e9}
    train(tmp_path, 4, model_fn, lambda split, batch_size: batches, eval_steps=1, **options)

    weights = variables()
    for features, labels in batches.take(4):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(errors(weights, features, labels))
        for name, gradient in tape.gradient(loss, weights).items():
            weights[name].assign_sub(gradient)
    for name, expected in weights.items():
        np.testing.assert_allclose(saved(tmp_path)[name], expected, atol=1e-5)


def train_checking_numerics(folder):
    def model_fn(features, labels, mode, params):
        outputs = keras.layers.Dense(SIDE)(keras.layers.Dense(SIDE)(features))
        return {"loss": tf.reduce_mean((outputs - labels) ** 2, 1)}

    data = tf.data.Dataset.from_tensor_slices((normal(64, 8), normal(64, SIDE))).batch(32).repeat()
    tf.debugging.enable_check_numerics()
    train(folder, 2, model_fn, lambda split, batch_size: data, eval_steps=1)
    return True


@pytest.mark.slow
def test_large_layers_train_while_numerics_are_checked(job, tmp_path):
    assert job(train_checking_numerics, {"worker": 1}, folder=tmp_path).start().succeed()
    assert saved(tmp_path)["dense/bias"].any()
