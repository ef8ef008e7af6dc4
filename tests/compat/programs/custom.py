"""Estimators with a model_fn of their own: training, evaluation, prediction and hooks."""

import functools
import os
import random
import re

import numpy as np
import tensorflow as tf

v1 = tf.compat.v1
Modes = tf.estimator.ModeKeys

X = np.random.RandomState(0).normal(size=(22, 3)).astype(np.float32)
Y = (X[:, 0] + X[:, 1] > 0).astype(np.int32)


def rows(mode):
    data = tf.data.Dataset.from_tensor_slices(({"x": X}, Y))
    return (data.shuffle(22).repeat() if mode == Modes.TRAIN else data).batch(8)


def layers_model(features, labels, mode, params):
    """v1 layers, with dropout and update ops."""
    training = mode == Modes.TRAIN
    hidden = v1.layers.dense(features["x"], params.get("units", 4), tf.nn.tanh, name="hidden")
    hidden = v1.layers.batch_normalization(hidden, momentum=0.5, training=training)
    logits = v1.layers.dense(v1.layers.dropout(hidden, 0.25, training=training), 2, name="out")
    predictions = {"class": tf.argmax(logits, 1), "scores": tf.nn.softmax(logits)}
    if mode == Modes.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions)
    loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
    with tf.control_dependencies(v1.get_collection(v1.GraphKeys.UPDATE_OPS)):
        train_op = v1.train.AdamOptimizer(0.05).minimize(loss, v1.train.get_global_step())
    metrics = {"accuracy": v1.metrics.accuracy(labels, predictions["class"])}
    return tf.estimator.EstimatorSpec(mode, predictions, loss, train_op, metrics)


def seeded(folder, **settings):
    random.seed(7)  # Keras 2 draws its initializers' seeds from here, for v1 layers too.
    return tf.estimator.RunConfig(folder, tf_random_seed=7, **settings)


def layers_estimator(folder, **options):
    return tf.estimator.Estimator(layers_model, config=seeded(folder), **options)


def weights_of(estimator):
    return {name: estimator.get_variable_value(name) for name in estimator.get_variable_names()}


def files_in(folder):
    paths = [os.path.join(root, name) for root, _, names in os.walk(folder) for name in names]
    return sorted({re.sub(r"tfevents.*", "", os.path.relpath(path, folder)) for path in paths})


def events_in(folder):
    """The step, tag and kind of each summary, and its value if it is a number."""
    return sorted(
        [event.step, value.tag, value.WhichOneof("value"), value.simple_value]
        for path in tf.io.gfile.glob(f"{folder}/events.*")
        for event in v1.train.summary_iterator(path)
        for value in event.summary.value
        if "sec" not in value.tag
    )


class Losses(tf.estimator.SessionRunHook):
    def __init__(self):
        self.seen = []

    def before_run(self, run_context):
        graph = run_context.session.graph
        return tf.estimator.SessionRunArgs(graph.get_collection(v1.GraphKeys.LOSSES)[-1])

    def after_run(self, run_context, run_values):
        self.seen.append(run_values.results)


def case_layers(folder):
    estimator, losses = layers_estimator(folder), Losses()
    untrained = estimator.evaluate(rows, name="untrained")
    estimator.train(rows, [losses], steps=3).train(rows, [losses], max_steps=5)
    estimator.train(rows, [losses], max_steps=4)
    return {
        "untrained": untrained,
        "losses": losses.seen,
        "weights": weights_of(estimator),
        "whole": estimator.evaluate(rows),
        "earlier": estimator.evaluate(rows, 2, checkpoint_path=f"{folder}/model.ckpt-3"),
        "examples": list(estimator.predict(rows))[-3:],
        "batches": list(estimator.predict(rows, ["class", "other"], yield_single_examples=False)),
        "latest": os.path.relpath(estimator.latest_checkpoint(), folder),
        "files": files_in(folder),
        "events": events_in(estimator.eval_dir()),
    }


