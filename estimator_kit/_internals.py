"""Every private TensorFlow and Keras API that the native kit uses, each with its reason.

The tests run each of them, and tests/test_internals.py pins down the subtler ones.
"""

import base64
import collections
import ctypes
import gc
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, Protocol
from unittest import mock

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from keras.src.random.seed_generator import GLOBAL_SEED_GENERATOR
from tensorflow.core.protobuf import struct_pb2
from tensorflow.python.distribute.collective_all_reduce_strategy import CollectiveAllReduceExtended
from tensorflow.python.eager import context, lift_to_graph
from tensorflow.python.framework import auto_control_deps_utils, config
from tensorflow.python.ops import resource_variable_ops, summary_ops_v2, variable_scope
from tensorflow.python.saved_model import nested_structure_coder
from tensorflow.python.trackable import resource
from tensorflow.python.training import checkpoint_state_pb2

# The public readers of a `checkpoint` file warn about relative paths and hide parse errors.
CheckpointState = checkpoint_state_pb2.CheckpointState

# --- Traced functions

_made: weakref.WeakValueDictionary[int, tf.Variable] = weakref.WeakValueDictionary()


def call_with_captures(function: Any, args: Sequence[Any], captures: Sequence[Any]) -> Any:
    """Calls a concrete function on other variables, which is how a device gets its own copies."""
    return function._call_flat(list(args), captured_inputs=list(captures))


def call_on_iterator(function: Any, iterator: tf.data.Iterator, *values: Any) -> Any:
    """A usual call checks its arguments, which takes as long as two steps of a small model."""
    args = [iterator._iterator_resource, *map(tf.constant, values)]
    return call_with_captures(function, args, function.captured_inputs)


def variables_in(graph: Any) -> list[tf.Variable]:
    """The variables that a trace has used so far, in the order of first use."""
    known = {id(variable.handle): variable for variable in graph._watched_variables}
    handles = [handle for handle in graph.external_captures if _is_variable_handle(handle)]
    # The graph is not told of a variable that is only written, or given to a raw op.
    known |= {id(handle): v for handle in handles if (v := _made.get(id(handle))) is not None}
    if any(id(handle) not in known for handle in handles):
        known |= {
            id(getattr(v, "_handle", None)): v
            for v in _all_objects(resource_variable_ops.ResourceVariable)
        }
    return [known[id(handle)] for handle in handles if id(handle) in known]


def _is_variable_handle(tensor: tf.Tensor) -> bool:
    data = getattr(tensor, "_handle_data", None)
    return tensor.dtype == tf.resource and bool(data and len(data.shape_and_type) == 1)


def _all_objects(kind: type) -> list[Any]:
    return [found for found in gc.get_objects() if issubclass(type(found), kind)]


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """`tf.function` could convert it too, but would trace it in a graph of its own."""
    autograph = tf.__internal__.autograph
    return autograph.tf_convert(function, autograph.control_status_ctx())


def written_variables(function: Any) -> list[tf.Variable]:
    """The variables that a concrete function assigns, such as moving statistics."""
    graph = function.graph
    read_only = set(auto_control_deps_utils.get_read_only_resource_input_indices_graph(graph))
    first = len(graph.inputs) - len(function.captured_inputs)
    written = {id(h) for i, h in enumerate(function.captured_inputs, first) if i not in read_only}
    return [variable for variable in variables_in(graph) if id(variable.handle) in written]


def evaluate_now(tensor: tf.Tensor) -> tf.Tensor | None:
    """The value of a tensor of a trace in progress; None if it depends on the trace's arguments."""

    def lifted() -> tf.Tensor:
        graph = tf.compat.v1.get_default_graph()
        copies = lift_to_graph.lift_to_graph([tensor], graph, handle_captures=True)
        return copies[tensor]

    with tf.init_scope():
        try:
            return tf.compat.v1.wrap_function(lifted, [])()
        except lift_to_graph.UnliftableError:
            return None


def replace_tensor(old: tf.Tensor, new: tf.Tensor) -> None:
    """Feeds `new` to the ops that take `old`. A GradientTape heeds no override of a gradient."""
    for op in old.consumers():
        for index, given in enumerate(list(op.inputs)):
            if given is old:
                op._update_input(index, new)


def plain_variable(initial_value: Any, **options: Any) -> tf.Variable:
    """An eager variable. `tf.Variable` would go to the creators of the trace in progress."""
    with tf.init_scope():
        variable = resource_variable_ops.ResourceVariable(initial_value, **options)
    _made[id(variable.handle)] = variable
    return variable


def resources_captured_by(function: Any) -> list[Any]:
    """The lookup tables behind a function's handles. A SavedModel must track their objects."""
    handles = {id(handle) for handle in function.captured_inputs if handle.dtype == tf.resource}
    handles -= {id(variable.handle) for variable in variables_in(function.graph)}
    resources = _all_objects(resource.CapturableResource) if handles else []
    return [o for o in resources if id(getattr(o, "_resource_handle_value", None)) in handles]


def encode_spec(spec: Any) -> str:
    """A nest of type specs as text, in the encoding of SavedModels."""
    encoded = nested_structure_coder.encode_structure(spec).SerializeToString(deterministic=True)
    return base64.b64encode(encoded).decode()


