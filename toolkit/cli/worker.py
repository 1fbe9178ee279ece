"""The whole life of a process that `--workers` has started."""

import os
import sys
import warnings

from recall_rl.base.workers import Parent
from recall_rl.runs.console.signals import StopSignals
from recall_rl.workers.follower import follow
from recall_rl.workers.sites import Child
from recall_rl.workers.watch import WorkerLost, report


def main(parent: Parent) -> None:
    site = Child(parent)
    warnings.simplefilter("ignore")  # worker 0 gives the same ones
    try:
        with StopSignals().caught() as should_stop:
            follow(site, None, should_stop, keeps_envs=False)
    except (Exception, KeyboardInterrupt, SystemExit) as error:  # worker 0 has been told, and reports it
        if isinstance(error, WorkerLost) and site.is_heard():
            report(str(error))
    finally:
        site.close()
    sys.stdout.flush()
    os._exit(0)  # worker 0 is waiting, and unloading torch takes most of a second
