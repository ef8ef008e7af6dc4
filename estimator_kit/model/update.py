"""The update: from the sum of the batches' contributions to new weights."""

import enum
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from estimator_kit import _internals
from estimator_kit.model.adam import apply_plain_adam, fused, is_plain_adam
from estimator_kit.model.batch import BatchFunction
from estimator_kit.model.factors import Factoring, Lookups, Sparse
from estimator_kit.model.loss_scale import LossScale
from estimator_kit.model.mirrors import Mirror
from estimator_kit.model.model import Model
from estimator_kit.model.optimizers import build_optimizer, optimizer_state
from estimator_kit.model.table_adam import can_step_tables
from estimator_kit.model.totals import BATCHES


class Outcome(enum.IntEnum):
    APPLIED = 0
    OVERFLOWED = 1  # Routine under loss scaling.
    SKIPPED = 2  # Not finite, within the allowance.
    NOT_FINITE = 3  # From here on the step does not count, and training ends.
    NO_INPUT = 4


@dataclass(frozen=True)
class _Sum:
    """A variable's gradient over all batches."""

    variable: tf.Variable
    value: Any
    factoring: Factoring | None = None

    def l2_loss(self) -> tf.Tensor:
        return (self.factoring or tf.nn).l2_loss(self.value)

    def times(self, factor: tf.Tensor) -> tf.Tensor:
        """A factor of zero gives zeros, whatever the gradient holds."""
        if self.factoring:
            return self.factoring.times(self.value, factor)
        return tf.math.multiply_no_nan(self.value, factor)

    def dense(self, factor: tf.Tensor) -> tf.Tensor:
        return tf.cast(self.times(factor), self.variable.dtype)

    def sparse_or_dense(self, factor: tf.Tensor) -> Sparse | tf.Tensor:
        table = self.factoring
        if isinstance(table, Lookups) and table.dtype == self.variable.dtype and can_step_tables():
            return table.sparse_times(self.value, factor)
        return self.dense(factor)


