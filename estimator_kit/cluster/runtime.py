"""Setting up TensorFlow's devices and server, which a process can do only once."""

import logging
import os
from typing import Any

import tensorflow as tf

from estimator_kit import _internals, _request_ids
from estimator_kit.core.errors import KitError, UsageError
from estimator_kit.core.noise import wants_quiet
from estimator_kit.core.topology import Topology

HOST = "/device:CPU:0"


def is_networked(topology: Topology) -> bool:
    """An evaluator needs only the model_dir, and so does a worker that has just an evaluator."""
    return topology.role != "evaluator" and len(topology.workers) + len(topology.ps) > 1


def start_runtime(topology: Topology) -> tuple[list[str], Any]:
    """Returns this task's devices, and the strategy or server that must stay alive."""
    if wants_quiet():
        _quieten()
    if not _internals.runtime_has_started():
        _choose_gpus(topology)
    elif is_networked(topology) and topology.role == "worker":
        raise UsageError(
            "TensorFlow ran an op before the cluster started. Call estimator_kit.init() first, "
            "before making any tensor, model, optimizer or dataset, or make them inside "
            "model_fn and input_fn."
        )
    try:
        server = _start_server(topology) if is_networked(topology) else None
    except (tf.errors.UnknownError, tf.errors.InvalidArgumentError) as error:
        raise KitError(
            f"{topology.task} cannot listen at {topology.task.address}: {error.message}. "
            "Is the port in use?"
        ) from None
    devices = tf.config.list_logical_devices("GPU") or tf.config.list_logical_devices("CPU")
    return [device.name for device in devices], server


def _quieten() -> None:
    """Drops TensorFlow's own INFO lines, but not the program's."""
    home = os.path.dirname(tf.__file__) + os.sep
    if (level := os.environ.get("TF_CPP_MIN_LOG_LEVEL")) in ("1", "2", "3"):
        _internals.set_native_log_level(int(level))
    tf.get_logger().setLevel(max(tf.get_logger().level, logging.WARNING))
    logging.getLogger("absl").addFilter(
        lambda record: record.levelno > logging.INFO or not record.pathname.startswith(home)
    )


def _choose_gpus(topology: Topology) -> None:
    gpus = tf.config.get_visible_devices("GPU")
    if topology.role == "ps":
        gpus = []
    elif len(gpus) >= topology.local_tasks > 1 and _sees_whole_node(len(gpus)):
        each = len(gpus) // topology.local_tasks
        gpus = gpus[topology.local_rank * each :][:each]
    tf.config.set_visible_devices(gpus, "GPU")
    # TensorFlow refuses growth on a GPU with a memory limit, and a mix of both kinds.
    if not any(map(tf.config.get_logical_device_configuration, gpus)):
        for gpu in gpus:
            tf.config.experimental.set_memory_growth(gpu, True)


def _sees_whole_node(gpus: int) -> bool:
    """False where Slurm has already given each task its own GPUs."""
    if os.environ.get("SLURM_GPUS_PER_TASK") or "gpu" in os.environ.get("SLURM_TRES_PER_TASK", ""):
        return False
    return gpus >= int(os.environ.get("SLURM_GPUS_ON_NODE") or 0)


def _start_server(topology: Topology) -> Any:
    _request_ids.use_shared_generator()
    if topology.role == "ps":
        index = topology.ps.index(topology.task)
        own = tf.train.ClusterSpec({"ps": {index: topology.task.address}})
        config = tf.compat.v1.ConfigProto(device_count={"GPU": 0})
        return tf.distribute.Server(own, "ps", index, "grpc", config)
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
        tf.train.ClusterSpec({"worker": [task.address for task in topology.workers]}),
        task_type="worker",
        task_id=topology.rank,
        rpc_layer="grpc",
    )
    return _internals.without_coordination(
        lambda: tf.distribute.MultiWorkerMirroredStrategy(resolver)
    )
