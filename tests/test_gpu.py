"""A GPU gives what the CPU gives. Where there is none, the same kernels run on an emulation of it."""

import functools
import re
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import truth
from truth import KEY, close, paper_game, slides

import jaxmal as jm
from jaxmal import dynamics, learners
from jaxmal.backend import batching, driver, machine, paths
from jaxmal.backend.compiler.instructions import UnsupportedError
from jaxmal.backend.gpu import GpuKernel
from jaxmal.dynamics import MeanField

REWARDS, TRANSITIONS, _ = truth.random_arrays(0, (2, 3), 3)
# More runs than the emulation has threads, and no whole number of warps.
STARTS = tuple(np.random.default_rng(0).dirichlet(np.ones(count), (301, 3)) for count in (2, 3))
GREEDY, BOLTZMANN = learners.EpsilonGreedy(0.2), learners.Boltzmann(0.3)
Q_LEARNER = learners.QLearning(0.1, GREEDY)
needs_hardware = pytest.mark.skipif(jax.default_backend() != "gpu", reason="needs a GPU")


def game():
    return jm.MarkovGame(REWARDS, TRANSITIONS, 0.5)


def q_values(arrays):
    return list(map(jm.QValues, arrays))


def jit(function):
    """With a cache of its own, so that the path is chosen anew."""
    return jax.jit(lambda *arguments: function(*arguments))


def without_a_gpu(function, *arguments):
    """From the CPU's kernel."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(paths, "_RUNS_PER_CORE", 2**40)
        return jax.device_get(function(*arguments))


def same(found, expected):
    jax.tree.map(functools.partial(np.testing.assert_array_equal, strict=True), jax.device_get(found), expected)


@pytest.fixture
def launches(gpu, monkeypatch):
    """Each launch's kernel and number of runs."""
    seen, launch = [], GpuKernel.__call__

    def record(kernel, *arguments):
        seen.append((kernel, arguments[-2]))
        launch(kernel, *arguments)

    monkeypatch.setattr(GpuKernel, "__call__", record)
    return seen


JOBS = {
    "smooth": lambda x: jm.solve(dynamics.StateCoupledReplicator(), game(), x, np.linspace(0, 10, 200)).policy,
    "piecewise": lambda x: jm.solve(dynamics.PiecewiseReplicator(samples=256), game(), x, [0, 20]).policy,
    "sliding": lambda x: jm.solve(MeanField(Q_LEARNER), game(), q_values(x), [0, 2]).q,
    "iterate": lambda x: jm.iterate(dynamics.ActorCritic(0.1), game(), x, 50, save_every=20).policy,
    "simulate": lambda x: jm.simulate(Q_LEARNER, game(), q_values(x), 200, key=KEY, save_every=100).q,
    "float32": lambda x: jm.simulate(learners.Automata(0.1), game(), x, 99, key=KEY, dtype=np.float32).policy,
    "regret": lambda x: (jm.regret(game(), x),),
}


@pytest.mark.parametrize("x64", [True, False])
@pytest.mark.parametrize("name", JOBS)
def test_a_kernel_gives_the_bits_of_the_cpu(name, x64, launches):
    with jax.enable_x64(x64):
        expected = without_a_gpu(JOBS[name], STARTS)
        assert not launches
        same(JOBS[name](STARTS), expected)
        same(jit(JOBS[name])(STARTS), expected)
    assert [runs for _, runs in launches] == [301, 301]


@pytest.mark.parametrize("name", ["smooth", "iterate"])
def test_derivatives(name, launches):
    def outcome(starts):
        return JOBS[name](starts)[0][:, -1, 0, 0].sum()

    def both(starts):
        return jax.grad(outcome)(starts), jax.jvp(outcome, (starts,), (starts,))[1]

    expected = without_a_gpu(both, STARTS)
    for found in both(STARTS), jit(both)(STARTS):
        jax.tree.map(lambda *pair: close(*pair, 1e-11), found, expected)
    assert len({kernel for kernel, _ in launches}) == 3


