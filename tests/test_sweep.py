import os
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import xarray
from truth import KEY, close, paper_game, policy_of, slides

import jaxmal as jm
from jaxmal.backend import threads
from jaxmal.dynamics import Replicator


def logistic(gain, start):
    game = jm.NormalFormGame((jnp.stack([gain, 0.0]),))
    return jm.solve(Replicator(), game, (jnp.stack([start, 1 - start]),), [0, 1]).policy[0][-1]


def test_matches_the_closed_form_and_compiles_once(compilations):
    gain, start = np.linspace(-2, 2, 41), np.linspace(0.1, 0.9, 50)
    jm.sweep(logistic, {"gain": -gain, "start": start})
    compilations.clear()
    found = jm.sweep(logistic, {"gain": gain, "start": start})
    assert not compilations
    assert found.value.dims == ("gain", "start", "value_dim_0") and found.ok.all() and found.attrs["failed"] == 0
    close(found.value[..., 0], 1 / (1 + (1 / start - 1) * np.exp(-gain[:, None])), 1e-8)
    close(found.gain, gain, 0)


def test_a_second_sweep_sees_changed_variables():
    offsets = [1.0, np.ones(2)]

    def function(x):
        return x + offsets[0] + offsets[1]

    for offsets[0], offsets[1] in [(1.0, np.ones(2)), (2.0, np.ones(2)), (2.0, np.zeros(2))]:
        close(jm.sweep(function, {"x": [5.0]}).value, [5 + offsets[0] + offsets[1]], 0)


def test_a_failure_is_marked_even_if_the_function_hides_it():
    def function(gain, start):
        share = jax.jit(logistic)(gain, start)[0]
        return {
            "share": share,
            "wins": jnp.where(share > 0.5, 1.0, 0.0),
            "slope": jax.grad(lambda g: logistic(g, start)[0])(gain),
        }

    with pytest.warns(RuntimeWarning, match="3 of 4"):
        found = jm.sweep(function, {"gain": [0.0, np.nan], "start": [0.5, 1.5]})
    assert found.ok.values.tolist() == [[True, False], [False, False]] and found.attrs["failed"] == 3
    assert np.isnan(found.wins.values).sum() == 3
    close([found.share[0, 0], found.slope[0, 0]], [0.5, 0.25], 1e-8)


def test_a_function_may_have_a_loop_of_its_own():
    found = jm.sweep(lambda x: jax.lax.while_loop(lambda y: y < 10, lambda y: 2 * y, x), {"x": [1.0, 3.0, 11.0]})
    close(found.value, [16, 12, 11], 0)


def wins(gain):
    return jnp.where(logistic(gain, 0.5)[0] > 0.5, 1.0, 0.0)


def count_up(gain, most):
    return jax.lax.while_loop(lambda total: total < most, lambda total: total + 1 + wins(gain), 0.0)


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda g: jax.lax.scan(lambda a, x: (a + wins(x), a), 0.0, jnp.array([g, -1]), reverse=True)[0], [1, 0]),
        (lambda g: count_up(g, 3), [4, 3]),
        (lambda g: jax.vmap(count_up, (None, 0))(g, jnp.array([1, 3])), [[2, 4], [1, 3]]),
        (lambda g: jax.lax.while_loop(lambda total: total < 2 * wins(g), lambda total: total + 1, 0.0), [2, 0]),
        (lambda g: jax.lax.cond(g < 0, lambda: wins(jnp.sqrt(g)), lambda: wins(g)), [1, np.nan]),
        (lambda g: jax.lax.cond(g < 0, lambda: 7.0, lambda: wins(jnp.sqrt(g))), [1, 7]),
        (lambda g: jax.checkpoint(wins)(g), [1, 0]),
    ],
    ids=["scan", "while", "vmap of while", "condition", "branch taken", "branch not taken", "checkpoint"],
)
def test_a_hidden_failure_is_marked_within_loops_and_branches(function, expected):
    with pytest.warns(RuntimeWarning, match="of 3 points"):
        found = jm.sweep(function, {"g": [1.0, -1.0, np.nan]})
    np.testing.assert_array_equal(found.value[:2], expected)
    assert np.isnan(found.value[2]).all() and not found.ok[2]


def test_a_failed_run_loses_no_other_of_its_point():
    def function(gain):
        return jax.vmap(logistic, (None, 0))(gain, jnp.array([0.5, 1.5]))[:, 0]

    with pytest.warns(RuntimeWarning, match="1 of 1"):
        np.testing.assert_array_equal(jm.sweep(function, {"gain": [0.0]}).value, [[0.5, np.nan]])


def test_a_failed_run_that_all_points_share_fails_them_all():
    game = jm.games.matching_pennies()

    def function(offset):
        return offset + (jm.solve(Replicator(), game, ([0.9, 0.1],) * 2, [0, 100], max_steps=3).policy[0][-1, 0] > 0)

    with pytest.warns(RuntimeWarning, match="2 of 2"):
        assert np.isnan(jm.sweep(function, {"offset": [1.0, 2.0]}).value).all()


