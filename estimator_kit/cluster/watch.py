"""Each task's watch over the others, so that none of them ever waits in vain.

A thread trades this task's card for the others' on the chief's board. When a peer fails, the
thread frees the main thread from whatever it waits for, or failing that, ends the process.
"""

import dataclasses
import os
import sys
import threading
import time
import uuid
from collections.abc import Callable

import tensorflow as tf

from estimator_kit import _internals
from estimator_kit.cluster.board import Board
from estimator_kit.cluster.failures import Failure
from estimator_kit.cluster.remote import Server
from estimator_kit.cluster.roster import PATIENCE, SILENT, WARY_PATIENCE, Card, Roster
from estimator_kit.core.errors import Interrupted
from estimator_kit.core.log import Wait, log
from estimator_kit.core.topology import Task, Topology

_TICK_SECS = 0.25
_ABORT_AFTER_SECS = 1.0  # Time for an error that all tasks raise to reach this one by itself.
_EXIT_AFTER_SECS = 7.0
_FAREWELL_SECS = 20.0
_BAD_FAREWELL_SECS = 3.0  # Enough for the others to read of a failure.


class Watch:
    def __init__(self, topology: Topology, devices: int) -> None:
        self._topology = topology
        self._server = Server.of(topology.chief, topology)
        self.card = Card(uuid.uuid4().hex[:8], devices)
        self.chief: Card | None = self.card if topology.is_chief else None
        self.roster = Roster(topology) if topology.is_chief else None
        if self.roster:  # All are missing until the board first answers.
            self.roster.update([None] * len(self.roster.members), self.card)
        self.run = 0  # The number of the run in progress, if there is one.
        self._is_admitted = False
        self._chief_lost: Failure | None = None
        self._board: Board | None = None
        self._misses = 0
        self._troubled_since: float | None = None
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._keep_watch, name="watch", daemon=True)
        self._thread.start()

    def await_cluster(self, timeout_secs: float) -> None:
        wait = Wait()
        while not self._is_admitted:
            chief = self._topology.chief
            missing = ", ".join(self.chief.missing) if self.chief else ""
            if not self._topology.is_chief:
                missing = missing or f"{chief} ({chief.address})"
            if wait.secs > timeout_secs:
                raise Interrupted(
                    f"Gave up after startup_timeout_secs={timeout_secs:g} waiting for {missing}. "
                    "Check that those tasks run, and that their addresses can be reached."
                )
            wait.on(f"{missing} to start")
            time.sleep(0.02)

    def trouble(self) -> Failure | None:
        """The failure of another task that dooms the run in progress."""
        known = []
        if self.chief and self._is_admitted:
            reported = [*self.chief.failures, self.chief.failure]
            known = [Failure(**f) for f in reported if f and f != self.card.failure]
        known += [self._chief_lost] if self._chief_lost else []
        return next((f for f in known if self.run and f.first_run <= self.run <= f.last_run), None)

    def await_condition(
        self, is_met: Callable[[], object], what: str, every_secs: float = 5
    ) -> None:
        wait = Wait(every_secs)
        while not is_met():
            if failure := self.trouble():
                raise failure.as_error()
            wait.on(what)
            time.sleep(0.02)

    def await_end(self, on_mode: Callable[[bool], None]) -> Failure | None:
        """Waits, as a ps task does, until the chief is gone. Returns why, unless all went well."""
        has_backups = None
        while has_backups is None or not self._chief_lost:
            is_over = self._chief_lost
            if has_backups is None and self.chief and self.chief.has_backups is not None:
                on_mode(has_backups := self.chief.has_backups)
            if is_over:
                break
            time.sleep(0.1)
        if self.chief and self.chief.has_left:
            return Failure(**self.chief.failure) if self.chief.failure else None
        return self._chief_lost

    def diagnose(self) -> Failure | None:
        """Finds out which task a broken connection led to."""
        self.card.is_wary = True
        wait = Wait()
        while not self.trouble() and wait.secs < _FAREWELL_SECS:
            wait.on("the cause of a broken connection")
            time.sleep(0.05)
        return self.trouble()

    def leave(self) -> None:
        """Says goodbye. The chief stays until the others no longer need its board."""
        self.run = 0
        if error := getattr(sys, "last_value", None):
            failure = Failure.of(error, str(self._topology.task), self.card.runs_done + 1)
            self.card.failure = self.card.failure or dataclasses.asdict(failure)
        self._await_members(
            lambda task, card: task.type == "ps" or card.runs_done >= self.card.runs_done
        )
        self.card.has_left = True  # This releases the ps tasks, so the workers come first.
        self._await_members(lambda task, _: task.type != "ps")
        self._stopped.set()
        self._thread.join()
        if not self._misses and (self._topology.role == "ps" or not self._chief_lost):
            self._tick()
        for member in self.roster.members if self.roster else ():
            if member.ping:  # The interpreter must not end under a call into TensorFlow.
                member.ping.join()

    def _await_members(self, is_done: Callable[[Task, Card], bool]) -> None:
        members, wait = self.roster.members if self.roster and self._is_admitted else [], Wait()
        while wait.secs < (_BAD_FAREWELL_SECS if self.card.failure else _FAREWELL_SECS):
            present = [(m.task, m.card) for m in members if m.card and not m.is_gone]
            if not (busy := [str(task) for task, card in present if not is_done(task, card)]):
                return
            wait.on(f"{', '.join(busy)} to finish")
            time.sleep(0.05)

    def _keep_watch(self) -> None:
        while not self._stopped.is_set():
            if not self._chief_lost:
                self._tick()
            self._enforce()
            self._stopped.wait(_TICK_SECS if self._is_admitted else 0.05)

    def _tick(self) -> None:
        self.card.beat += 1
        others = [m.task for m in self.roster.members] if self.roster else [self._topology.chief]
        try:
            self._board = self._board or Board(self._server)
            post = {str(self._topology.task): dataclasses.asdict(self.card)}
            found = self._board.exchange(post, [str(task) for task in others])
        except tf.errors.OpError as error:
            self._miss(is_new_server=isinstance(error, tf.errors.AbortedError))
            return
        self._misses = 0
        cards = [Card(**fields) if fields else None for fields in found]
        if self.roster:
            self.roster.update(cards, self.card)
            self._is_admitted = not self.card.missing
        elif chief := cards[0]:
            self.chief = chief
            self._is_admitted |= self.card.token in chief.admitted
            if chief.has_left and self._is_admitted:
                early = f"{self._topology.chief} exited before the job's end. See its log."
                self._chief_lost = Failure(early, 1, chief.runs_done + 1)

    def _miss(self, *, is_new_server: bool) -> None:
        self._misses += 1
        if not self._is_admitted:
            self._board = None  # The next chief will not know this session.
        elif self.chief and not self.roster:
            patience = WARY_PATIENCE if self.card.is_wary else PATIENCE
            if is_new_server or self._misses >= patience:
                how = "it was restarted" if is_new_server else SILENT
                chief = str(self._topology.chief)
                self._chief_lost = Failure.lost(chief, how, self.chief.runs_done)

    def _enforce(self) -> None:
        failure, now = self.trouble(), time.monotonic()
        self._troubled_since = (self._troubled_since or now) if failure else None
        if not failure or not self._troubled_since:
            return
        if now - self._troubled_since >= _EXIT_AFTER_SECS:
            log.error(failure.message)
            sys.stdout.flush()
            os._exit(failure.code)
        if now - self._troubled_since >= _ABORT_AFTER_SECS:
            _internals.abort_collectives(failure.message)
