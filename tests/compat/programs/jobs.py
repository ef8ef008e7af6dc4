"""RunConfig, the training session, train_and_evaluate, exporters and early stopping."""

import inspect
import json
import os

import numpy as np
import tensorflow as tf
from tensorflow_estimator.python.estimator import early_stopping

v1 = tf.compat.v1
STEP_AS_HOOKS_READ_IT = "global_step_read_op_cache"
RANDOM = np.random.RandomState(0)
X = RANDOM.normal(size=(48, 3)).astype("float32")
Y = X @ np.float32([[1], [-2], [0.5]])


def rows(epochs=None):
    return tf.data.Dataset.from_tensor_slices(({"x": X}, Y)).repeat(epochs).batch(8)


def scored_rows():
    """The best weights for these lie halfway along the path that training takes."""
    return tf.data.Dataset.from_tensor_slices(({"x": X}, Y / 2)).batch(8)


def model_fn(features, labels, mode, params):
    weights = v1.get_variable("w", [3, 1], initializer=v1.random_normal_initializer(stddev=0.1))
    output = features["x"] @ weights
    if mode == tf.estimator.ModeKeys.PREDICT:
        return tf.estimator.EstimatorSpec(mode, predictions=output)
    loss = v1.losses.mean_squared_error(labels, output)
    v1.summary.scalar("norm", tf.norm(weights))
    # TensorFlow's summary hook fetches these, and they would race with the update.
    fetched = v1.get_collection(v1.GraphKeys.SUMMARIES) + v1.get_collection(STEP_AS_HOOKS_READ_IT)
    with tf.control_dependencies(fetched):
        optimizer = v1.train.GradientDescentOptimizer(0.05)
        train_op = optimizer.minimize(loss, v1.train.get_global_step())
    return tf.estimator.EstimatorSpec(
        mode,
        loss=loss,
        train_op=train_op,
        eval_metric_ops={"fit": v1.metrics.mean(-tf.abs(labels - output))},
        training_hooks=params.get("hooks", list)(),
        training_chief_hooks=params.get("chief_hooks", list)(),
    )


def estimator_in(folder, params=None, **settings):
    config = tf.estimator.RunConfig(folder, tf_random_seed=1, **settings)
    return tf.estimator.Estimator(model_fn, config=config, params=params)


def receiver_fn():
    inputs = {"x": v1.placeholder(tf.float32, [None, 3])}
    return tf.estimator.export.ServingInputReceiver(inputs, inputs)


def exported_steps(folder, name):
    base = os.path.join(folder, "export", name)
    paths = [f"{base}/{stamp}/variables/variables" for stamp in sorted(os.listdir(base))]
    return [tf.train.load_variable(path, "global_step") for path in paths]


def error_of(function):
    try:
        function()
    except (TypeError, ValueError) as error:
        return "TypeError" if isinstance(error, TypeError) else "ValueError"
    return None


class Noting(tf.estimator.Exporter):
    name = "noting"

    def __init__(self):
        self.calls = []

    def export(self, estimator, export_path, checkpoint_path, eval_result, is_the_final_export):
        paths = [os.path.relpath(p, estimator.model_dir) for p in (export_path, checkpoint_path)]
        self.calls.append([*paths, eval_result, bool(is_the_final_export)])
        return len(self.calls)


def settings_of(config):
    names = [name for name in dir(config) if isinstance(getattr(type(config), name, 0), property)]
    settings = {name: getattr(config, name) for name in names}
    session = config.session_config
    return settings | {
        "cluster_spec": config.cluster_spec.as_dict(),
        "session_config": session and list(session.device_filters),
    }