def test_analyses_fail_point_by_point_too():
    with pytest.warns(RuntimeWarning, match="1 of 2"):
        found = jm.sweep(lambda x: jm.average_reward(jm.games.stag_hunt(), (x, x))[0], {"x": [[1, 0], [1, 1]]})
    np.testing.assert_array_equal(found.value, [4, np.nan])

    def share(mutation):
        return jm.long_run(jm.populations.Fermi(10, 1.0, mutation), jm.PopulationGame(np.ones((2, 2)))).shares[0]

    with pytest.warns(RuntimeWarning, match="1 of 2"):
        np.testing.assert_allclose(jm.sweep(share, {"mutation": [0.1, 2.0]}).value, [0.5, np.nan], 1e-12)


SCRIPT = """
import sys, time, jax, numpy as np
if len(sys.argv) > 2:
    jax.distributed.initialize(sys.argv[2], 2, int(sys.argv[3]), coordinator_bind_address=sys.argv[2])
import jaxmal as jm

def learned(epsilon, key):
    learner = jm.learners.QLearning(0.1, jm.learners.EpsilonGreedy(epsilon))
    return jm.simulate(learner, jm.games.stag_hunt(), [jm.QValues([0, 0])] * 2, 40, key=key, save_every=40).q[0][-1]

def swept(**options):
    return jm.sweep(learned, {"epsilon": np.linspace(0, 1, 1001)}, key=jax.random.key(0), **options).value

# One share ends over a minute after the other.
time.sleep(62 * (sys.argv[3:] == ["1"]))
np.save(sys.argv[1], found := swept())
assert not sys.argv[2:] or found.identical(swept(checkpoint=sys.argv[1].rsplit("/", 1)[0] + "/store"))
"""


@pytest.mark.waits
def test_devices_and_processes_do_not_change_sampled_results(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{free.getsockname()[1]}"

    def launch(name, *arguments, devices=1):
        local = {key: value for key, value in os.environ.items() if "proxy" not in key.lower()}
        local |= {"JAX_NUM_CPU_DEVICES": str(devices), "JAX_PLATFORMS": "cpu"}
        return subprocess.Popen([sys.executable, "-c", SCRIPT, tmp_path / name, *arguments], env=local)

    jobs = [launch("one"), launch("devices", devices=3), launch("first", address, "0"), launch("second", address, "1")]
    try:
        assert [job.wait(200) for job in jobs] == [0] * 4
    finally:
        for job in jobs:
            job.kill()
    alone = np.load(tmp_path / "one.npy")
    assert len(np.unique(alone, axis=0)) > 900
    for name in ("devices", "first", "second"):
        np.testing.assert_array_equal(np.load(tmp_path / f"{name}.npy"), alone)


def test_progress_shows_only_for_long_work_on_a_screen(monkeypatch, capsys):
    def run():
        # Work that is sure to be brief stays in the caller's thread, without a bar. A loop may be long.
        jm.sweep(lambda x: jax.lax.while_loop(lambda y: y < 100, lambda y: y + 1, x), {"x": np.arange(100.0)})
        return capsys.readouterr().err

    monkeypatch.setitem(sys.modules, "ipykernel", sys)
    assert not run()
    monkeypatch.setattr(threads, "QUIET_SECONDS", 0)
    assert "point" in run()
    monkeypatch.delitem(sys.modules, "ipykernel")
    assert not run()


@pytest.mark.parametrize(
    ("function", "axes", "message"),
    [
        (lambda x: x, [1, 2], "dict"),
        (lambda x: x, {"x": 1.0}, "non-empty list"),
        (lambda x: x, {"x": ["a"]}, "numbers"),
        (lambda x: {"x": x}, {"x": [1]}, "like an axis"),
        (lambda x, y: jnp.zeros(10**6), {"x": range(10**4), "y": range(10**4)}, "GB.*Return less"),
    ],
)
def test_bad_requests_are_refused(function, axes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jm.sweep(function, axes)


def test_trajectories_round_trip_through_xarray(tmp_path):
    sampled = jm.simulate(
        slides("PD")[0], jm.games.prisoners_dilemma(), slides("PD")[2], 4, key=KEY, runs=3, record=True
    )
    piecewise = jm.solve(jm.dynamics.PiecewiseReplicator(), paper_game("PD"), policy_of([0.3, 0.8, 0.1, 0.3]), [0, 20])
    for name, result in (("sampled", sampled), ("piecewise", piecewise)):
        result.to_xarray().to_netcdf(tmp_path / name, engine="scipy")
    loaded = xarray.load_dataset(tmp_path / "sampled")
    close(loaded.q_1.sel(time=4, action_1="C"), sampled.q[1][:, 4, 1], 0)
    close(loaded.frequencies.sel(until=2, action_0="C", action_1="D"), sampled.frequencies[:, 1, 1, 0], 0)
    loaded = xarray.load_dataset(tmp_path / "piecewise")
    close(loaded.policy_0.sel(state="state 2", action_0="D"), piecewise.policy[0][:, 1, 1], 0)
    close(loaded.switch_ts, piecewise.switches.ts, 0)
