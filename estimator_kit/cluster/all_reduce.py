"""All-reduce: every replica's gradients count in every update."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from estimator_kit import _internals
from estimator_kit.cluster.aggregation import Chunk, Motion
from estimator_kit.cluster.collectives import Collectives
from estimator_kit.cluster.dealing import Dealer, time_after
from estimator_kit.cluster.runtime import HOST
from estimator_kit.core.log import waiting_for
from estimator_kit.data.stream import Stream
from estimator_kit.model.update import Outcome, Update


class _Tally(NamedTuple):
    """A chunk's loop variables."""

    first_batch: Any  # Of the next step.
    outcome: Any
    is_late: Any
    chief_secs: Any
    totals: Any
    gauges: Any
    waits: Any  # Seconds on input, and on the exchange.


class AllReduce:
    def __init__(
        self,
        dealer: Dealer,
        update: Update,
        stream: Stream,
        collectives: Collectives,
        batches_per_step: int,
    ) -> None:
        self.batches_per_step = batches_per_step
        self._has_run = False
        self._dealer = dealer
        self._update = update
        self._stream = stream
        self._collectives = collectives
        self._batch = dealer.functions[0]
        self._exchanges = collectives.exchanges([mirror.device for mirror in dealer.mirrors])
        self._chunk = tf.function(self._run_chunk, autograph=False).get_concrete_function(
            tf.data.IteratorSpec(stream.source.dataset.element_spec),
            tf.TensorSpec([2], tf.int64),
            tf.TensorSpec([], tf.float64),
        )

    def start(self, state: Sequence[tf.Variable]) -> None:
        self._collectives.broadcast(state)
        for mirror in self._dealer.mirrors:
            mirror.refresh()

    def run(self, steps: int, budget_secs: float, first_batch: int) -> Chunk:
        # The first step's batches were peeked at. A worker that had none must stop there too.
        steps, self._has_run = steps if self._has_run else 1, True
        iterator, _ = self._stream.next_iterator()
        batches = np.array([first_batch, first_batch + steps * self.batches_per_step], np.int64)
        with waiting_for("a step: its compilation, its input, or another worker's gradients"):
            budget = np.float64(budget_secs)
            results = _internals.call_on_iterator(self._chunk, iterator, batches, budget)
        tally, skipped, secs = tf.nest.map_structure(lambda tensor: tensor.numpy(), results)
        attempts = (int(tally.first_batch) - first_batch) // self.batches_per_step
        self._stream.drawn += attempts * self._dealer.share.draws(self.batches_per_step)
        outcome, (input_secs, exchange_secs) = Outcome(tally.outcome), tally.waits.tolist()
        return Chunk(
            steps=attempts - (outcome >= Outcome.NOT_FINITE),
            outcome=outcome,
            totals=tally.totals,
            gauges=dict(zip(self._update.gauge_names, tally.gauges.tolist(), strict=True)),
            skipped=int(skipped),
            secs=float(tally.chief_secs),
            timings=[input_secs, float(secs) - input_secs - exchange_secs, exchange_secs],
        )

    def agree(self, motion: Motion) -> Motion:
        values = [getattr(motion, field.name) for field in dataclasses.fields(motion)]
        return Motion.merge([Motion(*fields) for fields in self.gather(values)])

    def gather(self, value: Any) -> list[Any]:
        return self._collectives.gather(value)

    def position(self) -> tuple[list[int], tf.Tensor | None]:
        is_copy = self._dealer.share.shared_stream and self._dealer.share.rank > 0
        return self.gather(self._stream.drawn), None if is_copy else self._stream.snapshot()

    def close(self) -> None:
        """Nothing runs between chunks, so there is nothing to stop."""

    def _run_chunk(self, iterator: Any, batches: Any, budget_secs: Any) -> Any:
        def goes_on(*fields: Any) -> tf.Tensor:
            tally = _Tally(*fields)
            is_healthy = tally.outcome < int(Outcome.NOT_FINITE)
            return (tally.first_batch < end) & is_healthy & ~tally.is_late

        def step(*fields: Any) -> _Tally:
            return self._step(iterator, _Tally(*fields), started, budget_secs)

        with tf.device(HOST):
            started, (first, end) = time_after(), tf.unstack(batches)
            sizes = (self._batch.totals.size, len(self._update.gauge_names), 2)
            sums = (tf.zeros([size], tf.float64) for size in sizes)
            tally = _Tally(first, 0, False, tf.zeros([], self._batch.dtype), *sums)
            skipped_before = self._update.skipped.read_value()
            tally = _Tally(*tf.while_loop(goes_on, step, tally, parallel_iterations=1))
            return tally, self._update.skipped - skipped_before, time_after(tally) - started

    def _step(self, iterator: Any, tally: _Tally, started: Any, budget: Any) -> _Tally:
        sums, found, input_secs = self._accumulate(iterator, tally.first_batch)
        computed = time_after(sums)
        secs = (computed - started) * float(self._dealer.share.rank == 0)
        # These ride along with the gradients, so that all replicas leave a chunk at the same step.
        status = tf.stack([found, secs, tf.cast(secs > budget, tf.float64)])
        reduced = self._exchange(tf.cast(status, self._batch.dtype), sums)
        exchanged = time_after(reduced)
        with tf.control_dependencies([exchanged]):
            statuses = [tf.unstack(own_status) for own_status, *_ in reduced]
        has_inputs = [tf.cast(found, tf.bool) for found, *_ in statuses]
        results = [
            self._update(own, has_input, mirror)
            for (_, *own), has_input, mirror in zip(
                reduced, has_inputs, self._dealer.mirrors, strict=True
            )
        ]
        # All devices hold the same values, so the first speaks for them.
        (_, totals, *_), (_, chief_secs, is_late) = reduced[0], statuses[0]
        outcome, gauges = results[0]
        is_sound = (outcome <= int(Outcome.OVERFLOWED)) & has_inputs[0]
        return _Tally(
            first_batch=tally.first_batch + self.batches_per_step,
            outcome=outcome,
            is_late=tf.cast(is_late, tf.bool),
            chief_secs=chief_secs,
            totals=tally.totals + tf.where(is_sound, tf.cast(totals, tf.float64), 0),
            gauges=tf.where(outcome == int(Outcome.APPLIED), gauges, tally.gauges),
            waits=tally.waits + tf.stack([input_secs, exchanged - computed]),
        )

    def _accumulate(self, iterator: Any, first: Any) -> tuple[list[Any], Any, Any]:
        """Each device's sum over its batches of the update, their number, and the input's time."""
        dealer, replicas = self._dealer, self._dealer.share.replicas
        rounds, rest = divmod(self.batches_per_step, replicas)
        is_summary_step = self._update.is_summary_step()

        def add_round(index: Any, batches: int, sums: Any, found: Any, secs: Any) -> Any:
            record = is_summary_step & tf.equal(index, 0)
            dealt = dealer.deal(iterator, batches, first + index * replicas, record)
            sums = list(sums)
            for device, new in enumerate(dealt.contributions):
                with tf.device(dealer.mirrors[device].device):
                    old = sums[device]
                    sums[device] = new if old is None else tf.nest.map_structure(tf.add, old, new)
            found += sum(tf.cast(flag, tf.float64) for flag in dealt.found)
            return sums, found, secs + dealt.input_secs

        zero, nothing = tf.zeros([], tf.float64), [None] * len(dealer.mirrors)
        index = tf.zeros([], tf.int64)
        if rounds == 1:
            state = add_round(index, replicas, nothing, zero, zero)
        else:
            _, *state = tf.while_loop(
                lambda index, *_: index < rounds,
                lambda index, *state: (index + 1, *add_round(index, replicas, *state)),
                (index, [self._zeros_on(mirror.device) for mirror in dealer.mirrors], zero, zero),
                parallel_iterations=1,
            )
        return add_round(index + rounds, rest, *state) if rest else tuple(state)

    def _zeros_on(self, device: str) -> list[tf.Tensor]:
        with tf.device(device):
            return self._batch.zeros()

    def _exchange(self, status: tf.Tensor, sums: list[Any]) -> list[list[Any]]:
        """Each device's copy of the status and of the contributions, summed over all replicas."""
        factorings = {1 + index: one for index, one in self._batch.factorings.items()}
        return [
            exchange.sum([tf.zeros_like(status) if device else status, *own], factorings)
            for device, (exchange, own) in enumerate(zip(self._exchanges, sums, strict=True))
        ]
