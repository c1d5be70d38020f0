"""Runs the scoreboard, prints the score, and exits with 1 if a required case is wrong."""

import argparse
import sys
import time
import traceback
from collections import Counter

from scoreboard import parts
from scoreboard.cases import outcome


def main():
    known = parts.PLAIN + parts.WITH_FRAMEWORKS + parts.DOWNLOADING
    parser = argparse.ArgumentParser("python -m scoreboard", description=__doc__)
    parser.add_argument("parts", nargs="*", default=known, help=f"any of {', '.join(known)}")
    parser.add_argument("--small", action="store_true", help="only the cases that CI runs")
    parser.add_argument("-k", default="", help="only the cases with this in their name")
    options = parser.parse_args()
    right, total = Counter(), Counter()
    has_failed = False
    for case in parts.cases(options.parts):
        if options.k not in case.name or (options.small and not case.small):
            continue
        started = time.process_time()
        try:
            wrong = outcome(case)
        except Exception:
            wrong = traceback.format_exc()
        total[case.row] += 1
        right[case.row] += wrong is None
        has_failed |= case.required and wrong is not None
        seconds = time.process_time() - started
        print(f"{'WRONG' if wrong else 'right'} {seconds:5.1f} s  {case.name}", flush=True)
        if wrong:
            print(f"               {wrong}")
    print("\n| Programs | Right | Of |\n|---|---|---|")
    for row, count in total.items():
        print(f"| {row} | {right[row]} | {count} |")
    return has_failed


if __name__ == "__main__":
    sys.exit(main())