def decode_spec(text: str) -> Any:
    return nested_structure_coder.decode_proto(
        struct_pb2.StructuredValue.FromString(base64.b64decode(text))
    )


# --- Watching a model_fn build its layers


class KerasObserver(Protocol):
    resources: list[Any]

    def on_create(self, variable: keras.Variable, value: Any, owner: Any) -> tf.Variable: ...

    def on_use(self, variable: keras.Variable) -> None: ...

    def on_loss(self, layer: keras.Layer, loss: Any) -> None: ...


_patching = threading.RLock()


@contextmanager
def observe_model_fn(observer: KerasObserver) -> Iterator[None]:
    """Reports what Keras does on this thread, and starts automatic names afresh.

    Keras has no hook for the creation or use of a variable, or for `add_loss`.
    """
    thread = threading.current_thread()
    variable_class = type(_sample_keras_variable())
    initialize, value = variable_class._initialize, variable_class.value
    add_loss, normalize = keras.Layer.add_loss, keras.layers.Normalization.call

    def observed_initialize(variable: keras.Variable, initial: Any) -> None:
        if threading.current_thread() is thread and not isinstance(initial, tf.Variable):
            scopes = global_state.get_global_attribute("name_scope_stack")
            initial = observer.on_create(variable, initial, scopes[-1].caller if scopes else None)
        initialize(variable, initial)

    def observed_value(variable: keras.Variable) -> Any:
        if threading.current_thread() is thread and variable._value is not None:
            observer.on_use(variable)
        return value.fget(variable)

    def observed_add_loss(layer: keras.Layer, loss: Any) -> None:
        if threading.current_thread() is thread:
            observer.on_loss(layer, loss)
        add_loss(layer, loss)

    def live_normalize(layer: Any, inputs: Any) -> Any:
        # The layer works from copies of its variables, which a restore would leave behind.
        copies = layer.mean, layer.variance
        if threading.current_thread() is thread:
            layer.finalize_state()
        try:
            return normalize(layer, inputs)
        finally:
            layer.mean, layer.variance = copies

    tracker = resource.ResourceTracker()
    with _patching, ExitStack() as stack:
        stack.enter_context(mock.patch.object(variable_class, "_initialize", observed_initialize))
        stack.enter_context(mock.patch.object(variable_class, "value", property(observed_value)))
        stack.enter_context(mock.patch.object(keras.Layer, "add_loss", observed_add_loss))
        stack.enter_context(mock.patch.object(keras.layers.Normalization, "call", live_normalize))
        stack.enter_context(_keras_state("object_name_uids", collections.defaultdict(int)))
        stack.enter_context(_keras_state(GLOBAL_SEED_GENERATOR, None))
        stack.enter_context(_fresh_v1_variables())
        stack.enter_context(resource.resource_tracker_scope(tracker))
        yield
    observer.resources.extend(tracker.resources)


def _sample_keras_variable() -> keras.Variable:
    """`keras.Variable` is a facade; the class in use is the backend's."""
    return keras.Variable(plain_variable(0.0), name="sample")


@contextmanager
def _keras_state(name: str, value: Any) -> Iterator[None]:
    before = global_state.get_global_attribute(name)
    global_state.set_global_attribute(name, value)
    try:
        yield
    finally:
        global_state.set_global_attribute(name, before)


@contextmanager
def _fresh_v1_variables() -> Iterator[None]:
    """`get_variable` keeps its variables and scopes in collections that outlive a trace."""
    keys = (variable_scope._VARSTORE_KEY, variable_scope._VARSCOPESTORE_KEY, "trainable_variables")
    stores = [tf.compat.v1.get_collection_ref(key) for key in keys]
    before = [list(store) for store in stores]
    for store in stores:
        store.clear()
    try:
        yield
    finally:
        for store, content in zip(stores, before, strict=True):
            store[:] = content


def is_inferring_shapes() -> bool:
    """Whether Keras is calling a layer in a scratch graph, whose tensors are thrown away."""
    graph = tf.compat.v1.get_default_graph()
    while graph.building_function and not graph.name.startswith("scratch_graph"):
        graph = graph.outer_graph
    return graph.building_function


def all_metric_states() -> set[int]:
    """The ids of every Keras metric's variables. A variable does not know its owner."""
    metrics = (metric for metric in _all_objects(keras.Metric) if hasattr(metric, "_metrics"))
    return {id(backing_variable(state)) for metric in metrics for state in metric.variables}


def automatic_names() -> set[str]:
    """The names that Keras has made up in this trace."""
    counts = global_state.get_global_attribute("object_name_uids")
    return {f"{name}_{i}" if i else name for name, count in counts.items() for i in range(count)}


def backing_variable(variable: Any) -> tf.Variable:
    """The tf.Variable of a Keras variable. Its `value` may be a cast tensor instead."""
    return variable if isinstance(variable, tf.Variable) else variable._value


# --- Optimizers


