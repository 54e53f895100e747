"""The end of a job: the checkpoint, then the export, then the evaluation, for as long as there is time."""

import logging

from acctrain.config.units import format_duration
from acctrain.data.datasets import count_evaluated, size_of
from acctrain.deadline.kept_work import kept_work
from acctrain.export.card import write_card
from acctrain.export.model import export_model
from acctrain.folder import atomic
from acctrain.folder.replacing import swapped_in
from acctrain.folder.result import STATUS, Result, write_result
from acctrain.job.job import Job
from acctrain.job.outcome import compared_tables, find_setback, say_changes, say_outcome
from acctrain.metrics import SAMPLES, Evaluation

logger = logging.getLogger(__name__)


def close_job(job: Job, stop_reason: str) -> Result:
    """Save, export and evaluate as time allows, then write and return the result. Every rank must call it."""
    state = job.state
    clock = job.scheduler.clock
    finished = STATUS[stop_reason] == "finished"
    job.group.heartbeat.rescue_by = None
    if stop_reason == "time_limit" and not job.has_worked and not _had_less_time(job):
        raise clock.too_short()
    if stop_reason == "time_budget":
        if not job.progress.step:
            raise clock.too_short("time_budget")
        job.progress.end_budget()

    job.monitor.log_training()
    # An evaluation that has worked before comes first, so that one checkpoint can hold its verdict on the last weights.
    if finished and state.best.evaluation and _has_unscored_weights(job):
        _evaluation(job, clock.left() - job.scheduler.costs.closing, scheduled=True)
    job.save(background=False)
    if stop_reason == "signal":  # The launcher may kill us at any moment now.
        _record(job, stop_reason, None, ["evaluation", "export"] if state.eval_sets else ["export"])
    job.flush()

    chosen = not finished or _offer_last_weights(job)
    exported = _export(job)
    evaluation = _final_evaluation(job) if exported else None
    dropped = []
    if state.eval_sets and not (chosen and evaluation):
        dropped.append("evaluation")
    if not exported:
        dropped.append("export")
    if finished and dropped:
        stop_reason = _reason_to_come_back(job, dropped) or stop_reason

    result = _record(job, stop_reason, evaluation, dropped)
    if job.group.is_main:
        job.folder.clear_stop()
        if result.model_step:
            state.ema.warn_of_initial_weights(result.model_step, final=result.status == "finished")
        if result.status == "finished":
            _explain_unused_budget(job, stop_reason)
        if evaluation and result.step:
            say_changes(result, compared_tables(evaluation, state.best).get(SAMPLES, []))
        say_outcome(result, state, job.folder)
    return job.group.broadcast(result)


def close_without_export(job: Job, stop_reason: str, *, evaluates: bool) -> Result:
    """End a job whose model nobody needs yet, and say nothing. Every rank must call it.

    A finished run gets the scores of the weights that it would export. With `evaluates`, a paused one gets those of
    its current weights.
    """
    finished = STATUS[stop_reason] == "finished" and job.progress.step > 0
    job.group.heartbeat.rescue_by = None
    job.monitor.log_training()
    if finished and stop_reason == "time_budget":
        job.progress.end_budget()
    if finished and _has_unscored_weights(job):
        _evaluation(job, job.scheduler.clock.left() - job.scheduler.costs.closing, scheduled=True)
    job.save(background=False)
    evaluation = None
    if finished and not _has_unscored_weights(job):
        evaluation = _final_evaluation(job)
    elif evaluates and not finished:
        evaluation = _evaluation(job, job.scheduler.clock.left(), scheduled=False)
    job.scheduler.costs.exit = 0.0  # The process goes on, so the run is not charged for its exit.
    result = _record(job, stop_reason, evaluation, ["export"] if evaluation else ["evaluation", "export"])
    if job.group.is_main:
        job.folder.clear_stop()
    return job.group.broadcast(result)


def _has_unscored_weights(job: Job) -> bool:
    """Return whether the last weights, or the best ones, have yet to be scored for the choice between them."""
    is_scored = job.progress.evaluated.steps == job.progress.step and not job.state.best.is_stale
    return job.scheduler.plan.picks_best and not is_scored


def _offer_last_weights(job: Job) -> bool:
    """Let the last weights compete for the best, and return False if there was no time to."""
    scheduler = job.scheduler
    best = job.state.best
    rescored = best.in_doubt
    if not _has_unscored_weights(job):
        return True
    seconds = scheduler.clock.left() - (scheduler.costs.closing - scheduler.costs.exit)
    evaluation = _evaluation(job, seconds, scheduled=True)
    if (evaluation and best.evaluation is evaluation) or (rescored and not best.in_doubt):
        job.save(background=False)
        job.flush()
    return evaluation is not None


