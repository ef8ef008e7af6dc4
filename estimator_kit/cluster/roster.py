"""The chief's view of the other tasks: who has come, who is alive, and who has failed."""

import dataclasses
import threading
import time
from dataclasses import dataclass, field
from typing import Any

from estimator_kit.cluster.board import CALL_SECS
from estimator_kit.cluster.failures import Failure
from estimator_kit.cluster.remote import Server, answers
from estimator_kit.core.log import log
from estimator_kit.core.topology import Task, Topology

# Unanswered calls, of CALL_SECS each, after which a task is lost. Counting calls rather than
# seconds keeps a task that was itself paused from blaming the others.
PATIENCE = 7
WARY_PATIENCE = 1  # Once a connection is known to have broken.
SILENT = "it no longer answers, so it has died, frozen or been cut off"


@dataclass
class Card:
    """What a task posts about itself, several times a second."""

    token: str  # New in each process, so that a restart shows.
    devices: int
    beat: int = 0
    runs_done: int = 0
    has_left: bool = False
    is_wary: bool = False
    signal: int = 0
    failure: Any = None  # The fields of a Failure.
    note: dict[str, Any] = field(default_factory=dict)  # For backup workers.
    # Only on the chief's card:
    has_backups: bool | None = None  # Known once the model_fn has been traced.
    missing: list[str] = field(default_factory=list)
    admitted: list[str] = field(default_factory=list)
    failures: list[Any] = field(default_factory=list)


@dataclass
class Member:
    task: Task
    card: Card | None = None
    heard_at: float = 0.0
    misses: int = 0
    ping: threading.Thread | None = None
    is_gone: bool = False


class Roster:
    def __init__(self, topology: Topology) -> None:
        self._topology = topology
        self.members = [Member(task) for task in (*topology.workers[1:], *topology.ps)]
        self._workers_may_fail = False
        self._is_complete = False
        self._losses: list[Failure] = []

    def update(self, cards: list[Card | None], own: Card) -> None:
        """Takes in the members' cards, and puts the outcome on the chief's own."""
        self._workers_may_fail = bool(own.has_backups)
        is_wary = own.is_wary or any(card.is_wary for card in cards if card)
        for member, card in zip(self.members, cards, strict=True):
            if card:
                self._hear(member, card)
                self._check_pulse(member, WARY_PATIENCE if is_wary else PATIENCE)
        present = [member.card for member in self.members if member.card and not member.is_gone]
        own.missing = [f"{member.task} ({member.task.address})" for member in self._awaited()]
        self._is_complete |= not own.missing
        own.admitted = [card.token for card in present] if self._is_complete else []
        reported = [m.card.failure for m in self.members if m.card and m.card.failure]
        own.failures = [*reported, *map(dataclasses.asdict, self._losses)]

    def _awaited(self) -> list[Member]:
        """A task that gave up waiting is not the cause, until it is all that is missing."""
        missing = [member for member in self.members if self._is_missing(member)]
        return [m for m in missing if not (m.card and m.card.has_left)] or missing

    def _is_missing(self, member: Member) -> bool:
        """Until all have come, a task that gave up or died may yet be restarted."""
        if self._is_complete:
            return False
        return not member.card or member.card.has_left or member.misses >= PATIENCE

    def _hear(self, member: Member, card: Card) -> None:
        known = member.card
        if known and known.token != card.token and self._is_complete:
            if not self._may_fail(member):
                self._lose(member, "it was restarted")
                return
            member.is_gone = True
        if known is None or (known.token, known.beat) != (card.token, card.beat):
            if member.is_gone and self._may_fail(member) and not card.has_left:
                log.info("%s is back.", member.task)
                member.is_gone = False
            member.card, member.heard_at, member.misses = card, time.monotonic(), 0
        if card.has_left and self._is_complete and not member.is_gone:
            member.is_gone = True
            early = f"{member.task} exited before the job's end. See its log."
            self._losses.append(Failure(early, 1, card.runs_done + 1))

    def _check_pulse(self, member: Member, patience: int) -> None:
        if member.is_gone or time.monotonic() - member.heard_at < CALL_SECS:
            return
        if member.misses >= patience and self._is_complete:
            self._lose(member, SILENT)
        elif not (member.ping and member.ping.is_alive()):
            member.ping = threading.Thread(target=self._ping, args=(member,), daemon=True)
            member.ping.start()

    def _ping(self, member: Member) -> None:
        """A task whose Python code hogs the interpreter posts nothing, but its server answers."""
        if answers(Server.of(member.task, self._topology), CALL_SECS):
            member.heard_at, member.misses = time.monotonic(), 0
        else:
            member.misses += 1

    def _may_fail(self, member: Member) -> bool:
        return self._workers_may_fail and member.task.type != "ps"

    def _lose(self, member: Member, how: str) -> None:
        if member.is_gone or member.card is None:
            return
        member.is_gone = True
        if self._may_fail(member):
            log.warning("Training goes on without %s: %s.", member.task, how)
        else:
            self._losses.append(Failure.lost(str(member.task), how, member.card.runs_done))
