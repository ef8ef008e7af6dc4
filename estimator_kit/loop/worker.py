"""A worker's part of a job: putting the loop together, and running it."""

import dataclasses
from contextlib import ExitStack
from types import MappingProxyType
from typing import Any

import tensorflow as tf

from estimator_kit import _internals
from estimator_kit.cluster.aggregation import Aggregator
from estimator_kit.cluster.cluster import Cluster
from estimator_kit.cluster.collectives import Collectives
from estimator_kit.cluster.signals import catching_signals
from estimator_kit.core.log import log
from estimator_kit.data.elements import features_and_labels, fingerprint
from estimator_kit.hooks.progress import TrainingHook
from estimator_kit.loop.evaluation import Evaluation, eval_events
from estimator_kit.loop.feed import Feed
from estimator_kit.loop.hooking import Hooks, first_report
from estimator_kit.loop.journal import Journal
from estimator_kit.loop.keeper import Keeper
from estimator_kit.loop.liaison import Liaison
from estimator_kit.loop.loop import Chief, Loop
from estimator_kit.loop.pace import Pace
from estimator_kit.loop.plan import Plan, Progress
from estimator_kit.loop.replicas import Replicas
from estimator_kit.loop.restoring import restore, warm_start, warn_of_new_hparams
from estimator_kit.loop.saving import Saver
from estimator_kit.model.model import Model
from estimator_kit.model.variables import STEP_NAME
from estimator_kit.storage.background import Background
from estimator_kit.storage.checkpoints import Checkpoints
from estimator_kit.storage.summaries import Events


def run_worker(plan: Plan, model: Model, cluster: Cluster) -> dict[str, Any] | None:
    with cluster.run(), ExitStack() as stack:
        writer = Background()
        keeper = Keeper(plan, writer) if cluster.topology.is_chief else None
        if keeper:
            stack.callback(keeper.close)
        stack.callback(writer.close)
        loop = None
        try:
            loop = _Assembly(plan, model, cluster, writer, keeper).loop(stack)
            with catching_signals(cluster.note_signal):
                return loop.run()
        except BaseException as raised:
            error = cluster.explain(raised)
            if keeper:
                error = keeper.explain(error)
                keeper.record_error(error, loop.progress.step if loop else None)
            if loop:
                loop.abandon(error)
            if error is raised:
                raise
            raise error from None


