#!/usr/bin/env python3
"""Redirects the library's imports to the fault injection wrappers, and checks that none is missed.

imports.py redirect LIBRARY WRAPPERS COPY  copies it, with each import of NAME pointed at faulty_NAME
imports.py check COPY                      tests that its other imports cannot fail for lack of a resource
"""

import re
import subprocess
import sys

PREFIX = "faulty_"

# Each line holds patterns, and then the reason why they need no wrapper.
INFALLIBLE = r"""
mem(chr|cmp|cpy|move|set) str(n?casecmp|n?cmp|n?len|r?chr|c?spn|str|verscmp|pbrk|tok_r)  # only compute
(isoc23_)?strtou?ll? ctype_\w+ to(lower|upper) v?snprintf qsort tfind twalk alphasort inet_ntop  # likewise
dirname explicit_bzero hton[ls] ntoh[ls] inet_pton bsearch strerror_r gai_strerror  # likewise
sig(fill|empty|add|del)set sigismember libc_current_sigrtmin  # likewise
dladdr fileno dlerror  # likewise
environ stderr in6addr_any errno_location tls_get_addr GLOBAL_OFFSET_TABLE_ dso_handle  # data
r_debug  # likewise
getenv getauxval gete?uid getp?pid sysconf clock_gettime time sched_yield fpurge  # always succeed
pthread_(mutex|cond|condattr|attr)_\w+ pthread_(once|self)  # fail only if misused
pthread_sigmask sig(action|altstack|pending) fe[gs]etenv  # likewise
sem_(init|post|destroy) eventfd_(read|write) shutdown dlclose  # likewise
nanosleep sem_wait  # fail only on a signal, and are called in loops
v?fprintf fput[cs] fwrite  # their stream remembers a failure, and ferror has a wrapper
sigtimedwait  # only takes what is pending
dup3  # only onto a number that is in use
posix_spawn_file_actions_\w+  # a failure counts as one of posix_spawn
waitpid kill  # only for the child of a trial load, and fail only if the application has reaped it
prctl write exit  # only in that child
pthread_(key_create|setspecific)  # only to delay the end of a PMIx session, which goes on without
pthread_atfork  # the first 48 handlers take no memory
(a|t|ub)san_\w+ stack_chk_fail cpu_model popcountdi2  # the compiler's
"""


def symbols(path: str, *options: str) -> set[str]:
    listing = subprocess.run(["nm", "-P", "-g", *options, path], capture_output=True, text=True, check=True)
    return {line.split()[0] for line in listing.stdout.splitlines() if line and not line.endswith(":")}


def imports(library: str) -> set[str]:
    return symbols(library, "--undefined-only") - symbols(library, "--defined-only")


def plain_name(symbol: str) -> str:
    """Without what large files and _FORTIFY_SOURCE add."""
    return re.sub(r"^_+|64$|_chk$", "", symbol)


def redirect(library: str, wrappers: str, copy: str) -> None:
    wrapped = symbols(wrappers, "--defined-only")
    renames = [
        f"--redefine-sym={symbol}={PREFIX}{plain_name(symbol)}"
        for symbol in sorted(imports(library))
        if PREFIX + plain_name(symbol) in wrapped
    ]
    subprocess.run(["objcopy", *renames, library, copy], check=True)


def check(copy: str) -> bool:
    patterns = [word for line in INFALLIBLE.splitlines() for word in line.split("#")[0].split()]
    imported = imports(copy)
    missing = sorted(
        symbol
        for symbol in imported
        if not symbol.startswith(PREFIX) and not any(re.fullmatch(p, plain_name(symbol)) for p in patterns)
    )
    is_whole = not missing and PREFIX + "malloc" in imported
    print(f"{'ok' if is_whole else 'not ok'} 1 - every_import_that_can_fail_has_a_wrapper")
    for symbol in missing:
        print(f"{symbol} needs a wrapper in libc.c, or a reason in imports.py", file=sys.stderr)
    print("1..1")
    return is_whole


if __name__ == "__main__":
    if sys.argv[1] == "redirect":
        redirect(*sys.argv[2:])
    else:
        sys.exit(not check(sys.argv[2]))
