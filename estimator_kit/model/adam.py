"""Adam's step as one kernel per variable."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf

from estimator_kit import _internals
from estimator_kit.model.factors import Sparse
from estimator_kit.model.table_adam import step_table

# What Keras does around the step, and the kernel does not.
_EXTRAS = (
    "weight_decay",
    "clipnorm",
    "clipvalue",
    "global_clipnorm",
    "use_ema",
    "loss_scale_factor",
    "gradient_accumulation_steps",
)


def _fits_kernel(optimizer: keras.Optimizer) -> bool:
    kinds = (keras.optimizers.Adam, keras.optimizers.AdamW)
    return type(optimizer) in kinds and not optimizer.amsgrad


def is_plain_adam(optimizer: keras.Optimizer, variables: Sequence[Any]) -> bool:
    """Whether the kernel is all that the optimizer would run."""
    options = [getattr(optimizer, name) for name in _EXTRAS]
    for name in ("constraint", "overwrite_with_gradient"):
        options += [getattr(variable, name, None) for variable in variables]
    return _fits_kernel(optimizer) and not any(options)


def apply_plain_adam(
    adam: keras.optimizers.Adam, gradients: Sequence[Any], variables: Sequence[Any], go: tf.Tensor
) -> None:
    """Changes nothing if `go` is false and the gradients are zero.

    A branch around the step would cost four graph nodes per variable, at every step.
    """
    step = _Step(adam, adam.learning_rate, go)
    for gradient, variable in zip(gradients, variables, strict=True):
        step(gradient, _internals.backing_variable(variable))
    count = _internals.backing_variable(adam.iterations)
    count.assign_add(tf.cast(go, count.dtype), read_value=False)


@contextmanager
def fused(optimizer: keras.Optimizer) -> Iterator[None]:
    """Puts the kernel inside `optimizer.apply`, which still does decay, EMA and constraints."""
    if not _fits_kernel(optimizer):
        yield
        return
    steps: dict[tf.Graph, _Step] = {}

    def update_step(gradient: tf.Tensor, variable: tf.Variable, learning_rate: Any) -> None:
        graph = tf.compat.v1.get_default_graph()
        steps.setdefault(graph, _Step(optimizer, learning_rate, None))(gradient, variable)

    optimizer.update_step = update_step
    try:
        yield
    finally:
        del optimizer.update_step


class _Step:
    def __init__(self, adam: keras.optimizers.Adam, rate: Any, go: tf.Tensor | None) -> None:
        self._adam, self._rate, self._go = adam, rate, go
        self._constants: dict[tf.DType, dict[str, tf.Tensor]] = {}

    def __call__(self, gradient: Sparse | tf.Tensor, variable: tf.Variable) -> None:
        if variable.dtype not in self._constants:
            self._constants[variable.dtype] = self._constants_in(variable.dtype)
        m, v = _internals.adam_moments(self._adam, variable)
        for used in (variable, m, v):  # A raw op does not say which variables it uses.
            tf.compat.v1.get_default_graph().watch_variable(used)
        constants = self._constants[variable.dtype]

        def run_kernel(dense: tf.Tensor) -> None:
            handles = {"var": variable.handle, "m": m.handle, "v": v.handle}
            tf.raw_ops.ResourceApplyAdam(grad=dense, **handles, **constants)

        if isinstance(gradient, Sparse):
            tf.cond(
                tf.size(gradient.dense, tf.int64) > 0,
                lambda: run_kernel(gradient.dense),
                lambda: step_table(gradient.rows, variable, m, v, constants),
            )
        else:
            run_kernel(gradient)

    def _constants_in(self, dtype: tf.DType) -> dict[str, tf.Tensor]:
        def number(value: Any) -> tf.Tensor:
            return tf.constant(value, dtype) if isinstance(value, float) else tf.cast(value, dtype)

        adam = self._adam
        betas = [number(adam.beta_1), number(adam.beta_2)]
        powers = tf.unstack(tf.stack(betas) ** number(adam.iterations + 1))
        settings = tf.stack([number(self._rate), *betas, number(adam.epsilon)])
        if self._go is not None:  # The moments then keep their values, and the weights too.
            settings = tf.where(self._go, settings, tf.constant([0, 1, 1, 1], dtype))
        names = ("lr", "beta1", "beta2", "epsilon", "beta1_power", "beta2_power")
        return dict(zip(names, [*tf.unstack(settings), *powers], strict=True))