class Update:
    """Averages, clips and applies. Each replica runs it on the same sums, so they stay equal."""

    def __init__(self, model: Model, batch: BatchFunction, loss_scale: LossScale) -> None:
        self._batch = batch
        self.step = model.store.step
        self._loss_scale = loss_scale if batch.is_scaled else None
        self._summary_steps = model.config.save_summary_steps
        self._allowance = model.config.max_skipped_updates
        self.skipped = _internals.plain_variable(0, dtype=tf.int64, trainable=False)
        self.state = {"skipped_updates": self.skipped} | (
            loss_scale.state if batch.is_scaled else {}
        )
        inputs = [
            self.step,
            loss_scale.scale,
            *batch.moving,
            *(g.variable for g in batch.gradients),
        ]
        self.changing = list({id(v): v for v in inputs}.values())  # What the next batch must see.
        self.gauge_names = ["loss_scale"] if batch.is_scaled else []
        self._rates: list[tuple[tf.Variable, tf.Variable, Any]] = []
        self._optimizers: list[keras.Optimizer] = []
        scope = batch.trace.call.scope
        with scope.active():  # A learning rate may be a function of global_step().
            for index, goal in enumerate(batch.goals):
                reached = {id(g.variable): g.variable for g in batch.gradients if g.goal == index}
                variables = [scope.keras_variables.get(key, v) for key, v in reached.items()]
                optimizer = build_optimizer(
                    goal.optimizer, model.params, variables, self._optimizers
                )
                suffix = f"/{goal.name}" if goal.name else ""
                self._optimizers.append(optimizer)
                named = {str(model.store.name_of(variable)): variable for variable in variables}
                self.state |= optimizer_state(optimizer, f"optimizer{suffix}", named)
                self._note_rate(f"optimizer{suffix}")
                self.gauge_names += [f"gradient_norm{suffix}", f"learning_rate{suffix}"]
            specs = [tf.TensorSpec(shape, batch.dtype) for shape in batch.shapes]
            for at, factoring in batch.factorings.items():
                specs[at] = factoring.spec
            self._function = tf.function(self._update, autograph=False).get_concrete_function(
                specs, tf.TensorSpec([], tf.bool)
            )

    def __call__(self, sums: list[Any], has_input: Any, mirror: Mirror) -> tuple[Any, Any]:
        """Returns the Outcome, and the values of `gauge_names`."""
        return mirror.call(self._function, [sums, has_input])

    def keep_new_rates(self) -> None:
        """After a restore: a learning rate that the program has changed wins over the saved one."""
        for rate, initial, configured in self._rates:
            if initial.numpy() != configured:
                rate.assign(configured)
                initial.assign(configured)

    def _note_rate(self, prefix: str) -> None:
        """A hook may assign the rate, so the checkpoint also holds what it began as."""
        if (rate := self.state.get(f"{prefix}/learning_rate")) is not None:
            initial = _internals.plain_variable(rate.numpy(), trainable=False)
            self.state[f"{prefix}/initial_learning_rate"] = initial
            self._rates.append((rate, initial, rate.numpy()))

    def is_summary_step(self, mirror: Mirror | None = None) -> tf.Tensor:
        """Whether the coming update is one whose `tf.summary` calls are written."""
        if not self._summary_steps or not self._batch.trace.writes_summaries:
            return tf.constant(False)
        return ((mirror.of(self.step) if mirror else self.step) + 1) % self._summary_steps == 0

    def _update(self, sums: list[Any], has_input: tf.Tensor) -> tuple[Any, Any]:
        batch = self._batch
        totals, changes = sums[0], sums[1 : 1 + len(batch.moving)]
        averages = [
            self._average(index, totals, sums[1 + len(changes) :])
            for index in range(len(batch.goals))
        ]
        gauges = [self._loss_scale.scale.read_value()] if self._loss_scale else []
        for (_, _, norm), optimizer in zip(averages, self._optimizers, strict=True):
            gauges += [norm, optimizer.learning_rate]
        gauge_vector = tf.stack([tf.cast(gauge, tf.float64) for gauge in gauges])

        forward = [tf.gather(totals, batch.totals.loss_sums), *changes]
        forward_is_finite = tf.math.is_finite(tf.add_n([tf.reduce_sum(x) for x in forward]))
        finite = forward_is_finite & tf.math.is_finite(tf.add_n([norm for *_, norm in averages]))
        has_gradients = totals[BATCHES] > 0

        go = finite & has_gradients
        for variable, change in zip(batch.moving, changes, strict=True):
            mean = tf.math.divide_no_nan(change, tf.where(go, totals[BATCHES], 0))
            mean = mean if variable.dtype.is_floating else tf.round(mean)
            variable.assign_add(tf.cast(mean, variable.dtype), read_value=False)
        for average, optimizer in zip(averages, self._optimizers, strict=True):
            self._apply(optimizer, *average, go)
        outcome = Outcome.NOT_FINITE.value
        if self._allowance:
            outcome = tf.where(self.skipped < self._allowance, Outcome.SKIPPED.value, outcome)
        if self._loss_scale:
            overflowed = self._loss_scale.adjust(finite, has_gradients) & forward_is_finite
            outcome = tf.where(overflowed, Outcome.OVERFLOWED.value, outcome)
        outcome = tf.where(
            has_input, tf.where(finite, Outcome.APPLIED.value, outcome), Outcome.NO_INPUT.value
        )
        if self._allowance:
            self.skipped.assign_add(tf.cast(outcome == Outcome.SKIPPED.value, tf.int64))
        self.step.assign_add(tf.cast(outcome < Outcome.NOT_FINITE.value, tf.int64))
        return outcome, gauge_vector

    def _average(
        self, goal: int, totals: tf.Tensor, sums: list[Any]
    ) -> tuple[list[_Sum], tf.Tensor, tf.Tensor]:
        """A goal's gradients, the factor that makes them means, and their norm."""
        terms: dict[int, list[_Sum]] = {}
        for gradient, value in zip(self._batch.gradients, sums, strict=True):
            if gradient.goal == goal:
                one = _Sum(gradient.variable, value, gradient.factoring)
                terms.setdefault(gradient.weight_at, []).append(one)
        inverses = [tf.math.reciprocal_no_nan(totals[at]) for at in terms]
        if len(terms) == 1:  # The division then joins the clipping, and saves a pass.
            (gradients,), (factor,) = terms.values(), inverses
        else:
            means: dict[Any, list[tf.Tensor]] = {}
            for term, inverse in zip(terms.values(), inverses, strict=True):
                for one in term:
                    means.setdefault(one.variable.ref(), []).append(one.times(inverse))
            gradients = [_Sum(ref.deref(), tf.add_n(parts)) for ref, parts in means.items()]
            factor = tf.ones([], totals.dtype)
        norm = tf.sqrt(2 * tf.add_n([gradient.l2_loss() for gradient in gradients])) * factor
        return gradients, factor, norm

    def _apply(self, optimizer: Any, sums: list[_Sum], factor: Any, norm: Any, go: Any) -> None:
        if limit := self._batch.spec.clip_norm:
            factor *= tf.minimum(tf.cast(limit, norm.dtype) / norm, 1)
        factor = tf.where(go, factor, 0)
        keras_variables = self._batch.trace.call.scope.keras_variables
        variables = [keras_variables.get(id(one.variable), one.variable) for one in sums]
        if is_plain_adam(optimizer, variables):
            apply_plain_adam(
                optimizer, [one.sparse_or_dense(factor) for one in sums], variables, go
            )
            return
        gradients = [one.dense(factor) for one in sums]

        def apply() -> None:
            with fused(optimizer):
                optimizer.apply(gradients, variables)

        tf.cond(go, apply, lambda: None)
