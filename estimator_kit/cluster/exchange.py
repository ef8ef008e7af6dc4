"""Summing the replicas' contributions, inside a graph."""

import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import tensorflow as tf

from estimator_kit import _internals
from estimator_kit.model.factors import Factoring, Summed
from estimator_kit.model.packing import CPU_BUCKET_ELEMENTS, GPU_BUCKET_ELEMENTS, Packing

_DEVICE_GROUP = 7002
_MOST_SWAPPED_ELEMENTS = 2**16
_MERGES = {"Add": tf.add, "Max": tf.maximum}


def capacities(most_rows: int) -> list[int]:
    """The sizes to which rows are padded. They are few, since each needs a key of its own."""
    sizes = (m * 2**power for power in range(most_rows.bit_length()) for m in (2, 3))
    return [*sorted(size for size in sizes if size < most_rows), most_rows]


class Exchange:
    """One device's side. Every device must be given the same keys, and make the same call."""

    def __init__(self, device: str, replicas: int, keys: Iterator[int]) -> None:
        self._device = device
        self._replicas = replicas
        self._keys = keys
        self._is_gpu = tf.DeviceSpec.from_string(device).device_type == "GPU"
        self._tokens: list[tf.Variable] = []

    def sum(self, parts: Sequence[tf.Tensor], factorings: Mapping[int, Factoring]) -> list[Any]:
        """The parts, summed over all replicas. Those with a factoring are rows, and give Summed."""
        plain = [index for index in range(len(parts)) if index not in factorings]
        with tf.device(self._device):
            sums = dict(zip(plain, self._sum_dense([parts[i] for i in plain]), strict=True))
            if factorings:
                counts = tf.stack([tf.shape(parts[index])[0] for index in factorings])
                longest = self._reduce(tf.cast(counts, tf.float64), "Max")
                for index, count in zip(factorings, tf.unstack(longest), strict=True):
                    sums[index] = self._sum_rows(parts[index], count, factorings[index])
        return [sums[index] for index in range(len(parts))]

    def _sum_dense(self, tensors: list[tf.Tensor]) -> list[tf.Tensor]:
        if self._replicas == 1:
            return tensors
        limit = GPU_BUCKET_ELEMENTS if self._is_gpu else CPU_BUCKET_ELEMENTS
        packing = Packing([tensor.shape for tensor in tensors], limit)
        # The backward pass fills the last bucket first, which then travels while the pass goes on.
        sums = [self._reduce(buffer) for buffer in reversed(packing.pack(tensors))]
        return packing.unpack(sums[::-1])

    def _sum_rows(self, rows: tf.Tensor, longest: tf.Tensor, factoring: Factoring) -> Summed:
        return tf.cond(
            longest <= factoring.most_rows,
            lambda: factoring.as_rows(self._gather(rows, longest, capacities(factoring.most_rows))),
            lambda: factoring.as_dense(self._reduce(factoring.expand(rows))),
        )

    def _reduce(self, tensor: tf.Tensor, merge_op: str = "Add") -> tf.Tensor:
        if self._replicas == 1:
            return tensor
        is_small = tensor.shape.num_elements() <= _MOST_SWAPPED_ELEMENTS
        if self._replicas == 2 and is_small and not self._is_gpu:  # One hop, for the ring's two.
            both = self._collective(tf.raw_ops.CollectiveGatherV2, tensor[None], next(self._keys))
            merged = _MERGES[merge_op](*tf.unstack(both, 2))
            merged.set_shape(tensor.shape)
            return merged
        reduce = functools.partial(tf.raw_ops.CollectiveReduceV2, merge_op=merge_op, final_op="Id")
        return self._collective(reduce, tensor, next(self._keys))

    def _gather(self, rows: tf.Tensor, longest: tf.Tensor, sizes: list[int]) -> tf.Tensor:
        if self._replicas == 1:
            return rows
        choice = tf.reduce_sum(tf.cast(tf.constant(sizes, tf.float64) < longest, tf.int32))
        key = tf.gather(list(itertools.islice(self._keys, len(sizes))), choice)
        padded = tf.pad(rows, [[0, tf.gather(sizes, choice) - tf.shape(rows)[0]], [0, 0]])
        gathered = self._collective(tf.raw_ops.CollectiveGatherV2, padded, key)
        gathered.set_shape([None, rows.shape[1]])
        return gathered

    def _collective(self, op: Callable[..., tf.Tensor], tensor: tf.Tensor, key: Any) -> tf.Tensor:
        # A graph runs collectives one by one unless they have different tokens. Devices must not
        # wait for each other, whereas NCCL needs one order within each device.
        if not (self._is_gpu and self._tokens):
            with tf.init_scope(), tf.device(self._device):
                self._tokens.append(_internals.plain_variable(0.0, trainable=False))
        return op(
            input=tensor,
            group_size=self._replicas,
            group_key=_DEVICE_GROUP,
            instance_key=key,
            ordering_token=[self._tokens[-1].handle],
            communication_hint="nccl" if self._is_gpu else "ring",
        )