LEARNERS = [
    learners.Automata(0.1, penalty_rate=0.02),
    learners.ExpectedSarsa(0.1, BOLTZMANN),
    learners.FictitiousPlay(),
    learners.Fixed(),
    learners.Batched(learners.QLearning(0.1, BOLTZMANN), 3),
    learners.ExperienceWeightedAttraction(0.9, 0.5, 0.8),
    learners.OptimisticHedge(0.1),
    learners.RothErev(0.1, 0.1),
    learners.FrequencyAdjustedQ(0.1, BOLTZMANN, 0.2),
    learners.Hedge(0.1),
    learners.LenientQ(0.1, BOLTZMANN, 3),
    learners.QLearning(learners.PowerDecay(0.5, 0.6), learners.EpsilonGreedy(learners.ExponentialDecay(1.0, 0.01))),
    learners.RegretMatching(),
    learners.SoftmaxPolicyGradient(0.1),
    learners.WoLFPHC(0.1, 0.01, 0.02),
]
MODELS = [
    dynamics.ActorCritic(0.1),
    dynamics.BestResponse(resolution=1e-2),
    dynamics.BoltzmannQ(0.2),
    dynamics.DiscreteReplicator(),
    dynamics.BrownVonNeumannNash(),
    dynamics.LenientBoltzmannQ(0.2),
    dynamics.Logit(0.2),
    MeanField(learners.Automata(0.1)),
    dynamics.PiecewiseReplicator(samples=64),
    dynamics.PolicyGradient(),
    dynamics.Projection(),
    dynamics.Replicator(),
    dynamics.ReplicatorMutator([[0.9, 0.1], [0.2, 0.8]]),
    dynamics.Sarsa(0.1),
    dynamics.Smith(),
    dynamics.StateCoupledReplicator(),
    dynamics.StateGameReplicator(),
]


def test_every_built_in_rule_is_listed():
    abstract = {learners.Learner, dynamics.Dynamics, dynamics.Selection}
    public = {getattr(module, name) for module in (learners, dynamics) for name in module.__all__}
    rules = {each for each in public if issubclass(each, learners.rule.Rule)}
    assert rules - abstract == set(map(type, LEARNERS + MODELS))


@pytest.mark.skipif(sys.platform != "linux", reason="NVIDIA's tools are installed only on Linux")
@pytest.mark.parametrize("rule", LEARNERS + MODELS, ids=lambda rule: type(rule).__name__)
def test_every_rule_assembles_and_follows_the_cpu(rule, launches, tmp_path):
    from cuda.pathfinder import find_nvidia_binary_utility

    rewards, transitions, _ = truth.random_arrays(0, (2, 2), 2)
    stateless = isinstance(rule, learners.FictitiousPlay | learners.RegretMatching | dynamics.Replicator)
    own = jm.games.stag_hunt() if stateless else jm.MarkovGame(rewards, transitions, 0.5)
    start = jm.random_policy(own, KEY, 40)
    start = q_values(start) if rule.keeps_q else start

    def run():
        if isinstance(rule, learners.Learner):
            return jm.simulate(rule, own, start, 100, key=KEY, save_every=50).policy
        return jm.solve(rule, own, start, [0, 1, 2]).policy

    close(run(), without_a_gpu(run), 1e-9)
    ((kernel, _),) = launches
    (tmp_path / "run.ptx").write_text(kernel.ptx)
    ptxas = Path(find_nvidia_binary_utility("nvcc")).with_name("ptxas")
    for architecture in "sm_80", "sm_90":
        command = [ptxas, f"-arch={architecture}", "run.ptx", "-o", "run.cubin"]
        subprocess.run(command, cwd=tmp_path, check=True)


def test_large_tables_and_batches_that_broadcast(launches):
    rewards, transitions, policy = truth.random_arrays(0, (3, 3), 40)
    large = jm.MarkovGame(rewards[:, None] * np.linspace(1, 2, 7)[:, None, None, None], transitions, 0.9)
    learner = learners.QLearning(np.linspace(0.1, 0.5, 11)[:, None], GREEDY)

    def run():
        result = jm.simulate(learner, large, q_values(policy), 500, key=KEY, save_every=100, record=True)
        return result.q, result.frequencies, result.final.memory

    same(run(), without_a_gpu(run))
    assert launches[0][0].source.scratch > 0 and launches[0][1] == 77


def test_results_too_large_for_one_launch_gather_on_the_host(launches, monkeypatch):
    monkeypatch.setattr("jaxmal.backend.gpu._FOR_RESULTS", 2**20 / machine.memory_of(jax.devices()[0]))
    found = JOBS["smooth"](STARTS)
    same(found, without_a_gpu(JOBS["smooth"], STARTS))
    assert len(launches) > 2 and sum(runs for _, runs in launches) == 301
    assert {device.platform for device in found[0].devices()} == {"cpu"}


@pytest.mark.parametrize("shares", [0.3, np.linspace(0.1, 0.9, 5)], ids=["a run each", "a batch each"])
def test_sweeps(shares, launches):
    start, rates = np.stack([shares, 1 - shares], -1), np.r_[np.nan, np.linspace(0.1, 1, 79)]

    def outcome(rate):
        return jm.iterate(dynamics.ActorCritic(rate), jm.games.stag_hunt(), (start, start), 50).policy[0][..., -1, 0]

    with pytest.warns(RuntimeWarning, match="1 of 80"):
        found = jm.sweep(outcome, {"rate": rates}).value.values
    assert sum(count for _, count in launches) == found.size and np.isnan(found[0]).all()
    same(found[1:], without_a_gpu(outcome, rates[1:].reshape(-1, *[1] * np.ndim(shares))))


