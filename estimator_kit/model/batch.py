"""What one batch contributes to an update or to an evaluation."""

from dataclasses import dataclass
from typing import Any

import tensorflow as tf

from estimator_kit.core.config import ModeKeys
from estimator_kit.core.errors import UsageError
from estimator_kit.core.sharding import Share
from estimator_kit.data.elements import count_rows, with_rows
from estimator_kit.model.factors import Factoring, factor_gradient
from estimator_kit.model.flipping import flip_products
from estimator_kit.model.goals import Goal, goals_of
from estimator_kit.model.loss_scale import LossScale
from estimator_kit.model.losses import Term
from estimator_kit.model.mirrors import Mirror
from estimator_kit.model.model import Call, Model, Summaries
from estimator_kit.model.totals import Totals

_ALONE = Share(workers=1, rank=0, devices=1, shared_stream=True)
_PROBE_ROWS = 1009  # A batch size that no other axis is likely to have.


@dataclass(frozen=True)
class Gradient:
    """The meaning of one gradient in a contribution."""

    goal: int
    variable: tf.Variable
    weight_at: int  # Where the totals hold the count that it is summed over.
    factoring: Factoring | None  # If it is given as rows.


class BatchFunction:
    """One replica's model_fn, as a function from a batch to a list of tensors that add up.

    The list holds the totals and, in training, the change of each moving variable and the
    gradients, each multiplied by its count.
    """

    def __init__(
        self,
        model: Model,
        mode: str,
        element_spec: Any,
        *,
        salt: object = None,
        summaries: Summaries | None = None,
        loss_scale: LossScale | None = None,
        share: Share = _ALONE,
    ) -> None:
        self._share = share
        self._model = model
        self._mode = mode
        self._loss_scale = loss_scale
        self.trace = model.trace(mode, element_spec, self._finish, salt=salt, summaries=summaries)
        self.spec, self.variables = self.trace.call.spec, self.trace.call.variables
        self._function = self.trace.function
        self._written = self.trace.written_variables()
        self.moving = self._written if mode == ModeKeys.TRAIN else []
        for variable in self.moving:
            if not variable.dtype.is_numeric:
                raise UsageError(
                    f"model_fn assigns {model.store.name_of(variable)}, whose type "
                    f"{variable.dtype.name} cannot be averaged over replicas. Make it a number."
                )
        variables = [*self.moving, *(gradient.variable for gradient in self.gradients)]
        self.shapes = [self._function.structured_outputs[0].shape, *(v.shape for v in variables)]
        placed = enumerate(self.gradients, 1 + len(self.moving))
        self.factorings = {at: gradient.factoring for at, gradient in placed if gradient.factoring}
        self._without_summaries = None
        if model.config.xla and self.trace.writes_summaries:
            # XLA cannot write summaries, so the few batches that do run without it.
            self._without_summaries = BatchFunction(
                model, mode, element_spec, salt=salt, loss_scale=loss_scale
            )
        elif model.config.xla:
            self._function = _compiled(self._function)

    def __call__(self, batch: Any, number: tf.Tensor, record: Any, mirror: Mirror) -> list[Any]:
        arguments = (batch, number, tf.convert_to_tensor(record), mirror)
        if (quiet := self._without_summaries) is None:
            return self._run(*arguments)
        return tf.cond(arguments[2], lambda: self._run(*arguments), lambda: quiet(*arguments))

    def _run(self, batch: Any, number: tf.Tensor, record: tf.Tensor, mirror: Mirror) -> list[Any]:
        with tf.device(mirror.device):
            self.trace.seed_layers(number, mirror)
            for state in self.trace.call.scope.metric_states.values():
                mirror.of(state).assign(tf.zeros(state.shape, state.dtype), read_value=False)
            before = {id(variable): mirror.of(variable).read_value() for variable in self._written}
            totals, *gradients = mirror.call(self._function, [batch, number, record])
            changes = [tf.cast(mirror.of(v) - before[id(v)], self.dtype) for v in self.moving]
            # Each batch starts from the same statistics, so the cluster's shape has no say.
            for variable in self._written:
                mirror.of(variable).assign(before[id(variable)], read_value=False)
        return [totals, *changes, *gradients]

    def zeros(self) -> list[tf.Tensor]:
        """The contribution of no batch."""
        return [
            self.factorings[at].no_rows() if at in self.factorings else tf.zeros(shape, self.dtype)
            for at, shape in enumerate(self.shapes)
        ]

    def _finish(self, call: Call) -> list[tf.Tensor]:
        rows = count_rows(call.batch)
        self.goals, losses = goals_of(call.spec, call.scope, call.variables, rows)
        self.totals = Totals(rows, losses, call.spec.eval_metric_ops or {})
        call.scope.metric_states |= {id(state): state for state in self.totals.states}
        wide = any(variable.dtype == tf.float64 for variable in call.variables.values())
        self.dtype = tf.float64 if wide or self._mode == ModeKeys.EVAL else tf.float32
        self.gradients: list[Gradient] = []
        outputs = [self.totals.vector(self.dtype)]
        if call.scope.tape:
            graph = tf.compat.v1.get_default_graph()
            ops = graph.get_operations()
            self.is_scaled = any(out.dtype == tf.float16 for op in ops for out in op.outputs)
            # Rows would pile up under accumulation, and XLA compiles anew for each count of them.
            is_one_round = max(call.spec.sync_replicas, 0) in (0, self._share.replicas)
            self._may_factor = is_one_round and not self._model.config.xla
            with call.scope.tape.stop_recording():
                for index, goal in enumerate(self.goals):
                    outputs += self._differentiate(call.scope.tape, index, goal)
                if not self._model.config.xla:
                    flip_products(graph)
        return outputs

    def _differentiate(self, tape: tf.GradientTape, index: int, goal: Goal) -> list[tf.Tensor]:
        if not goal.variables:
            raise UsageError(
                "model_fn uses no trainable variable, so there is nothing to train. Make its "
                "layers inside model_fn, and leave at least one trainable."
            )
        outputs = []
        for term in goal.terms:
            seed, factor = self._seed_and_factor(term)
            gradients = tape.gradient(term.mean, goal.variables, seed)
            for variable, found in zip(goal.variables, gradients, strict=True):
                if found is not None:
                    factoring, gradient = self._weighted(found, factor, variable)
                    weight_at = self.totals.weight_at(term)
                    self.gradients.append(Gradient(index, variable, weight_at, factoring))
                    outputs.append(gradient)
        if not outputs:
            subject = f"The loss of {goal.name!r}" if goal.name else "The loss"
            raise UsageError(
                f"{subject} does not depend on any trainable variable. Compute it from the "
                "model's outputs, with no argmax, cast to integers or stop_gradient between."
            )
        return outputs

    def _seed_and_factor(self, term: Term) -> tuple[tf.Tensor, tf.Tensor | None]:
        # The count costs nothing as the backward pass's seed. It comes afterwards where it could
        # overflow float16, or be a zero that must silence the NaN of an empty mean.
        if self.is_scaled and self._loss_scale:
            seed = tf.cast(self._loss_scale.scale, term.mean.dtype)
            return seed, tf.cast(term.weight / seed, self.dtype)
        if term.may_be_empty:
            return tf.ones_like(term.mean), tf.cast(term.weight, self.dtype)
        return term.weight, None

    def _weighted(
        self, found: Any, factor: tf.Tensor | None, variable: tf.Variable
    ) -> tuple[Factoring | None, tf.Tensor]:
        if self._may_factor and (
            factored := factor_gradient(found, factor, variable, self.dtype, self._share)
        ):
            return factored
        gradient = tf.cast(_dense(found, variable), self.dtype)
        if factor is not None:
            gradient = tf.math.multiply_no_nan(gradient, factor)
        gradient.set_shape(variable.shape)
        return None, gradient