def case_run_config(folder):
    class Subclass(tf.estimator.RunConfig):
        def __init__(self, extra, **settings):
            super().__init__(**settings)
            self.extra = extra

    make = tf.estimator.RunConfig
    replaced = Subclass(7, save_checkpoints_steps=3).replace(save_checkpoints_secs=9)
    found = {
        "default": settings_of(make()),
        "never": settings_of(make(save_checkpoints_steps=None)),
        "replaced": [type(replaced).__name__, replaced.extra, settings_of(replaced)],
        "replace master": error_of(lambda: make().replace(master="x")),
        "errors": [
            error_of(lambda bad=bad: make(**bad))
            for bad in (
                {"save_checkpoints_steps": 1, "save_checkpoints_secs": 1},
                {"model_dir": ""},
                {"log_step_count_steps": 0},
                {"keep_checkpoint_max": -1},
                {"tf_random_seed": 1.5},
                {"protocol": "x"},
                {"device_fn": lambda node: ""},
                {"session_config": 1},
            )
        ],
    }
    others = {"worker": ["localhost:2", "localhost:3"], "ps": ["localhost:4"]}
    tasks = [("chief", 0), ("worker", 1), ("ps", 0), ("evaluator", 0), ("master", 0)]
    for job, index in tasks:
        cluster = {"master" if job == "master" else "chief": ["localhost:1"], **others}
        task = {"type": job, "index": index}
        os.environ["TF_CONFIG"] = json.dumps({"cluster": cluster, "task": task})
        found[job] = settings_of(make())
    os.environ["TF_CONFIG"] = json.dumps({"model_dir": "a", "service": {"b": 1}})
    found["extras"] = [settings_of(make()), error_of(lambda: make("other"))]
    del os.environ["TF_CONFIG"]
    return found


def case_signatures(folder):
    names = "RunConfig TrainSpec EvalSpec train_and_evaluate BestExporter LatestExporter"
    functions = {name: getattr(tf.estimator, name) for name in [*names.split(), "FinalExporter"]}
    for name in dir(tf.estimator.experimental):
        if name.endswith("_hook"):
            functions[name] = getattr(tf.estimator.experimental, name)
    plain = int | float | str | None
    spec, scoring = tf.estimator.TrainSpec, tf.estimator.EvalSpec
    return {
        name: [
            [p.name, p.kind.name, p.default if isinstance(p.default, plain) else "?"]
            for p in inspect.signature(function).parameters.values()
        ]
        for name, function in functions.items()
    } | {
        "errors": [
            error_of(bad)
            for bad in (
                lambda: spec(1),
                lambda: spec(rows, 0),
                lambda: spec(rows, hooks=[1]),
                lambda: spec(rows, saving_listeners=[1]),
                lambda: scoring(rows, 0),
                lambda: scoring(rows, name=1),
                lambda: scoring(rows, exporters=[1]),
                lambda: scoring(rows, exporters=[Noting(), Noting()]),
                lambda: scoring(rows, throttle_secs=-1),
                lambda: tf.estimator.BestExporter(compare_fn=None),
                lambda: tf.estimator.BestExporter(compare_fn=lambda a, b: True),
                lambda: tf.estimator.LatestExporter("a", receiver_fn, exports_to_keep=0),
                lambda: tf.estimator.train_and_evaluate(estimator_in(folder), spec(rows), 1),
                lambda: tf.estimator.experimental.make_early_stopping_hook(1, bool),
                lambda: tf.estimator.experimental.stop_if_lower_hook(
                    estimator_in(folder), "loss", 1, run_every_steps=1
                ),
            )
        ]
    }


