"""The other end of `symbolic`: reads pairs of answers as JSON lines, and prints verdicts."""

import json
import signal
import sys
from typing import Any

from math_verify import LatexExtractionConfig, parse, verify
from sympy import Expr

MAX_MEMORY_BYTES = 2 << 30
MAX_SECONDS = 3  # of processor time


def read(answer: str) -> list[Any]:
    # LaTeX only: math-verify's reader for plain expressions passes text to `eval`.
    return list(
        parse(
            f"$\\boxed{{{answer}}}$",
            [LatexExtractionConfig(boxed_match_priority=0)],
            fallback_mode="no_fallback",
            extraction_mode="first_match",
            parsing_timeout=0,
        )
    )


def equal(gold_text: str, answer_text: str) -> bool:
    gold, answer = read(gold_text), read(answer_text)
    if not verify(gold, answer, allow_set_relation_comp=True, timeout_seconds=None):
        return False
    # math-verify rounds to six decimal places, which makes all tiny numbers equal.
    if all(isinstance(side[0], Expr) and side[0].is_number for side in (gold, answer)):
        sizes = [abs(side[0].doit().evalf()) for side in (gold, answer)]
        if all(size.is_Number and size < 1e-3 for size in sizes):
            return bool(abs(sizes[0] - sizes[1]) <= 1e-5 * sizes[0])
    return True


def main() -> None:
    equal("x+1", "1+x")  # the first comparison loads the parser
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    print("ready", flush=True)
    for line in sys.stdin:
        # The kernel then ends the process, even within one huge power.
        signal.setitimer(signal.ITIMER_PROF, MAX_SECONDS)
        print(equal(*json.loads(line)), flush=True)
        signal.setitimer(signal.ITIMER_PROF, 0)


if __name__ == "__main__":
    main()
