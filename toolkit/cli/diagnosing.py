"""`recall diagnose`."""

import contextlib
import json
import sys
from pathlib import Path

from recall_rl.config.layers import assignments
from recall_rl.diagnosis.report import check_page_name, report_lines
from recall_rl.runs.console.output import notice, say, write
from recall_rl.runs.console.signals import stoppable
from recall_rl.runs.envs.stored import env_config_for
from recall_rl.runs.files.folder import find_model


def run_diagnosis(
    run: Path,
    env: str | None,
    env_args: list[str] | None,
    seed: int,
    seconds: float,
    as_json: bool,
    html: str | None,
    wrappers: list[str] | None,
) -> None:
    """With an empty `html`, the page goes into the run's folder, or beside the checkpoint."""
    page = Path(html) if html else (run if run.is_dir() else run.parent) / "diagnosis.html"
    check_page_name(place := page.absolute())  # an env may change the working folder
    env_kwargs = assignments(env_args or (), "--env-arg")
    env_config_for(find_model(run), env, env_kwargs, wrappers=wrappers)  # a mistake shows before torch has loaded
    from recall_rl.diagnosis.examination import diagnose

    # What an env prints must not get into the report.
    with stoppable(), contextlib.redirect_stdout(sys.stderr):
        diagnosis = diagnose(run, env, env_kwargs=env_kwargs, wrappers=wrappers, seed=seed, seconds=seconds)
    if as_json:
        write(json.dumps(diagnosis.to_dict()) + "\n", sys.stdout)
    else:
        for line in report_lines(diagnosis):
            say(line)
    if html is not None:
        diagnosis.write_html(place)
        (notice if as_json else say)(f"Page: {page}")