def case_session(folder):
    calls = []

    class Hook(tf.estimator.SessionRunHook):
        def __init__(self, name):
            self.name = name

        def begin(self):
            calls.append(f"begin {self.name}")

        def end(self, session):
            calls.append(f"end {self.name}")

    class Listener(tf.estimator.CheckpointSaverListener):
        def after_save(self, session, step):
            calls.append(f"saved {step}")
            return step == 9

    estimator = estimator_in(
        folder,
        {"hooks": lambda: [Hook("spec")], "chief_hooks": lambda: [Hook("chief")]},
        save_checkpoints_steps=3,
        keep_checkpoint_max=2,
        save_summary_steps=4,
        log_step_count_steps=5,
    )
    estimator.train(rows, [Hook("given")], saving_listeners=[Listener()])
    v1.summary.FileWriterCache.clear()
    (events,) = tf.io.gfile.glob(f"{folder}/events*")
    with open(f"{folder}/checkpoint") as index:
        return {
            "calls": calls,
            "index": index.read(),
            "files": sorted(name for name in os.listdir(folder) if "events" not in name),
            "summaries": [
                [event.step, value.tag, None if "sec" in value.tag else value.simple_value]
                for event in v1.train.summary_iterator(events)
                for value in event.summary.value
            ],
            "no saver": error_of(
                lambda: estimator_in(folder, save_checkpoints_secs=None).train(
                    rows, saving_listeners=[Listener()]
                )
            ),
        }


def case_train_and_evaluate(folder):
    noting = Noting()
    exporters = [
        noting,
        tf.estimator.BestExporter(serving_input_receiver_fn=receiver_fn),
        tf.estimator.LatestExporter("latest", receiver_fn, exports_to_keep=2),
        tf.estimator.FinalExporter("final", receiver_fn),
    ]
    estimator = estimator_in(folder, save_checkpoints_steps=3)
    specs = (
        tf.estimator.TrainSpec(rows, 11),
        tf.estimator.EvalSpec(scored_rows, None, exporters=exporters, throttle_secs=0),
    )
    result, exports = tf.estimator.train_and_evaluate(estimator, *specs)
    return {
        "result": result,
        "exports": [type(export).__name__ for export in exports],
        "again": tf.estimator.train_and_evaluate(estimator, *specs),
        "calls": noting.calls,
        "steps": [exported_steps(folder, name) for name in ("best_exporter", "latest", "final")],
        "history": early_stopping.read_eval_metrics(estimator.eval_dir()),
    }


def case_throttling_and_own_saver(folder):
    noting, saver = Noting(), tf.estimator.CheckpointSaverHook(folder, save_steps=2)
    tf.estimator.train_and_evaluate(
        estimator_in(folder),
        tf.estimator.TrainSpec(rows, 7, [saver]),
        tf.estimator.EvalSpec(scored_rows, 2, "named", exporters=noting),
    )
    return {"calls": noting.calls, "has folder": os.path.isdir(f"{folder}/eval_named")}


def case_early_stopping(folder):
    hooks, often = tf.estimator.experimental, {"run_every_secs": None, "run_every_steps": 2}
    estimator = estimator_in(f"{folder}/scored", save_checkpoints_steps=3)
    stall = hooks.stop_if_no_decrease_hook(estimator, "loss", 3, **often)
    result, _ = tf.estimator.train_and_evaluate(
        estimator,
        tf.estimator.TrainSpec(rows, 60, [stall]),
        tf.estimator.EvalSpec(scored_rows, None, throttle_secs=0),
    )
    found = {"result": result, "variables": estimator.get_variable_names()}
    often["eval_dir"] = estimator.eval_dir()
    others = {
        "higher": lambda e: hooks.stop_if_higher_hook(e, "fit", -0.3, **often),
        "never higher": lambda e: hooks.stop_if_higher_hook(e, "fit", 0, **often),
        "lower": lambda e: hooks.stop_if_lower_hook(e, "loss", 0.1, **often),
        "lower too soon": lambda e: hooks.stop_if_lower_hook(e, "loss", 0.1, min_steps=99, **often),
        "no increase": lambda e: hooks.stop_if_no_increase_hook(e, "fit", 3, **often),
        "patient": lambda e: hooks.stop_if_no_increase_hook(e, "fit", 30, **often),
        "checkpoint": lambda e: hooks.make_stop_at_checkpoint_step_hook(e, 2),
    }
    for name, make in others.items():
        other = estimator_in(f"{folder}/{name}", checkpoint_save_graph_def=False)
        found[name] = other.train(rows, [make(other)], steps=3).get_variable_value("global_step")
    return found
