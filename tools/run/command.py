"""Runs a command so that its caller sees no difference: signals go to it, and its ending is ours."""

import ctypes
import os
import resource
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
PR_SET_PDEATHSIG = 1


class Failure(Exception):
    pass


def warn(text: str) -> None:
    print(f"{os.path.basename(sys.argv[0])}: {text}", file=sys.stderr, flush=True)


def become(words: Sequence[str], variables: Mapping[str, str]) -> NoReturn:
    # Python ignores these, and the command would inherit that.
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    try:
        os.execvpe(words[0], list(words), variables)
    except (OSError, ValueError) as error:
        warn(f'cannot run "{words[0]}": {getattr(error, "strerror", error)}')
        os._exit(127 if isinstance(error, FileNotFoundError) else 126)


def run(words: Sequence[str], variables: Mapping[str, str]) -> int:
    """Returns the exit status, or the negative number of the signal. It leaves PASSED_ON blocked."""
    awaited, parent = {*PASSED_ON, signal.SIGCHLD}, os.getpid()
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, awaited)
    child = os.fork()
    if child == 0:
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
        if os.getppid() != parent:
            os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        become(words, variables)
    while True:
        arrived = signal.sigwaitinfo(awaited)
        # The terminal sends Ctrl-C and Ctrl-\ to the command itself, and launchers take a second for "kill".
        is_typed = arrived.si_code > 0 and arrived.si_signo != signal.SIGHUP
        if arrived.si_signo in PASSED_ON and not is_typed:
            os.kill(child, arrived.si_signo)
        ended, status = os.waitpid(child, os.WNOHANG)
        if ended:
            return os.waitstatus_to_exitcode(status)


def end_like(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if -status != signal.SIGKILL:
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {-status})
        os.kill(os.getpid(), -status)
    sys.exit(status)


def main(program: Callable[[], object]) -> None:
    """Ctrl-C ends it as it would a C program, and it hears of its children even if its caller did not."""
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    try:
        program()
    except Failure as failure:
        warn(str(failure))
        sys.exit(1)
