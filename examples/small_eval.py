"""A small eval: score each candidate function in its own box, started from one snapshot.

    python examples/small_eval.py

Here the candidates are a fixed list. In real use, a model would write them.
"""

import sandlot
from sandlot import Sandbox

CASES = {"[5]": 5, "[7, 1, 2]": 2, "[9, 1, 2, 4]": 3, "[-1, -3]": -2}
CANDIDATES = {
    "library": "from statistics import median",
    "upper middle": "def median(values): return sorted(values)[len(values) // 2]",
    "mean": "def median(values): return sum(values) / len(values)",
    "endless": "def median(values):\n    while True: pass",
}
RUNNER = """
import json, candidate
for case in open("cases.txt"):
    print(float(candidate.median(json.loads(case))))
"""


def score(box: Sandbox, name: str) -> float:
    box.files.write("candidate.py", CANDIDATES[name])
    answers = box.run("python runner.py", timeout=3).check().stdout.split()
    # Grade on the host: a candidate could read or rewrite a grader that ran in its box.
    return sum(float(got) == right for got, right in zip(answers, CASES.values(), strict=True)) / len(CASES)


def main() -> None:
    with Sandbox.create() as box:
        box.files.write("cases.txt", "\n".join(CASES))
        box.files.write("runner.py", RUNNER)
        snapshot = box.snapshot()
    try:
        outcomes = sandlot.map(score, CANDIDATES, snapshot=snapshot)
    finally:
        snapshot.delete()
    for outcome in outcomes:
        verdict = f"{outcome.value:.0%}" if outcome.ok else str(outcome.error).partition(",")[0]
        print(f"{outcome.item:<14}{verdict}")


if __name__ == "__main__":
    main()