def test_a_failed_run_is_named(launches):
    def run(steps):
        return jm.solve(dynamics.BoltzmannQ(steps), game(), [x[0] for x in STARTS], [0, 5], max_steps=200).policy

    temperatures = np.r_[np.ones(40), 1e-4, np.ones(9)]
    with pytest.raises(jm.RunError, match=r"1 of 50 runs failed. Run \[40\]"):
        run(temperatures)
    with pytest.raises(Exception, match=r"1 of 50 runs failed. Run \[40\]"):
        jax.block_until_ready(jit(run)(temperatures))
    assert len(launches) == 2


def test_numbers_below_the_smallest_normal_one_count_as_zero_in_tests_and_logarithms(launches):
    def save(now):
        tiny = now.policy[0] * 1e-300 * jnp.array([1e-10, -1e-10]) / now.policy[1]
        return jnp.log(tiny), tiny > 0, tiny < 0, tiny >= 0, tiny <= 0, tiny == 0, tiny != 0

    def run():
        return jm.iterate(learners.Fixed(), jm.games.stag_hunt(), (np.full((2, 2), 0.5),) * 2, 0, save=save).saved

    same(run(), without_a_gpu(run))
    assert launches


def test_progress_and_ctrl_c(launches, ctrl_c):
    def run(steps):
        return jm.simulate(*slides("BoS"), steps, key=KEY, save_every=steps, runs=100).q

    before = jax.device_get(run(10))
    seen = ctrl_c(lambda: run(2 * 10**9))
    assert 0 <= seen[0] < seen[-1] < 100
    same(run(10), before)


def test_a_small_batch_goes_to_the_cpu_under_jit_too(launches, monkeypatch):
    expected = jax.device_get(JOBS["simulate"](STARTS))
    monkeypatch.setattr(paths, "_RUNS_PER_CORE", 1000)
    found = JOBS["simulate"](STARTS)
    same(found, expected)
    same(jit(JOBS["simulate"])(STARTS), expected)
    assert len(launches) == 1 and not found[0].committed and {each.platform for each in found[0].devices()} == {"cpu"}


def refuse(_):
    raise UnsupportedError("there is no cuda-core")


@pytest.mark.parametrize("name", ["iterate", "simulate"])
def test_on_xla_the_steps_have_a_known_count(name, gpu, monkeypatch):
    monkeypatch.setattr(driver, "require_gpu", refuse)
    loops = re.findall(r" while\(.*", jit(JOBS[name]).lower(STARTS).compile().as_text())
    assert loops and all("known_trip_count" in loop for loop in loops)


@pytest.mark.parametrize("name", ["smooth", "piecewise", "sliding", "iterate", "simulate"])
def test_without_cuda_core_xla_gives_the_same(name, launches, monkeypatch, float32):
    """It has to compute in float64 while JAX does not."""

    def outcome(starts):
        return JOBS[name](starts)[0][:, -1, 0, 0].sum()

    few = [x[:3].astype(np.float32) for x in STARTS]
    functions = [JOBS[name]] + [lambda x: jit(jax.grad(outcome))(x)] * (name in ("smooth", "iterate"))
    expected = [without_a_gpu(function, few) for function in functions]
    monkeypatch.setattr(driver, "require_gpu", refuse)
    monkeypatch.setattr(batching, "_launch", None)
    for function, wanted in zip(functions, expected, strict=True):
        jax.tree.map(lambda *pair: close(*pair, 2e-7), function(few), wanted)
    assert not launches


def test_float32_products_are_exact_on_xla():
    def run(start):
        save = lambda now: jax.scipy.special.erfinv(now.policy[0] @ now.policy[0].T)  # noqa: E731
        return jm.iterate(dynamics.ActorCritic(0.1), game(), start, 1, save=save, dtype=np.float32).saved

    products = [line for line in jit(run).lower(STARTS).as_text().splitlines() if "dot_general" in line]
    assert products and all("HIGHEST" in line for line in products)


@needs_hardware
def test_a_large_batch_stays_on_the_gpu_and_is_checked_there():
    own, model = paper_game("PD"), dynamics.StateCoupledReplicator()
    starts = jm.random_policy(own, KEY, 2**17)
    found = jm.solve(model, own, starts, [0, 5]).policy
    assert {device.platform for device in found[0].devices()} == {"gpu"}
    same(found, without_a_gpu(lambda: jm.solve(model, own, starts, [0, 5]).policy))
    with pytest.raises(ValueError, match=r"start\[1\]\[70000, 1, 0\] is -1"):
        jm.solve(model, own, (starts[0], starts[1].at[70000, 1, 0].set(-1)), [0, 5])
