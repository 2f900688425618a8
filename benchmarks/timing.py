"""Timing at equal accuracy."""

import sys
import time

import jax
import numpy as np

TOLERANCES = 10 ** -np.arange(4, 11.1, 0.5)


def seconds(function):
    began = time.perf_counter()
    jax.block_until_ready(function())
    return time.perf_counter() - began


def best_of(contenders, rounds=5):
    """Each contender's least time, warm, taking turns."""
    times = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, function in contenders.items():
            time.sleep(0.05)  # Lets the previous contender's threads come to rest.
            times[name].append(seconds(function))
    return {name: min(own) for name, own in times.items()}


def print_comparisons(tasks):
    """A task gives our call, the alternative or its seconds, its name, and a factor on its time."""
    print("| Task | jaxmal | Alternative | Its time over ours |\n|---|---|---|---|")
    for name, task in tasks.items():
        if any(word in name for word in sys.argv[1:] or [""]):
            ours, theirs, alternative, scale = task()
            times = {"theirs": theirs} | best_of({"ours": ours} | ({"theirs": theirs} if callable(theirs) else {}), 4)
            print(
                f"| {name} | {times['ours'] * 1e3:,.{int(times['ours'] < 0.01)}f} ms | {alternative} "
                f"| {scale * times['theirs'] / times['ours']:.3g}× |",
                flush=True,
            )


def at_accuracy(problem, function, truth, ladder=TOLERANCES):
    """`function` at its cheapest setting that puts 99.9% of the runs within 1e-6 of `truth`."""
    for setting in ladder:
        paths = problem.as_array(function(setting))
        if np.quantile(abs(paths[:, -truth.shape[1] :] - truth[: len(paths)]).max((1, 2, 3, 4)), 0.999) <= 1e-6:
            return lambda setting=setting: function(setting)
    raise RuntimeError("A contender never came within 1e-6.")


def in_agreement(problem, contenders):
    """Learning jobs, after checking that all reach the same mean, within sampling noise."""
    ours, *others = (problem.as_array(function(0.0))[:, -1] for function in contenders.values())
    for theirs in others:
        if (abs(ours.mean(0) - theirs.mean(0)) > 5 * np.sqrt((ours.var(0) + theirs.var(0)) / len(ours)) + 1e-4).any():
            raise RuntimeError("The contenders disagree.")
    return {name: lambda function=function: function(0.0) for name, function in contenders.items()}
