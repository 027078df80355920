"""Adds up the TAP in Meson's logs, given as VARIANT=PATH, and names what failed and what was skipped."""

import json
import re
import sys
from dataclasses import dataclass, field
from pathlib import Path

CASE = re.compile(r"^(ok|not ok) \d+ - (.*?)(?: # SKIP (.*))?$", re.MULTILINE)


@dataclass
class Summary:
    passed: int = 0
    failed: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    complaints: list[str] = field(default_factory=list)

    def add_program(self, variant: str, run: dict[str, str]) -> None:
        program = f"{variant}: {run['name'].split(' / ')[-1]}"
        failed_before = len(self.failed)
        cases = CASE.findall(run.get("stdout", ""))
        for verdict, name, why in cases:
            if why:
                self.skipped.append(f"{program}: {name}: {why}")
            elif verdict == "ok":
                self.passed += 1
            else:
                self.failed.append(f"{program}: {name}")
        has_plan = bool(cases) or "1..0" in run.get("stdout", "").splitlines()
        if len(self.failed) == failed_before and (run["result"] not in ("OK", "SKIP") or not has_plan):
            self.failed.append(f"{program}: ended with {run['result']} after {len(cases)} cases")
        if len(self.failed) > failed_before:
            self.complaints.append(f"\n---- {program} ----\n{run.get('stderr', '')[-8000:]}")


def main(arguments: list[str]) -> int:
    summary = Summary()
    for argument in arguments:
        variant, path = argument.split("=", 1)
        if path == "unavailable":
            summary.skipped.append(f"{variant}: this machine lacks its tools")
            continue
        lines = Path(path).read_text().splitlines() if Path(path).exists() else []
        if not lines:
            summary.failed.append(f"{variant}: no test ran")
        for line in lines:
            summary.add_program(variant, json.loads(line))
    if not (summary.passed or summary.failed or summary.skipped):
        summary.failed.append("no case ran")
    for entry in summary.skipped:
        print(f"skipped  {entry}")
    # After the long list, so that the end of a log shows why a case failed.
    for complaint in summary.complaints:
        print(complaint)
    for entry in summary.failed:
        print(f"FAILED  {entry}")
    print(f"{summary.passed} passed, {len(summary.failed)} failed, {len(summary.skipped)} skipped")
    return 1 if summary.failed else 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