def case_keras_layers_and_metrics(folder):
    import keras

    def model_fn(features, labels, mode):
        start = keras.initializers.RandomNormal(seed=1)
        network = tf.keras.Sequential([keras.layers.Dense(1, "sigmoid", kernel_initializer=start)])
        scores = network(features["x"])[:, 0]
        if mode == Modes.PREDICT:
            return tf.estimator.EstimatorSpec(mode, scores)
        loss = tf.keras.losses.BinaryCrossentropy()(labels, scores)
        optimizer = tf.keras.optimizers.legacy.Adagrad(0.5)
        optimizer.iterations = v1.train.get_or_create_global_step()
        train_op = optimizer.get_updates(loss, network.trainable_variables)[0]
        auc, mean = tf.keras.metrics.AUC(), tf.keras.metrics.Mean()
        auc.update_state(labels, scores)
        mean.update_state(scores)
        metrics = {
            "auc": auc,
            "mean": mean,
            "array": v1.metrics.mean_tensor(features["x"][0]),
            "summary": (v1.summary.scalar("inner", 3.0), tf.no_op()),
        }
        return tf.estimator.EstimatorSpec(mode, scores, loss[None], train_op, metrics)

    estimator = tf.estimator.Estimator(model_fn, config=seeded(folder)).train(rows, steps=4)
    scores = [estimator.evaluate(rows, name=name) for name in ("a", "b")]
    return {
        "scores": [{**one, "summary": len(one["summary"])} for one in scores],
        "events": events_in(estimator.eval_dir("a")),
        "weights": weights_of(estimator),
        "predictions": list(estimator.predict(rows))[:4],
    }


def case_hooks_and_scaffold(folder):
    calls = []

    class Spy(tf.estimator.SessionRunHook):
        def __init__(self, name):
            self.name = name

        def begin(self):
            calls.append(f"{self.name} begin")

        def after_run(self, run_context, run_values):
            calls.append(f"{self.name} ran")

        def end(self, session):
            calls.append(f"{self.name} end")

    class Listener(tf.estimator.CheckpointSaverListener):
        def after_save(self, session, global_step_value):
            calls.append(f"saved {global_step_value}")

    def model_fn(features, mode, config):
        weight = v1.get_variable("weight", initializer=0.0)
        fed = v1.placeholder_with_default(1.0, [], name="fed")
        start = weight.assign(config.tf_random_seed)
        loss = tf.reduce_mean(features * fed - weight) ** 2
        return tf.estimator.EstimatorSpec(
            mode,
            features * weight,
            loss,
            v1.train.GradientDescentOptimizer(0.1).minimize(loss, v1.train.get_global_step()),
            scaffold=v1.train.Scaffold(init_fn=lambda scaffold, session: session.run(start)),
            training_chief_hooks=[Spy("chief")],
            training_hooks=[Spy("training")],
            evaluation_hooks=[Spy("evaluation")],
            prediction_hooks=[Spy("prediction")],
        )

    def two_batches():
        return tf.data.Dataset.from_tensor_slices(X[:4, 0]).batch(2)

    estimator = tf.estimator.Estimator(model_fn, config=seeded(folder, save_checkpoints_steps=2))
    feed = tf.estimator.FeedFnHook(lambda: {"fed:0": 3.0})
    estimator.train(two_batches, [Spy("given"), feed], saving_listeners=[Listener()])
    scores = estimator.evaluate(two_batches, hooks=[Spy("given")])
    predictions = list(estimator.predict(two_batches, hooks=[Spy("given")]))
    return {"calls": calls, "scores": scores, "predictions": predictions}


def case_subclass_with_tensor_inputs(folder):
    class Scaled(v1.estimator.Estimator):
        def __init__(self, scale):
            super().__init__(self._model, config=seeded(folder), params={"scale": scale})
            self._inputs = self._warm_start = self._trained_checkpoint = None  # Its own to use.

        def _model(self, features, labels, mode, params):
            return layers_model({"x": features * params["scale"]}, labels, mode, {})

    def tensors(count, params, config):
        # A large shift would saturate tanh, and batch norm then magnifies each CPU's rounding.
        return tf.constant(X[:count] + params["scale"] / config.tf_random_seed), Y[:count]

    estimator = Scaled(0.5)
    estimator.params["scale"] = 100
    estimator.train(functools.partial(tensors, 6), steps=2)
    endless = estimator.predict(functools.partial(tensors, 2))
    predictions = [next(endless)["scores"] for _ in range(3)]
    endless.close()
    return {
        "scores": estimator.evaluate(functools.partial(tensors, count=9), steps=2),
        "predictions": predictions,
        "private": [estimator._params, estimator._model_dir == estimator._config.model_dir],
    }