def _compiled(function: Any) -> Any:
    jitted = tf.function(lambda *args: function(*args), jit_compile=True, autograph=False)
    return jitted.get_concrete_function(*function.structured_input_signature[0])


def _dense(gradient: Any, variable: tf.Variable) -> tf.Tensor:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.math.unsorted_segment_sum(gradient.values, gradient.indices, variable.shape[0])
    return gradient


def reject_broadcasts(model: Model, function: BatchFunction, element_spec: Any) -> None:
    """Raises if a loss or metric has the batch axis twice, as [n] against [n, 1] gives."""

    def suspects(call: Call) -> dict[str, tf.TensorShape]:
        spec = call.spec
        losses = [spec.loss, *(objective.loss for objective in (spec.objectives or {}).values())]
        named = [("The loss", loss) for loss in tf.nest.flatten(losses)]
        named += [(f"The metric {k!r}", v) for k, v in (spec.eval_metric_ops or {}).items()]
        return {
            name: tensor.shape
            for name, tensor in named
            if isinstance(tensor, tf.Tensor)
            and (tensor.shape.rank or 0) > 1
            and tensor.shape[0] in tensor.shape[1:].as_list()
        }

    if not suspects(function.trace.call):
        return
    try:
        probe = model.trace(function.spec.mode, with_rows(element_spec, _PROBE_ROWS), lambda _: [])
    except Exception:  # This model_fn needs its own batch size, so the shapes must decide.
        return
    for name, shape in suspects(probe.call).items():
        if shape[0] == _PROBE_ROWS:
            raise UsageError(
                f"{name} has shape [n, n] for a batch of n: a tensor of shape [n] was broadcast "
                "against one of [n, 1]. Give both the same shape, with tf.squeeze or tf.reshape."
            )
