"""Join a run's workers, and leave them so that none is left waiting."""

import contextlib
from collections.abc import Callable, Iterator

from recall_rl.workers.group import Group
from recall_rl.workers.sites import Site
from recall_rl.workers.watch import Watch


@contextlib.contextmanager
def membership(site: Site, is_signalled: Callable[[], bool]) -> Iterator[tuple[Group, Watch]]:
    watch = Watch(site, is_signalled)
    site.call_roll(watch.check_before_start)
    group = Group(site.store, site.rank, site.count, site.host, watch.explain)
    watch.start(group)
    try:
        group.connect()
        yield group, watch
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and watch.ending is not None:
            raise watch.ending.error()  # noqa: B904, as the interruption only woke this worker
        watch.announce(error)
        raise
    finally:
        group.close()
        watch.close()
