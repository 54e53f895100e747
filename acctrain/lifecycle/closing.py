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
    team, state, pacer = run.team, run.state, run.pacer
    finished, progressed = STATUS[stop_reason] == "finished", state.step > pacer.plan.first_step
    if (stop_reason == "time_limit" and not progressed) or (stop_reason == "time_budget" and not state.step):
        raise pacer.clock.too_short("time_budget" if finished else None)
    if stop_reason == "time_budget":
        state.budget_used = 1.0

    run.monitor.log_training()
    with team.patient():
        run.save(background=False)
    if stop_reason == "signal":  # the launcher may kill us at any moment now
        _record(run, stop_reason, None, None)

    # The last weights are candidates for the best too, and only then is it known what to export.
    settled = not (finished and pacer.plan.picks_best and state.evaluated.steps != state.step)
    settled = settled or bool(_evaluation(run, pacer.clock.left() - pacer.costs.export, scheduled=True))
    with run.monitor.saving:
        exported = export_model(run.learner, team, run.folder.model, atomic.new_folder, pacer.clock.left())
    pacer.took("export", run.monitor.saving.last)
    evaluation = (state.best or _evaluation(run, pacer.clock.left(), scheduled=False)) if exported else None

    if finished and not (exported and settled and (evaluation or not run.learner.data._eval_sets)):
        cause = run.interruption()
        if not exported and not progressed:
            raise pacer.clock.too_short(work="the export")
        if cause == "signal" or not exported:  # the next job has something to add
            stop_reason = cause
    result = _record(run, stop_reason, (state.best or state).step if exported else None, evaluation)
    if team.is_main:
        run.folder.stop.unlink(missing_ok=True)
        say_outcome(result, run.folder)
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


def _evaluation(run: Run, seconds: float, *, scheduled: bool) -> Evaluation | None:
    """That of the current step, unless there is no time to make it."""
    if run.latest and run.latest.step == run.state.step:
        return run.latest
    fits = run.pacer.timed.get("evaluation", 0.0) < seconds and not run.team.interrupts.signalled
    wanted = run.team.share(fits and bool(run.learner.data._eval_sets))
    return run.evaluate(seconds, scheduled=scheduled) if wanted else None


def _record(run: Run, stop_reason: str, model_step: int | None, evaluation: Evaluation | None) -> Result:
    state, folder, request = run.state, run.folder, run.team.interrupts.request
    run.pacer.tick()
    lacking = {"evaluation": run.learner.data._eval_sets and not evaluation, "export": model_step is None}
    result = Result(
        status=STATUS[stop_reason],
        stop_reason=stop_reason,
        step=state.step,
        num_processes=run.team.size,
        metrics=state.train_metrics | (evaluation.metrics if evaluation else {}),
        elapsed=round(state.elapsed, 3),
        model_step=model_step,
        dropped=[name for name, lacks in lacking.items() if lacks],
        message=request.message if request and request.stop_reason == stop_reason else None,
    )
    if run.team.is_main:
        folder.tables.unlink(missing_ok=True)
        if evaluation and evaluation.tables:
            atomic.write_json(folder.tables, evaluation.tables)
        if model_step is not None:
            write_card(folder.model, run.settings, size_of(run.learner.data.train), result)
        run.monitor.stopped(stop_reason)
        write_result(folder.result, result)
    return result