def case_add_metrics(folder):
    def more(features, predictions):
        mean = tf.keras.metrics.Mean()
        mean.update_state(predictions["scores"][:, 0])
        return {"x": v1.metrics.mean(features["x"]), "accuracy": mean}

    estimator = tf.estimator.add_metrics(layers_estimator(folder, params={"units": 2}), more)
    return estimator.train(rows, steps=2).evaluate(rows)


def case_warm_start(folder):
    def with_words(words):
        def model_fn(features, labels, mode):
            table = v1.get_variable(
                "table", [len(words), 2], initializer=v1.random_normal_initializer
            )
            scale = v1.get_variable(f"scale_{len(words)}", initializer=float(len(words)))
            loss = tf.reduce_sum(table) * scale
            return tf.estimator.EstimatorSpec(
                mode, loss=loss, train_op=v1.train.get_global_step().assign_add(1)
            )

        with open(f"{folder}/{words}.txt", "w") as file:
            file.write("\n".join(words))
        return model_fn

    old = tf.estimator.Estimator(with_words("abc"), config=seeded(f"{folder}/abc"))
    vocabulary = tf.estimator.VocabInfo(f"{folder}/cdab.txt", 4, 0, f"{folder}/abc.txt")
    settings = tf.estimator.WarmStartSettings(
        old.train(rows, steps=1).model_dir, ".*", {"table": vocabulary}, {"scale_4": "scale_3"}
    )
    new = tf.estimator.Estimator(with_words("cdab"), f"{folder}/cdab", warm_start_from=settings)
    source = layers_estimator(f"{folder}/source").train(rows, steps=2)
    whole = layers_estimator(f"{folder}/whole", warm_start_from=source.model_dir)
    part = layers_estimator(
        f"{folder}/part",
        warm_start_from=tf.estimator.WarmStartSettings(source.latest_checkpoint(), "hidden"),
    )
    return {
        "remapped": weights_of(new.train(rows, steps=1)),
        "evaluated": whole.evaluate(rows),
        "predicted": list(whole.predict(rows))[:2],
        "part": weights_of(part.train(rows, steps=1)),
    }


def case_experimental(folder):
    experimental, estimator = tf.estimator.experimental, layers_estimator(folder)
    hooks = [
        experimental.InMemoryEvaluatorHook(estimator, rows, steps=2, every_n_iter=2),
        experimental.make_stop_at_checkpoint_step_hook(estimator, 5),
    ]
    estimator.train(rows, hooks, steps=9)
    logits = experimental.call_logit_fn(
        lambda features, params: {"a": features * params}, tf.constant(2), "eval", 3, None
    )
    return {
        "events": events_in(estimator.eval_dir()),
        "step": estimator.get_variable_value("global_step"),
        "logits": logits["a"].numpy(),
    }


def case_input_position(folder):
    def model_fn(features, mode):
        last = v1.get_variable("last", initializer=np.int64(0))
        train_op = tf.group(last.assign(features), v1.train.get_global_step().assign_add(1))
        return tf.estimator.EstimatorSpec(mode, loss=tf.constant(0.0), train_op=train_op)

    estimator, seen = tf.estimator.Estimator(model_fn, folder), []
    for data in (tf.data, v1.data):
        hook = data.experimental.CheckpointInputPipelineHook(estimator)
        estimator.train(lambda: tf.data.Dataset.range(100), [hook], steps=3)
        seen.append(estimator.get_variable_value("last"))
    saved = tf.train.list_variables(f"{folder}/input.ckpt-6")
    # 2.15 also saves the position at step 4, which has no model.
    files = [name for name in files_in(folder) if not re.search(r"meta|ckpt-4", name)]
    return {"seen": seen, "files": files, "keys": [name for name, _ in saved]}
