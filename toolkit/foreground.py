"""Train in the foreground, as `recall_rl.train` and the command do: until a signal comes, and with closing words."""

from collections.abc import Callable
from typing import TYPE_CHECKING

from recall_rl.runs.console.output import baseline_line, score_line
from recall_rl.runs.console.progress import Reporter
from recall_rl.runs.console.signals import StopSignals
from recall_rl.runs.files.folder import RunFolder
from recall_rl.runs.request import RunRequest
from recall_rl.workers import torchrun
from recall_rl.workers.training import train

if TYPE_CHECKING:
    from recall_rl.runs.training import Trained


def train_in_foreground(
    folder: RunFolder, request: RunRequest, reporter: Reporter, signals: StopSignals, give_up: Callable[[], None]
) -> "Trained":
    with signals.caught() as should_stop:
        trained = train(folder, request, reporter, should_stop, give_up)
    if torchrun.is_follower(request.requested):
        return trained
    from recall_rl.diagnosis.checks import closing_words  # only now, as torch takes seconds
    from recall_rl.runs.evaluations import tolerated

    reporter.say(f"Model: {folder.shown(folder.model)}")
    if folder.best_model.is_file():
        reporter.say(f"Best model in evaluation: {folder.shown(folder.best_model)}")
    reporter.say(f"Learning curve: {folder.shown(folder.curve)}")
    if trained.summary["status"] == "finished" and reporter.is_heard:
        with tolerated("The run could not be checked for faults"):
            reporter.say(*closing_words(folder, trained))
        reporter.say(score_line(score := trained.summary["score"]))
        if score and "baseline" in score:
            reporter.say(baseline_line(score["baseline"]))
    return trained
