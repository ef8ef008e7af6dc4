"""Many tensors as a few flat buffers, so that an exchange costs few messages."""

from collections.abc import Sequence

import tensorflow as tf

CPU_BUCKET_ELEMENTS = 2**19  # gRPC copies a message several times, which is cheapest in cache.
GPU_BUCKET_ELEMENTS = 6 * 2**20  # NCCL needs larger messages than gRPC to fill a link.
_ALIGNMENT = 16  # TensorFlow copies the parts of a buffer unless all sizes divide by this.


def buckets_of(sizes: Sequence[int], limit: int) -> list[list[int]]:
    """Groups the indices of tensors. One of `limit` elements or more stays alone, and uncopied."""
    buckets: list[list[int]] = [[]]
    small, filled = buckets[0], 0
    for index, size in enumerate(sizes):
        if size >= limit:
            buckets.append([index])
            continue
        if filled + size > limit and small:
            small, filled = [], 0
            buckets.append(small)
        small.append(index)
        filled += size
    return [bucket for bucket in buckets if bucket]


class Packing:
    def __init__(self, shapes: Sequence[tf.TensorShape], limit: int) -> None:
        self._shapes = [tf.TensorShape(shape) for shape in shapes]
        self._sizes = [shape.num_elements() for shape in self._shapes]
        self._buckets = buckets_of(self._sizes, limit)
        self._padded = list(self._sizes)
        for index in (index for bucket in self._buckets if bucket[1:] for index in bucket):
            self._padded[index] += -self._sizes[index] % _ALIGNMENT
        self.sizes = [sum(self._padded[index] for index in bucket) for bucket in self._buckets]

    def pack(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        def parts(index: int) -> list[tf.Tensor]:
            tensor, gap = tensors[index], self._padded[index] - self._sizes[index]
            flat = tensor if tensor.shape.rank == 1 else tf.reshape(tensor, [-1])
            return [flat, tf.zeros([gap], flat.dtype)] if gap else [flat]

        return [tf.concat([p for i in bucket for p in parts(i)], 0) for bucket in self._buckets]

    def unpack(self, buffers: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        tensors = {}
        for bucket, buffer in zip(self._buckets, buffers, strict=True):
            parts = tf.split(buffer, [self._padded[i] for i in bucket]) if bucket[1:] else [buffer]
            for index, part in zip(bucket, parts, strict=True):
                size, shape = self._sizes[index], self._shapes[index]
                flat = part if size == self._padded[index] else part[:size]
                tensors[index] = flat if flat.shape == shape else tf.reshape(flat, shape)
        return [tensors[index] for index in range(len(tensors))]


def byte_size(variables: Sequence[tf.Variable]) -> int:
    return sum(variable.shape.num_elements() * variable.dtype.size for variable in variables)


def to_bytes(variables: Sequence[tf.Variable]) -> tf.Tensor:
    """The values of variables of any numeric types, as one uint8 vector."""
    values = [tf.cast(v, tf.uint8) if v.dtype.is_bool else v for v in variables]
    parts = [tf.reshape(tf.bitcast(value, tf.uint8), [-1]) for value in values]
    return tf.concat([tf.zeros([0], tf.uint8), *parts], 0)


def assign_bytes(variables: Sequence[tf.Variable], content: tf.Tensor) -> None:
    parts = (
        tf.split(content, [byte_size([variable]) for variable in variables]) if variables else []
    )
    for variable, part in zip(variables, parts, strict=True):
        dtype = variable.dtype
        value = tf.reshape(part, [-1, dtype.size]) if dtype.size > 1 else part
        value = tf.cast(value, dtype) if dtype.is_bool else tf.bitcast(value, dtype)
        variable.assign(tf.reshape(value, variable.shape), read_value=False)
