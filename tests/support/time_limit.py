"""Limits on processor time, which turn a hang into an exception."""

import contextlib
import signal
import warnings

from jaxkern import GrammarError

COMPILE_SECONDS = 5


class OutOfTime(BaseException):
    pass


@contextlib.contextmanager
def processor_seconds(seconds):
    """An exception that lands in a callback of the garbage collector is lost, so it is raised again
    each second, and at the end."""
    expired = False

    def stop(*_):
        nonlocal expired
        expired = True
        raise OutOfTime(f"still running after {seconds} s of processor time")

    previous = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds, 1)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
        if expired:
            stop()
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, previous)


def compiled(build, source, **options):
    """The grammar and None, or None and the refusal's message."""
    with processor_seconds(COMPILE_SECONDS):
        try:
            return build(source, **options), None
        except GrammarError as error:
            return None, str(error)
