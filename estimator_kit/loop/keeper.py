"""The chief's charge of the model_dir: opening it, saving, and recording the run's state."""

import dataclasses
import secrets
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import tensorflow as tf

from estimator_kit.core.errors import (
    Interrupted,
    NanLossDuringTrainingError,
    StorageError,
    UsageError,
)
from estimator_kit.core.log import log
from estimator_kit.loop.plan import Plan, Progress
from estimator_kit.storage import files
from estimator_kit.storage.background import Background
from estimator_kit.storage.checkpoints import Checkpoints
from estimator_kit.storage.lease import Lease
from estimator_kit.storage.record import read_record, write_record
from estimator_kit.storage.retention import Retention
from estimator_kit.storage.scores import read_scores


def choose_seed(model_dir: str, *given: int | None) -> int:
    """The first seed that is given, else the run's own, else a new one."""
    for seed in (*given, read_record(model_dir).get("seed")):
        if seed is not None:
            return int(seed)
    return secrets.randbelow(2**31)


class Keeper:
    def __init__(self, plan: Plan, writer: Background) -> None:
        self._plan = plan
        self._writer = writer
        self._checkpoints = Checkpoints(plan.model_dir)
        self._lease = Lease(plan.model_dir)
        self._record: dict[str, Any] = {}
        self.attempt = self._lease.token
        if files.exists(plan.model_dir) and not files.is_folder(plan.model_dir):
            raise UsageError(f"model_dir {plan.model_dir} is a file. Name a folder.")
        self._before = read_record(plan.model_dir)
        files.make_folder(plan.model_dir)
        self._lease.acquire()

    def resume(self, seed: int | None, fallback_seed: int | None) -> Progress | None:
        """Finds the newest sound checkpoint, and announces this attempt."""
        checkpoint = self._checkpoints.newest_readable()
        progress = Progress.from_json(checkpoint.progress) if checkpoint else None
        self._checkpoints.rewind(progress.step if progress else 0)
        kept = progress.seed if progress else self._before.get("seed")
        self.seed = choose_seed(self._plan.model_dir, seed, kept, fallback_seed)
        if progress and progress.seed != self.seed:
            log.warning("The seed changes from %d to %d.", progress.seed, self.seed)
        if progress and progress.stop and self._before.get("state") == "finished":
            progress.stop = None  # That stop was carried out, so this start is meant to go on.
            self._checkpoints.write_progress(progress.step, dataclasses.asdict(progress))
        step = progress.step if progress else 0
        settings = {"settings": self._plan.settings(), "hparams": self._plan.hparams()}
        self._record = {"attempt": self.attempt, "seed": self.seed, "first_step": step, **settings}
        self.record("running", "", step)
        return progress

    def record(self, state: str, reason: str, step: int, **more: Any) -> None:
        self._record |= {"state": state, "reason": reason, "step": step, **more}
        write_record(self._plan.model_dir, self._record)

    def record_error(self, error: BaseException, step: int | None) -> None:
        if self._record and self._record["state"] == "running" and self._lease.is_held:
            is_interruption = isinstance(error, Interrupted | KeyboardInterrupt)
            state = "interrupted" if is_interruption else "failed"
            code = error.code if isinstance(error, Interrupted) else 130 if is_interruption else 1
            if step is None and self._record["first_step"]:  # The weights are still the old run's.
                self._record |= {
                    k: self._before[k] for k in ("settings", "hparams") if k in self._before
                }
            with suppress(StorageError):
                reason = (str(error) or type(error).__name__)[-2000:]
                self.record(state, reason, step or self._record["step"], exit_code=code)

    def explain(self, error: BaseException) -> BaseException:
        """A job that takes over removes this one's unfinished files, which fails their write."""
        if isinstance(error, StorageError):
            try:
                self._lease.check(now=True)
            except UsageError as takeover:
                return takeover
        return error

    def check(self) -> None:
        self._lease.check()

    def save(self, progress: Progress, variables: Mapping[str, tf.Variable] | None) -> None:
        """Saves in the background. Without variables, it renews the step's other state."""
        record = dataclasses.asdict(progress)
        step, best = progress.step, {step for step, _ in progress.best.values()}
        # A read shares the variable's buffer. The next update copies it, which is the only pause.
        with tf.device("CPU:0"):
            tensors = {name: tf.identity(variable) for name, variable in (variables or {}).items()}
        trained = [name for name, variable in (variables or {}).items() if variable.trainable]

        def write() -> None:
            self._lease.check(now=True)
            if variables is None:
                self._checkpoints.write_progress(step, record)
                return
            _require_finite(step, {name: tensors[name] for name in trained})
            self._checkpoints.write(step, tensors, record)
            tensors.clear()
            self._prune(best, record["evaluated_step"])

        self._writer.submit(write)

    def close(self) -> None:
        self._lease.release()

    def _prune(self, best: set[int], evaluated_step: int) -> None:
        config, scores = self._plan.config, read_scores(self._plan.model_dir)
        unjudged = {r["global_step"] for r in scores.results if r["global_step"] > evaluated_step}
        retention = Retention(config.keep_checkpoint_max, config.keep_checkpoint_every_n_hours)
        self._checkpoints.prune(retention, best | unjudged | {scores.scoring or -1})


def _require_finite(step: int, weights: Mapping[str, tf.Tensor]) -> None:
    """An optimizer can overflow even on finite gradients."""
    for name, value in weights.items():
        if value.dtype.is_floating and not np.isfinite(np.asarray(value)).all():
            raise NanLossDuringTrainingError(
                f"{name} is NaN or infinite at step {step}, so it was not saved. "
                "Lower the learning rate."
            )
