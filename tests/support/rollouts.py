"""Rollouts with known scores, for any provider."""

import random
import threading

import sandlot

# A box that had been used before, or that lost a step, would give another number.
_STEPS = ["echo $N >> log", "sleep 0.0$((N % 3)); echo $((N * N)) >> log", "cat seed log | cksum"]


def score(box, number):
    """Like an agent's loop, it turns a failed call into text and goes on."""
    for step in _STEPS:
        try:
            output = box.run(step, env={"N": str(number)}).stdout
        except sandlot.SandlotError as error:
            output = str(error)
    return output


def scores_with_kills(count, kill, **arguments):
    """Return the outcomes, and how many boxes `kill` was given: one in five, at a random moment."""
    chance, killers = random.Random(0), []
    delays = {number: [chance.uniform(0, 0.02)] for number in chance.sample(range(count), count // 5)}

    def risk(box, number):
        if not delays.get(number):
            return score(box, number)
        killers.append(killer := threading.Timer(delays[number].pop(), kill, [box]))
        killer.start()
        try:
            return score(box, number)
        finally:
            killer.join()

    return sandlot.map(risk, range(count), retries=2, **arguments), len(killers)