class _Assembly:
    """Each stage checks what it can, so that a mistake shows before the first step."""

    def __init__(
        self, plan: Plan, model: Model, cluster: Cluster, writer: Background, keeper: Keeper | None
    ) -> None:
        self.plan, self.model, self.cluster = plan, model, cluster
        self.writer, self.keeper = writer, keeper
        self.workers, self.rank = len(cluster.topology.workers), cluster.topology.rank
        self.team = Collectives(self.workers, self.rank, cluster.runs)
        self.batch_size = plan.extra_settings.get("batch_size")
        self.liaison = None
        if keeper:
            is_declared, is_wanted = cluster.topology.has_evaluator, bool(plan.evaluation)
            self.liaison = Liaison(plan.model_dir, keeper.attempt, is_declared, is_wanted)

    def loop(self, stack: ExitStack) -> Loop:
        self._agree_on_start()
        self._trace()
        stack.callback(self.feed.close)
        self._open_evaluation()
        self._load()
        self._position_input()
        aggregator = self._aggregator()
        stack.callback(aggregator.close)
        hooks, chief = self._hooks(), self._chief()
        saver = None
        if self.keeper or not self.has_backups:
            saver = Saver(
                model_dir=self.plan.model_dir,
                progress=self.progress,
                saved_step=self.progress.step if self.checkpoint else None,
                variables=self.state,
                aggregator=aggregator,
                feed=self.feed,
                hooks=hooks,
                writer=self.writer,
                keeper=self.keeper,
                journal=chief.journal if chief else None,
            )
        aggregator.start(self.shared_state)
        return Loop(
            plan=self.plan,
            progress=self.progress,
            final_step=self.final_step,
            cluster=self.cluster,
            aggregator=aggregator,
            hooks=hooks,
            writer=self.writer,
            chief=chief,
            saver=saver,
            evaluation=self.evaluation,
        )

    def _agree_on_start(self) -> None:
        plan, cluster = self.plan, self.cluster
        devices = {"the hardware": f"{len(cluster.devices)} {cluster.device_type}"}
        cluster.require_same("settings", plan.settings() | devices)
        cluster.require_same("hparams", plan.hparams())
        start = None
        if self.keeper:
            given = plan.config.tf_random_seed
            saved = self.keeper.resume(
                cluster.seed if given is None else given, self.model.chosen_seed
            )
            start = self.keeper.seed, saved and dataclasses.asdict(saved)
        self.model.chosen_seed, record = cluster.share("checkpoint", start)
        self.progress = progress = Progress.from_json({**(record or {}), "seed": self.model.seed})
        self.checkpoint = Checkpoints(plan.model_dir).path(progress.step) if record else None
        more = plan.more_steps
        self.final_step = plan.max_steps if more is None else progress.step + more

    def _trace(self) -> None:
        model, model_dir = self.model, self.plan.model_dir
        replicas = self.workers * len(self.cluster.devices)
        context = tf.distribute.InputContext(self.workers, self.rank, replicas)
        self.feed = Feed(self.plan.input, model.seed, context, self.progress.input)
        self.element_spec = self.feed.source.dataset.element_spec
        self.features_spec = features_and_labels(self.element_spec)[0]
        self.events = model.cached("events", lambda: Events(model_dir)) if self.keeper else None
        self.replicas = Replicas(
            model, self.cluster, self.feed.source, self.progress.step, self.events
        )
        self.replicas.agree_with_chief()
        self.batch, self.update = self.replicas.batch, self.replicas.update
        self.has_backups = self.replicas.has_backups

    def _open_evaluation(self) -> None:
        self.evaluation, self.eval_batch, events = None, None, None
        if not (plan := self.plan.evaluation) or (self.has_backups and not self.keeper):
            return
        # TensorBoard follows only a folder's newest file, so an evaluator must have it alone.
        if self.liaison and not self.liaison.poll().has_evaluator:
            events = eval_events(self.model, self.plan.model_dir, plan.name)
            events.restart(self.progress.step)
        team = Collectives(1, 0) if self.has_backups else self.team
        self.evaluation = Evaluation(
            self.model, plan.input, plan.steps, team, self.cluster.devices, events
        )
        self.evaluation.check_targets(plan.targets)
        self.eval_batch = self.evaluation.first_batch()
        if self.keeper:
            plan.check_exports(self.features_spec)

    def _load(self) -> None:
        """The chief reads the weights. The others get them from it, so they need no shared disk."""
        store = self.model.store
        self.state = store.by_name | self.update.state
        shared = {STEP_NAME: store.step} | self.batch.variables | self.update.state
        shared |= self.evaluation.variables if self.evaluation else {}
        self.shared_state = [
            variable for variable in shared.values() if variable.dtype != tf.string
        ]
        store.step.assign(self.progress.step)
        if self.keeper and self.checkpoint:
            lacking = restore(self.checkpoint, self.state, self.batch.variables)
            self.update.keep_new_rates()
            slots = [n for n in lacking if n in self.update.state and "learning_rate" not in n]
            if slots:
                log.warning(
                    f"The checkpoint lacks {len(slots)} of the optimizer's variables, such as "
                    f"{slots[0]}, so those start afresh."
                )
            warn_of_new_hparams(self.model, dataclasses.asdict(self.progress))
            log.info("Resuming from step %d of %s.", self.progress.step, self.plan.model_dir)
        elif self.keeper and self.plan.warm_start_from:
            warm_start(self.plan.warm_start_from, store.by_name)

    def _position_input(self) -> None:
        feed, progress, share = self.feed, self.progress, self.replicas.share
        element_spec = _internals.encode_spec(self.element_spec)
        sizes = {self.batch_size, progress.batch_size} - {None}
        has_changed = element_spec != progress.element_spec or len(sizes) > 1
        feed.restart_if_needed(has_changed, self.plan.restarts_input, self.cluster.share)
        progress.element_spec, progress.batch_size = element_spec, self.batch_size
        progress.variables, progress.hparams = list(self.batch.variables), self.plan.hparams()
        if self.final_step is not None and self.progress.step >= self.final_step:
            return
        feed.seek(self.checkpoint or "")
        batches = feed.stream.peek(share.draws(max(self.replicas.needed, share.replicas)))
        if self.has_backups:
            found = [bool(batches) or not share.shared_stream]
        else:
            found = self.team.gather(bool(batches))
        if not feed.resumed_at and not any(found):
            raise feed.source.empty_error()
        if share.shared_stream and self.workers > 1:
            own = fingerprint(batches)
            if self.cluster.share("first batches", own) != own:
                raise feed.source.mismatch_error()

    def _aggregator(self) -> Aggregator:
        if self.keeper:
            self.replicas.announce(self.batch_size, self.progress.batches_per_update)
            self.keeper.record("running", "", self.progress.step, has_backups=self.has_backups)
        self.progress.batches_per_update = self.replicas.needed
        return self.replicas.aggregator(self.feed.stream, self.team)

    def _hooks(self) -> Hooks:
        spec = self.batch.spec
        hooks = [*(spec.training_hooks or ()), *self.plan.hooks]
        hooks += (spec.training_chief_hooks or ()) if self.keeper else ()
        has_progress = any(isinstance(hook, TrainingHook) for hook in hooks)
        if self.plan.config.log_step_count_steps and not has_progress:
            hooks.insert(0, TrainingHook(self.final_step))
        first = first_report(self.model, self.plan.model_dir, self.features_spec, bool(self.keeper))
        first = dataclasses.replace(
            first,
            step=self.progress.step,
            final_step=self.final_step,
            hparams=MappingProxyType(self.plan.hparams()),
            eval_batch=self.eval_batch,
            graph=self.batch.trace.function.graph,
            elapsed_secs=self.progress.elapsed_secs,
        )
        running = Hooks(hooks, self.batch.totals, first, self.events)
        if states := self.progress.hooks:
            running.set_states(states[self.rank if len(states) == self.workers else 0])
        return running

    def _chief(self) -> Chief | None:
        if not (self.keeper and self.events and self.liaison):
            return None
        journal = Journal(self.plan, self.progress, self.batch.totals, self.events, self.writer)
        names = [str(task) for task in self.cluster.topology.workers]
        return Chief(self.keeper, journal, self.liaison, Pace(names, self.feed.source.is_shared))
