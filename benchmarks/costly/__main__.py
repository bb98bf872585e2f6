"""Prints what each costly request does to a bystander.

Exits with 1 if it waits for a second, or memory passes its bound.
"""

import sys

from benchmarks.costly.cases import CASES
from benchmarks.costly.measure import MEMORY_BOUND, measure, start_router

MAX_SECONDS = 1.0


def main() -> int:
    missed = False
    print(f"{'':<32}{'statuses':>10}{'longest pause':>15}{'small request':>15}{'memory':>11}")
    with start_router() as router:
        for name, case in CASES.items():
            result = measure(router, case)
            pause, small = result.longest_pause, result.slowest_small_request
            statuses = " ".join(map(str, sorted(result.statuses)))
            print(
                f"{name:<32}{statuses:>10}{pause:>13.2f} s{small:>13.2f} s{result.peak_memory >> 20:>7} MiB"
            )
            missed |= max(pause, small) >= MAX_SECONDS or result.peak_memory >= MEMORY_BOUND
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