def _export(job: Job) -> bool:
    """Export the model into the run folder, and return whether there was time to."""
    with job.monitor.saving:
        exported = export_model(job.state, job.folder.model, swapped_in, job.scheduler.clock.left())
    job.scheduler.costs.took("export", job.monitor.saving.last)
    with job.monitor.saving, job.group.heartbeat.untimed():
        return exported and job.group.on_main(job.folder.send_model)


def _had_less_time(job: Job) -> bool:
    """Return whether the next job will have more of its time left to train. Every rank must call it."""
    return bool(job.scheduler.clock.began_late or job.group.broadcast(kept_work()))


def _reason_to_come_back(job: Job, dropped: list[str]) -> str | None:
    """Return the reason to pause instead of finishing, if another job could add what this one dropped."""
    scheduler = job.scheduler
    cause = job.interruption()
    if cause == "time_limit" and "export" in dropped and not (scheduler.progressed or _had_less_time(job)):
        raise scheduler.clock.too_short(work="the export")
    fits_a_job = job.group.broadcast(scheduler.evaluation_fits_a_job())
    changes_the_model = "export" in dropped or (scheduler.plan.picks_best and scheduler.progressed and fits_a_job)
    return cause if cause == "signal" or changes_the_model else None


def _final_evaluation(job: Job) -> Evaluation | None:
    """Return the evaluation of the exported weights, unless there is no time for it."""
    best = job.state.best
    seconds = job.scheduler.clock.left()
    if best.chosen is None:
        return _evaluation(job, seconds, scheduled=False)
    return best.evaluation if job.rescore_best(seconds) else None


def _evaluation(job: Job, seconds: float, *, scheduled: bool) -> Evaluation | None:
    """Return the evaluation of the current step, unless there is no time for it."""
    if job.latest and job.latest.step == job.progress.step:
        return job.latest
    fits = job.scheduler.costs.evaluation_may_fit(seconds) and not job.group.interrupts.signalled
    wanted = job.group.broadcast(fits and bool(job.state.eval_sets))
    return job.evaluate(seconds, scheduled=scheduled) if wanted else None


def _explain_unused_budget(job: Job, stop_reason: str) -> None:
    """Say why a quarter or more of the time budget is unused, if it is."""
    progress = job.progress
    costs = job.scheduler.costs
    if not progress.budget:
        return
    unused = progress.budget - progress.elapsed - costs.exit
    if unused < progress.budget / 4:
        return
    config = job.state.config
    if progress.exhausted:
        completed = "the stream ran out"
    elif config.epochs or config.steps:
        completed = "the run reached its epochs or steps first"
    else:
        completed = f"the run ended early, as its data is unlikely to gain from over {progress.epochs:.3g} epochs"
    cause = {
        "completed": completed,
        "early_stopping": "patience ran out first" if job.state.best.out_of_patience else "it stopped learning",
        "time_budget": f"a step takes {format_duration(costs.pace or costs.step)}, and "
        f"{format_duration(costs.evaluation or 0.0)} was set aside for the evaluation and "
        f"{format_duration(costs.closing)} for saving and exiting",
    }[stop_reason]
    logger.info("%s of the time budget is unused: %s.", format_duration(unused), cause)


def _record(job: Job, stop_reason: str, evaluation: Evaluation | None, dropped: list[str]) -> Result:
    """Write `result.json`, the tables and the model card, and return the result. Every rank must call it."""
    progress = job.progress
    folder = job.folder
    request = job.group.interrupts.request
    job.scheduler.tick()
    model_step = None if "export" in dropped else (job.state.best.chosen or progress).step
    if STATUS[stop_reason] == "finished":
        last = job.latest.metrics if job.latest and job.latest.step == progress.step else {}
        useless = job.state.rounds.reason_to_stop if job.state.rounds else None
        message = useless or find_setback(job.state, job.monitor.train_metrics | last)
    else:
        message = request.message if request and request.stop_reason == stop_reason else None
    result = Result(
        status=STATUS[stop_reason],
        stop_reason=stop_reason,
        step=progress.step,
        num_processes=job.group.size,
        metrics=job.monitor.train_metrics | (evaluation.metrics if evaluation else {}),
        baseline=job.state.best.baseline or {},
        intervals=evaluation.intervals if evaluation else {},
        baseline_intervals=job.state.best.baseline_intervals,
        eval_examples=count_evaluated(job.state.data),
        elapsed=round(progress.elapsed, 3),
        model_step=model_step,
        dropped=dropped,
        message=message,
    )
    if job.group.is_main:
        folder.tables.unlink(missing_ok=True)
        if evaluation and evaluation.tables:
            atomic.write_json(folder.tables, compared_tables(evaluation, job.state.best))
        if model_step is not None:
            write_card(folder.model, job.settings, size_of(job.state.data.train), model_step, result)
        job.monitor.stopped(stop_reason)
        folder.sync_metrics()
        write_result(folder.result, result)
    job.flush()
    return result
