"""Where train_and_evaluate on one machine differs from 2.15 on purpose, and its errors."""

import inspect
import os

import pytest

pytestmark = pytest.mark.slow


def restarts_and_endings(folder):
    import tensorflow as tf
    from jobs import Noting, estimator_in, exported_steps, receiver_fn, rows, scored_rows

    def run(input_fn, max_steps, hooks=()):
        noting = Noting()
        exporters = [
            noting,
            tf.estimator.BestExporter("best", receiver_fn),
            tf.estimator.LatestExporter("latest", receiver_fn),
            tf.estimator.FinalExporter("final", receiver_fn),
        ]
        tf.estimator.train_and_evaluate(
            estimator,
            tf.estimator.TrainSpec(input_fn, max_steps, hooks),
            tf.estimator.EvalSpec(scored_rows, exporters=exporters, throttle_secs=0),
        )
        return [[result["global_step"], is_final] for *_, result, is_final in noting.calls]

    estimator = estimator_in(folder, save_checkpoints_steps=6)
    calls = [run(lambda: rows(1), None)]
    estimator.train(rows, max_steps=9)  # As if it were killed before its last evaluation.
    calls.append(run(rows, 9))
    return [calls, [exported_steps(folder, name) for name in ("best", "latest", "final")]]


def test_the_last_checkpoint_is_exported_once_and_a_restart_keeps_the_best(in_compat, tmp_path):
    calls, exported = in_compat(restarts_and_endings, folder=tmp_path)
    assert calls == [[[6, False], [6, True]], [[9, True]]]
    assert exported == [[6], [6, 9], [6, 9]]


def dying_in_an_export(folder):
    import tensorflow as tf
    from jobs import Noting, estimator_in, rows

    class Dying(Noting):
        def export(self, **arguments):
            raise KeyboardInterrupt

    def run(exporter):
        specs = tf.estimator.TrainSpec(rows, 3), tf.estimator.EvalSpec(rows, 1, exporters=exporter)
        tf.estimator.train_and_evaluate(estimator_in(folder), *specs)
        return [[result["global_step"], is_final] for *_, result, is_final in exporter.calls]

    with pytest.raises(KeyboardInterrupt):
        run(Dying())
    return [run(Noting()), run(Noting())]


def test_a_restart_makes_up_a_last_export_once(in_compat, tmp_path):
    assert in_compat(dying_in_an_export, folder=tmp_path) == [[[3, True]], []]


def standard_errors(folder):
    import tensorflow as tf
    from jobs import rows

    import estimator_kit as ek
    from estimator_kit import compat

    def model_fn(features, labels, mode, params):
        return {"loss": tf.compat.v1.get_variable("w", []) * labels}

    def error_of(**changes):
        arguments = {
            "model_dir": os.path.join(folder, "-".join(changes)),
            "steps": 2,
            "batch_size": 8,
            "model_fn": model_fn,
            "input_fn": lambda split, batch_size: rows(),
            "hparams": {"learning_rate": 0.1},
        }
        with pytest.raises(ValueError) as caught:
            compat.train_and_eval(**arguments | changes)
        return str(caught.value)

    def shape_of(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    assert shape_of(compat.train_and_eval) == shape_of(ek.train_and_eval)
    assert shape_of(compat.standard_model_fn) == shape_of(ek.standard_model_fn)

    def checkpoints_after(name, **changes):
        path, input_fn = os.path.join(folder, name), lambda split, batch_size: rows()
        compat.train_and_eval(path, 3, 8, model_fn, input_fn, {"learning_rate": 0.1}, **changes)
        return sorted(name for name in os.listdir(path) if name.endswith(".index"))

    never = {"save_checkpoints_secs": None, "keep_checkpoint_every_n_hours": None}
    assert checkpoints_after("never", keep_checkpoint_max=1, **never) == ["model.ckpt-3.index"]
    assert "no learning_rate" in error_of(hparams=None)
    assert "unknown key 'cost'" in error_of(model_fn=lambda a, b, c, d: {"cost": 1})
    assert "input_fn(split, batch_size)" in error_of(input_fn=lambda: rows())
    assert "tf.compat.v1.train optimizer" in error_of(optimizer_fn=lambda: "adam")
    assert "xla is not supported" in error_of(xla=True)
    assert "tf.estimator.RunConfig" in error_of(config=ek.RunConfig())
    return True


def test_the_standard_functions_have_the_native_signatures_and_name_mistakes(in_compat, tmp_path):
    assert in_compat(standard_errors, folder=tmp_path)


def changing_fetches(folder):
    import tensorflow as tf
    from jobs import estimator_in, rows

    seen = []

    class Changing(tf.estimator.SessionRunHook):
        def begin(self):
            self.number, self.fed = tf.constant(7), tf.compat.v1.placeholder_with_default(1, [])
            self.checked = tf.raw_ops.Assert(condition=next_one() < 8, data=["spent"])
            self.asked = {}

        def before_run(self, context):
            turn = len(seen) % 4
            self.asked["value"] = [self.fed] if turn == 0 else self.fed if turn < 3 else self.number
            return tf.estimator.SessionRunArgs(
                (self.asked, self.checked), {self.fed: 2} if turn == 2 else None
            )

        def after_run(self, context, values):
            seen.append(values.results[0]["value"])

    def next_one():
        return tf.compat.v1.data.make_one_shot_iterator(tf.data.Dataset.range(99)).get_next()

    with pytest.raises(tf.errors.InvalidArgumentError, match="in begin"):
        estimator_in(folder).train(rows, [Changing()])
    return seen


def test_repeated_steps_follow_changing_fetches_and_locate_errors(in_compat, tmp_path):
    assert in_compat(changing_fetches, folder=tmp_path) == [[1], 1, 2, 7] * 2