def adam_moments(adam: keras.optimizers.Adam, variable: tf.Variable) -> list[tf.Variable]:
    """A variable's two moments, for the fused kernel."""
    index = adam._get_variable_index(variable)
    return [backing_variable(slots[index]) for slots in (adam._momentums, adam._velocities)]


def unbuilt_copy(optimizer: keras.Optimizer) -> keras.Optimizer:
    """An optimizer's config leaves out what it excludes from weight decay."""
    copy = type(optimizer).from_config(optimizer.get_config())
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(optimizer, name):
            setattr(copy, name, getattr(optimizer, name))
    return copy


def is_built_for(optimizer: keras.Optimizer, variables: Sequence[Any]) -> bool:
    """Whether an optimizer's slots belong to these variables, and no others."""
    own = [id(backing_variable(variable)) for variable in optimizer._trainable_variables]
    return own == [id(backing_variable(variable)) for variable in variables]


# --- Input and summaries


def serialize_iterator(iterator: tf.data.Iterator) -> tf.Tensor:
    """An iterator's state in memory, so that writing it need not hold up training."""
    fail_on_external_state = 2
    return tf.raw_ops.SerializeIterator(
        resource_handle=iterator._iterator_resource, external_state_policy=fail_on_external_state
    )


def restore_iterator(iterator: tf.data.Iterator, state: tf.Tensor) -> None:
    tf.raw_ops.DeserializeIterator(resource_handle=iterator._iterator_resource, serialized=state)


def reset_iterator(iterator: tf.data.Iterator, dataset: tf.data.Dataset) -> None:
    """Ends an iterator's threads now, whoever still refers to it."""
    variant = tf.data.experimental.to_variant(dataset)
    with tf.device("CPU:0"):
        tf.raw_ops.MakeIterator(dataset=variant, iterator=iterator._iterator_resource)


@contextmanager
def summaries_to(writer: Any, step: Any) -> Iterator[None]:
    """`writer.as_default` would flush on leaving, which in a trace means at every step."""
    state = summary_ops_v2._summary_state
    before = state.writer, state.step
    state.writer, state.step = writer, step
    try:
        yield
    finally:
        state.writer, state.step = before


def write_event(writer: Any, event: bytes) -> None:
    """`tf.summary` cannot write the event that tells TensorBoard of a restart."""
    with tf.device("CPU:0"):
        tf.raw_ops.ImportEvent(writer=writer._resource, event=tf.constant(event))


# --- The cluster


def without_coordination(make_strategy: Callable[[], Any]) -> Any:
    """Makes a MultiWorkerMirroredStrategy that neither waits for its peers nor watches them.

    TensorFlow's own coordination waits in silence and without end, swallows SIGTERM, and ends
    the process when a backup worker dies. cluster/watch.py does that work instead.
    """
    context.context().configure_coordination_service(service_type="")
    with mock.patch.object(CollectiveAllReduceExtended, "_enable_check_health", False):
        return make_strategy()


def set_native_log_level(level: int) -> bool:
    """TensorFlow reads TF_CPP_MIN_LOG_LEVEL on import, which may have come before ours."""
    symbol = "_ZN4absl12lts_2026052614SetMinLogLevelENS0_18LogSeverityAtLeastE"
    with suppress(OSError, AttributeError):  # Other builds stay noisy, which does no harm.
        library = ctypes.CDLL(os.path.join(tf.sysconfig.get_lib(), "libtensorflow_framework.so.2"))
        getattr(library, symbol)(ctypes.c_int(level))
        return True
    return False


class RetryingSession(tf.compat.v1.Session):
    """Repeats a call that its one server refused, where `_request_ids` cannot prevent that.

    `run` is too late for that: it parses the error, which quotes the feeds, in quadratic time.
    A call that was resent after a broken connection is refused too, so any call may run twice.
    """

    def _call_tf_sessionrun(self, *args: Any) -> Any:
        while True:
            try:
                return super()._call_tf_sessionrun(*args)
            except tf.errors.AbortedError as error:
                if "request was received twice" not in error.message:
                    raise


def ops_are_deterministic() -> bool:
    """`enable_op_determinism` has no public counterpart that reads the setting."""
    return config.is_op_determinism_enabled()


def ops_are_debugged() -> bool:
    """Whether `enable_check_numerics` or the like adds ops to each trace. No public call tells."""
    return bool(context.context().op_callbacks)


def runtime_has_started() -> bool:
    """Whether an op has run, after which devices and the cluster cannot be set up."""
    return context.context()._context_handle is not None


def abort_collectives(reason: str) -> None:
    """Frees a thread that waits in a collective for a peer that will never come."""
    context.context().abort_collective_ops(tf.errors.UNAVAILABLE, reason)


# --- Losses


def map_with_logits(function: Callable[[tf.Tensor], tf.Tensor], outputs: tf.Tensor) -> tf.Tensor:
    """`function(outputs)`, with the same done to the logits behind a softmax or sigmoid.

    Keras's cross-entropies look for those on the tensor. Without them they clip the probabilities,
    and a confident mistake has no gradient.
    """
    mapped = function(outputs)
    if hasattr(outputs, "_keras_logits"):
        mapped._keras_logits = function(outputs._keras_logits)
    return mapped
