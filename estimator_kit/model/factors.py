"""Large gradients that are far smaller as the rows that they are made from.

An embedding's gradient has a row for each id looked up. A dense layer's is inputsᵀ @ slopes,
with a row of each per example. Rows add up by concatenation, and a row of zeros adds nothing.
"""

import abc
from dataclasses import dataclass
from typing import Any, NamedTuple

import tensorflow as tf

from estimator_kit.core.sharding import Share

_LEAST_ELEMENTS = 2**20
_ID_BASE = 2**20  # An id travels as two digits, since a float32 cannot hold a large one.
_MOST_PRODUCT_ROWS = 512
_LEAST_SURVIVING_SHARE = 0.02  # Of terms that cancel. Below it, rounding would show in their sum.


class Summed(NamedTuple):
    """A factored gradient, summed over the replicas. One of its two forms is empty."""

    rows: tf.Tensor
    dense: tf.Tensor


class Sparse(NamedTuple):
    """An embedding's gradient: the rows of distinct ids, unless the dense form is not empty."""

    rows: tf.IndexedSlices
    dense: tf.Tensor


@dataclass(frozen=True)
class Factoring(abc.ABC):
    shape: tf.TensorShape  # Of the variable.
    dtype: tf.DType
    replicas: int

    @property
    @abc.abstractmethod
    def width(self) -> int: ...

    @property
    @abc.abstractmethod
    def most_rows(self) -> int:
        """Beyond this many from each replica, the dense form is the cheaper one."""

    @abc.abstractmethod
    def expand(self, rows: tf.Tensor, factor: Any = 1.0) -> tf.Tensor:
        """The dense gradient, times `factor`."""

    @abc.abstractmethod
    def _half_square(self, rows: tf.Tensor) -> tf.Tensor: ...

    @property
    def spec(self) -> Summed:
        shapes = [None, self.width], [None, self.shape[1]]
        return Summed(*(tf.TensorSpec(shape, self.dtype) for shape in shapes))

    def no_rows(self) -> tf.Tensor:
        return tf.zeros([0, self.width], self.dtype)

    def as_rows(self, rows: tf.Tensor) -> Summed:
        return Summed(rows, tf.zeros([0, self.shape[1]], self.dtype))

    def as_dense(self, dense: tf.Tensor) -> Summed:
        return Summed(self.no_rows(), dense)

    def l2_loss(self, summed: Summed) -> tf.Tensor:
        return tf.nn.l2_loss(summed.dense) + self._half_square(summed.rows)

    def times(self, summed: Summed, factor: tf.Tensor) -> tf.Tensor:
        rows = tf.math.multiply_no_nan(summed.rows, tf.cast(factor != 0, self.dtype))
        product = tf.cond(
            tf.size(summed.dense, tf.int64) > 0,
            lambda: tf.math.multiply_no_nan(summed.dense, factor),
            lambda: self.expand(rows, factor),
        )
        product.set_shape(self.shape)
        return product


