"""The end of a job: the checkpoint, then the export, then the evaluation, for as long as there is time."""

from acctrain.core.data import size_of
from acctrain.core.state import Evaluation
from acctrain.folder import atomic
from acctrain.folder.result import STATUS, Result, write_result
from acctrain.folder.run import RunFolder, checkpoint_step
from acctrain.lifecycle.run import Run
from acctrain.monitoring.console import say_outcome
from acctrain.runtime.failure import Failure
from acctrain.saving.card import write_card
from acctrain.saving.export import export_model


def close_run(run: Run, stop_reason: str) -> Result:
    """Every process must call it."""
    team, state, clock, finished = run.team, run.state, run.pacer.clock, STATUS[stop_reason] == "finished"
    if (stop_reason == "time_limit" and not run.progressed) or (stop_reason == "time_budget" and not state.step):
        raise clock.too_short("time_budget" if finished else None)
    if stop_reason == "time_budget":
        state.budget_used = 1.0

    run.monitor.log_training()
    run.save(background=False)
    if stop_reason == "signal":  # the launcher may kill us at any moment now
        _record(run, stop_reason, None, ["evaluation", "export"] if run.learner.eval_sets else ["export"])

    chosen = not finished or _offer_last_weights(run)
    exported = _export(run)
    evaluation = (state.best or _evaluation(run, clock.left(), scheduled=False)) if exported else None
    lacking = {"evaluation": run.learner.eval_sets and not (chosen and evaluation), "export": not exported}
    dropped = [name for name, lacks in lacking.items() if lacks]
    if finished and dropped:
        stop_reason = _reason_to_come_back(run, dropped) or stop_reason

    result = _record(run, stop_reason, evaluation, dropped)
    if team.is_main:
        run.folder.stop.unlink(missing_ok=True)
        say_outcome(result, run.folder, resumes=run.learner.config.resume)
    return team.share(result)


def record_failure(failure: Failure, run: Run | None, folder: RunFolder, processes: int) -> None:
    """On the process that reports the failure. A job that never got to train leaves a finished run as it is."""
    if run is None and (earlier := folder.read_result()) and earlier.status == "finished":
        return
    step = run.state.step if run else max(map(checkpoint_step, folder.list_checkpoints()), default=0)
    elapsed = folder.read_journal().get("elapsed", 0.0)
    write_result(
        folder.result, Result(status="failed", step=step, num_processes=processes, elapsed=elapsed, **failure._asdict())
    )


def _offer_last_weights(run: Run) -> bool:
    """Let the last weights compete for the best. False means that there was no time to."""
    state, costs = run.state, run.pacer.costs
    if not run.pacer.plan.picks_best or state.evaluated.steps == state.step:
        return True
    evaluation = _evaluation(run, run.pacer.clock.left() - costs.save - costs.export, scheduled=True)
    if evaluation and state.best is evaluation:
        run.save(background=False)
    return evaluation is not None


def _export(run: Run) -> bool:
    with run.monitor.saving:
        exported = export_model(run.learner, run.team, run.folder.model, atomic.new_folder, run.pacer.clock.left())
    run.pacer.took("export", run.monitor.saving.last)
    return exported


def _reason_to_come_back(run: Run, dropped: list[str]) -> str | None:
    """A run is not finished while another job could add what this one dropped."""
    plan, costs, cause = run.pacer.plan, run.pacer.costs, run.interruption()
    if cause == "time_limit" and "export" in dropped and not run.progressed:
        raise run.pacer.clock.too_short(work="the export")
    fits_a_job = run.team.share(plan.ready + (costs.evaluation or 0.0) + costs.closing < plan.limit)
    changes_the_model = "export" in dropped or (plan.picks_best and run.progressed and fits_a_job)
    return cause if cause == "signal" or changes_the_model else None


def _evaluation(run: Run, seconds: float, *, scheduled: bool) -> Evaluation | None:
    """That of the current step, unless there is no time for it. An estimate can be wrong, so a long shot is tried."""
    if run.latest and run.latest.step == run.state.step:
        return run.latest
    fits = run.pacer.timed.get("evaluation", 0.0) < 3 * seconds and not run.team.interrupts.signalled
    wanted = run.team.share(fits and bool(run.learner.eval_sets))
    return run.evaluate(seconds, scheduled=scheduled) if wanted else None


def _record(run: Run, stop_reason: str, evaluation: Evaluation | None, dropped: list[str]) -> Result:
    state, folder, request = run.state, run.folder, run.team.interrupts.request
    run.pacer.tick()
    model_step = None if "export" in dropped else (state.best or state).step
    result = Result(
        status=STATUS[stop_reason],
        stop_reason=stop_reason,
        step=state.step,
        num_processes=run.team.size,
        metrics=state.train_metrics | (evaluation.metrics if evaluation else {}),
        elapsed=round(state.elapsed, 3),
        model_step=model_step,
        dropped=dropped,
        message=request.message if request and request.stop_reason == stop_reason else None,
    )
    if run.team.is_main:
        folder.tables.unlink(missing_ok=True)
        if evaluation and evaluation.tables:
            atomic.write_json(folder.tables, evaluation.tables)
        if model_step is not None:
            write_card(folder.model, run.settings, size_of(run.learner.data.train), model_step, result.metrics)
        run.monitor.stopped(stop_reason)
        write_result(folder.result, result)
    return result
