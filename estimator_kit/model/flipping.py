"""Computes rows @ matrixᵀ as (matrix @ rowsᵀ)ᵀ, for a few rows and a large matrix on a CPU.

The backward pass of a dense layer is such a product. TensorFlow's CPU kernels take up to four
times as long when the large operand is the transposed one.
"""

import tensorflow as tf

from estimator_kit import _internals

_LEAST_ELEMENTS = 2**20
_LEAST_ROWS, _MOST_ROWS = 16, 128
_LEAST_SIDE_PER_ROW = 8  # Or transposing the result costs more than the flip saves.


def flip_products(graph: tf.Graph) -> None:
    """Rewrites a trace in progress. The products that it replaces are pruned when it runs."""
    # Debug ops run in the order in which they were made, so a late one would close a cycle.
    if tf.config.list_logical_devices("GPU") or _internals.ops_are_debugged():
        return
    for op in graph.get_operations():
        if _may_gain(op):
            with tf.device(op.device), tf.control_dependencies(op.control_inputs):
                _internals.replace_tensor(op.outputs[0], _product(*op.inputs))


def _may_gain(op: tf.Operation) -> bool:
    if op.type != "MatMul" or op.get_attr("transpose_a") or not op.get_attr("transpose_b"):
        return False
    matrix, count = op.inputs[1], op.outputs[0].shape[0]
    if matrix.dtype != tf.float32 or (matrix.shape.num_elements() or 0) < _LEAST_ELEMENTS:
        return False
    return _LEAST_ROWS <= (_LEAST_ROWS if count is None else count) <= _most_rows(matrix)


def _most_rows(matrix: tf.Tensor) -> int:
    return min(_MOST_ROWS, min(matrix.shape) // _LEAST_SIDE_PER_ROW)


def _product(rows: tf.Tensor, matrix: tf.Tensor) -> tf.Tensor:
    def flipped() -> tf.Tensor:
        return tf.transpose(tf.matmul(matrix, rows, transpose_b=True))

    def usual() -> tf.Tensor:
        return tf.matmul(rows, matrix, transpose_b=True)

    if rows.shape.rank and rows.shape[0] is not None:
        return flipped()
    count = tf.shape(rows)[0]
    return tf.cond((count >= _LEAST_ROWS) & (count <= _most_rows(matrix)), flipped, usual)
