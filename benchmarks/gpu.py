"""Check a GPU against the CPU, then time the standard jobs on it, beside plain JAX and hand-written CUDA kernels.

Name jobs as JOB or JOB:ACTIONS:STATES. Only the end of each path is kept. Without a GPU it times nothing, and gives
only each kernel's registers and spills.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from cuda.pathfinder import find_nvidia_binary_utility
from problems import AUTOMATA_RATE, EPSILON, LEARNING, ODES, Q_RATE, STEPS, TS, Problem
from timing import TOLERANCES, at_accuracy, best_of, in_agreement, seconds

from jaxmal.backend import paths
from jaxmal.backend.driver import device_address
from jaxmal.backend.gpu import GpuKernel

HERE, ENDS = Path(__file__).parent, TS[[0, -1]]
JOBS = [*ODES, *LEARNING, "replicator:5", "state-coupled:2:4", "q-model:10", "q-learners:10", "automata:2:10"]


def in_cuda(problem):
    from cuda import core

    (gpu := core.Device(0)).set_current()
    stream, (runs, _, states, actions) = gpu.create_stream(), problem.starts.shape
    kind = 0 if problem.name in ODES else LEARNING.index(problem.name)
    options = core.ProgramOptions(
        arch=f"sm_{gpu.arch}", define_macro=[("N", str(actions)), ("S", str(states)), ("KIND", str(kind))]
    )
    code = core.Program((HERE / "kernels.cu").read_text("utf-8"), "c++", options).compile("cubin")
    kernel = code.get_kernel("ode" if problem.name in ODES else "learn")
    rewards, transitions, starts = map(jnp.asarray, (problem.rewards, problem.transitions, problem.starts))
    seeds = jax.random.bits(jax.random.key(2), (runs,), np.uint32).block_until_ready()

    def launch(steps):
        ends, rate = starts.copy().block_until_ready(), AUTOMATA_RATE if problem.name == "automata" else Q_RATE
        if problem.name in ODES:
            rest = np.int32(runs), np.int32(steps), np.float64(TS[-1])
        else:
            rest = device_address(seeds), *np.int32([runs, STEPS]), *np.float32([rate, EPSILON])
        grid = core.LaunchConfig(grid=-(-runs // 128), block=128)
        core.launch(stream, grid, kernel, *map(device_address, (rewards, transitions, ends)), *rest)
        stream.sync()
        return ends

    return launch


def compare(problem):
    """Seconds for the first call, and each contender's warm time."""
    contenders = {"jaxmal": problem.in_jaxmal(ENDS), "plain JAX": problem.in_plain_jax(ENDS[1:])}
    first, contenders["CUDA"] = seconds(lambda: contenders["jaxmal"](1e-7)), in_cuda(problem)
    if problem.name in LEARNING:
        return first, best_of(in_agreement(problem, contenders | {"float32": problem.in_jaxmal(dtype=np.float32)}), 3)
    truth, ladders = problem.as_array(contenders["CUDA"](5000)), {"CUDA": np.round(10 * 1.2 ** np.arange(30))}
    timed = {n: at_accuracy(problem, run, truth, ladders.get(n, TOLERANCES[2:])) for n, run in contenders.items()}
    return first, best_of(timed, 3)


def resources(name, size):
    """Registers, and bytes of spills, on an H100."""
    with mock.patch.object(paths, "Kernel", wraps=paths.Kernel) as made:
        Problem.random(name, *size, runs=2).in_jaxmal(ENDS)(1e-7)
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "run.ptx").write_text(GpuKernel(made.call_args.args[0], 2**36).ptx)
        command = [Path(find_nvidia_binary_utility("nvcc")).with_name("ptxas"), "-v", "-arch=sm_90", "run.ptx"]
        report = subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stderr
    return [re.search(rf"(\d+) {words}", report)[1] for words in ("registers", "bytes spill stores")]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="*", default=JOBS)
    parser.add_argument("--runs", type=int, default=2**20)
    parser.add_argument("--unchecked", action="store_true", help="skip the comparison with the CPU")
    options = parser.parse_args()
    os.environ["JAXMAL_GPU_KERNELS"] = "1"
    # The tests' processes share the GPU with this one.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    if not (on_gpu := jax.default_backend() == "gpu"):
        print("JAX has no GPU, so nothing is timed.")
    elif not options.unchecked:
        tests = ["tests/test_gpu.py", "tests/test_compiler.py", "-n", str(min(os.cpu_count(), 8))]
        subprocess.run([sys.executable, "-m", "pytest", *tests], cwd=HERE.parent, check=True)
    columns = ["Job", "Actions", "States", "Registers", "Spills"]
    if on_gpu:
        print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}, {options.runs:,} runs")
        columns += ["First call", "jaxmal", "plain JAX", "CUDA", "CUDA, against float32"]
    print(f"| {' | '.join(columns)} |\n{'|---' * len(columns)}|")
    for name, *size in (job.split(":") for job in options.jobs):
        jax.config.update("jax_enable_x64", name in ODES)
        problem = Problem.random(name, *(size := list(map(int, size))), runs=options.runs if on_gpu else 2)
        cells = []
        if on_gpu:
            first, times = compare(problem)
            cells = [
                f"{first:.1f} s",
                f"{times['jaxmal'] * 1e3:,.1f} ms",
                f"{times['plain JAX'] / times['jaxmal']:.1f}×",
            ]
            cells += [f"{times['CUDA'] / times[ours]:.2f}×" if ours in times else "" for ours in ("jaxmal", "float32")]
        cells = [name, *map(str, problem.starts.shape[:1:-1]), *resources(name, size), *cells]
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