class Lookups(Factoring):
    """A row is an id and the gradient of its vector."""

    @property
    def width(self) -> int:
        return 2 + self.shape[1]

    @property
    def most_rows(self) -> int:
        return self.shape.num_elements() // (self.width * self.replicas)

    def expand(self, rows: tf.Tensor, factor: Any = 1.0) -> tf.Tensor:
        ids, values = self._split(rows)
        return tf.math.unsorted_segment_sum(values * factor, ids, self.shape[0])

    def as_rows(self, rows: tf.Tensor) -> Summed:
        """Merges the rows of each id, and drops ids outside the table, which a GPU lets pass."""
        ids, values = self._split(rows)
        is_inside = (ids >= 0) & (ids < self.shape[0])
        values = tf.where(is_inside[:, None], values, 0)
        distinct, places = tf.unique(tf.where(is_inside, ids, 0))
        # A GPU adds in no fixed order. The spare digits keep the replicas from drifting apart.
        sums = tf.math.unsorted_segment_sum(tf.cast(values, tf.float64), places, tf.size(distinct))
        parts = [tf.cast(part, self.dtype) for part in (_digits(distinct), sums)]
        return super().as_rows(tf.concat(parts, axis=1))

    def sparse_times(self, summed: Summed, factor: tf.Tensor) -> Sparse:
        """As `times`, but rows stay rows."""
        ids, values = self._split(summed.rows)
        values, dense = (tf.math.multiply_no_nan(part, factor) for part in (values, summed.dense))
        return Sparse(tf.IndexedSlices(values, ids), dense)

    def _half_square(self, rows: tf.Tensor) -> tf.Tensor:
        return tf.nn.l2_loss(rows[:, 2:])

    def _split(self, rows: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        high, low = tf.unstack(tf.cast(rows[:, :2], tf.int64), axis=1)
        return high * _ID_BASE + low, rows[:, 2:]


class Products(Factoring):
    """A row is an example's inputs, and the slopes of the loss at its outputs."""

    @property
    def width(self) -> int:
        return sum(self.shape)

    @property
    def most_rows(self) -> int:
        # Every replica multiplies all rows, so they must save much, and be few.
        each = self.shape.num_elements() // (self.width * max(8, 4 * self.replicas))
        return min(each, _MOST_PRODUCT_ROWS // self.replicas)

    def expand(self, rows: tf.Tensor, factor: Any = 1.0) -> tf.Tensor:
        inputs, slopes = tf.split(rows, list(self.shape), axis=1)
        return tf.matmul(inputs, slopes * factor, transpose_a=True)

    def _half_square(self, rows: tf.Tensor) -> tf.Tensor:
        inputs, slopes = (
            tf.matmul(part, part, transpose_b=True)
            for part in tf.split(rows, list(self.shape), axis=1)
        )
        terms = inputs * slopes
        square = tf.reduce_sum(terms)
        return tf.cond(
            square >= _LEAST_SURVIVING_SHARE * tf.reduce_sum(tf.abs(terms)),
            lambda: square / 2,
            lambda: tf.nn.l2_loss(self.expand(rows)),
        )


def factor_gradient(
    gradient: Any, weight: Any, variable: tf.Variable, dtype: tf.DType, share: Share
) -> tuple[Factoring, tf.Tensor] | None:
    """A gradient times `weight` as rows, if that can pay. A weight of zero silences NaN."""
    if variable.shape.rank != 2 or variable.shape.num_elements() < _LEAST_ELEMENTS:
        return None
    kind: type[Factoring]
    if isinstance(gradient, tf.IndexedSlices):
        kind, left, right = Lookups, _digits(tf.cast(gradient.indices, tf.int64)), gradient.values
    elif _is_product(gradient) and not tf.config.list_logical_devices("GPU"):
        # On GPUs, the dense form's exchange hides behind the backward pass.
        kind, (left, right) = Products, gradient.op.inputs
    else:
        return None
    factoring = kind(variable.shape, dtype, share.replicas)
    # All workers must decide alike, and those that read their own input may differ in its shape.
    known_rows = right.shape[0] if share.shared_stream or share.workers == 1 else None
    if (known_rows or 1) > factoring.most_rows:
        return None
    left, right = tf.cast(left, dtype), tf.cast(right, dtype)
    if weight is not None:
        left = tf.math.multiply_no_nan(left, tf.cast(weight != 0, dtype))
        right = tf.math.multiply_no_nan(right, weight)
    rows = tf.concat([left, right], axis=1)
    rows.set_shape([None, factoring.width])
    return factoring, rows


def _digits(ids: tf.Tensor) -> tf.Tensor:
    return tf.stack([ids // _ID_BASE, ids % _ID_BASE], axis=1)


def _is_product(gradient: tf.Tensor) -> bool:
    op = gradient.op
    return op.type == "MatMul" and op.get_attr("transpose_a") and not op.get_attr("transpose_b")
