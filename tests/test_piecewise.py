import jax
import numpy as np
import pytest
import truth
from scipy.integrate import solve_ivp
from scipy.special import expit, logit
from truth import KEY, close, coordinates, paper_game, policy_of

import jaxmal as jm
from jaxmal.dynamics import PiecewiseReplicator

FIGURE_5 = [0.3, 0.8, 0.1, 0.3]
TS = np.array([0, 10, 20, 1000.0])


def run(p, name="PD", ts=TS, **options):
    game = paper_game(name)
    return jm.solve(PiecewiseReplicator(), jm.MarkovGame(game.rewards, game.transitions), policy_of(p), ts, **options)


def gains(state, x, y):
    """Closed forms with the signs of a PD state's four gains, from the other state's policy."""
    if state == 0:
        return np.array(
            [[76 * a * b - 24 * a - 64 * b + 1, -2 * a * b - 6 * a + 14 * b - 3] for a, b in ((x, y), (y, x))]
        )
    return np.array([[34 * a * b - 8 * a - 28 * b + 1, -12 * a * b - 12 * a + 28 * b + 3] for a, b in ((x, y), (y, x))])


def test_figure_5_route():
    result = run(FIGURE_5)
    close(coordinates(result.policy)[2:], [[0.020, 0.706, 0.454, 0.132], [0, 1, 1, 0]], 1.5e-3)
    switches = result.switches
    assert switches.state.tolist() == [0, 0]
    assert [np.argwhere(cell).tolist() for cell in (switches.before[0], *switches.after)] == [
        [[0, 1]],
        [[1, 1]],
        [[1, 0]],
    ]
    at_switches = coordinates(run(FIGURE_5, ts=[0, *switches.ts, 20]).policy)[1:3]
    close([abs(gains(0, *p[2:])).min() for p in at_switches], [0, 0], 1e-8)


def test_matches_a_scipy_loop_with_events():
    """Its mean games come from a dense grid, not from the model's sample."""
    grid = (np.indices((400, 400)).reshape(2, -1) + 0.5) / 400
    tables = np.asarray(jm.state_games(paper_game("PD"), policy_of(np.tile(grid.T, 2))).payoffs)

    def signs(z):
        return [gains(0, *expit(z[2:])) > 0, gains(1, *expit(z[:2])) > 0]

    z, t = logit(FIGURE_5), 0.0
    while t < 20:
        held = [
            tables[:, ((gains(s, *grid) > 0) == sign[..., None]).all((0, 1)), s].mean(1)
            for s, sign in enumerate(signs(z))
        ]

        def field(_, z, held=held):
            x = np.stack([expit(z), expit(-z)], -1)
            return np.ravel(
                [[(A[0] - A[1]) @ x[2 * s + 1], x[2 * s] @ (B[:, 0] - B[:, 1])] for s, (A, B) in enumerate(held)]
            )

        def leaves(_, z, inside=np.where(signs(z), 1, -1)):  # noqa: B008
            return (inside * [gains(0, *expit(z[2:])), gains(1, *expit(z[:2]))]).min() + 1e-9

        leaves.terminal = True
        segment = solve_ivp(field, (t, 20), z, events=leaves, rtol=1e-9, atol=1e-9, max_step=0.5)
        z, t = segment.y[:, -1], segment.t[-1]
    close(coordinates(run(FIGURE_5).policy)[2], expit(z), 1e-3)


@pytest.mark.parametrize("name", ["PD", "CI"])
def test_batches_miss_no_switch_and_end_at_equilibria(name):
    starts, ts = np.random.default_rng(0).random((100, 4)), np.append(np.linspace(0, 60, 1201), 30_000)
    dense, sparse = run(starts, name, ts), run(starts, name, ts[[0, -1]])
    np.testing.assert_array_equal(dense.switches.count, sparse.switches.count)
    np.testing.assert_allclose(dense.switches.ts, sparse.switches.ts, rtol=1e-6, atol=1e-6)
    cells = np.asarray(jm.cell_of(paper_game(name), dense.policy))
    for row, switches in zip(cells, zip(*map(np.asarray, dense.switches), strict=True), strict=True):
        expected = np.repeat(row[:1], len(ts), 0)
        for time, state, _, after in list(zip(*switches[1:], strict=True))[: switches[0]]:
            expected[ts > time, state] = after
        np.testing.assert_array_equal(row, expected)
    ends = {tuple(p) for p in np.round(coordinates(sparse.policy)[:, -1], 6).tolist()}
    assert ends == ({(0, 1, 1, 0), (1, 0, 0, 1)} if name == "PD" else {(0, 1, 1, 0), (1, 0, 1, 0)})


def test_start_on_a_boundary_follows_its_neighbours():
    on = np.array([0.3, 0.8, 0.25, (6 * 0.25 + 3) / (14 - 2 * 0.25)])
    for nudge in (1e-9, -1e-9):
        close(coordinates(run(on).policy), coordinates(run(on + [0, 0, 0, nudge]).policy), 1e-6)


def test_float32_and_other_units_give_the_same_path():
    expected, game = run(FIGURE_5), paper_game("PD")
    scaled = jm.MarkovGame([1e-6 * (table - 1000) for table in game.rewards], game.transitions)
    close(jm.solve(PiecewiseReplicator(), scaled, policy_of(FIGURE_5), 1e6 * TS).policy, expected.policy, 1e-6)
    with jax.enable_x64(False):
        single = run(FIGURE_5)
    close(single.policy, expected.policy, 1e-3)
    close(single.switches.ts, expected.switches.ts, 1e-2)


def test_gradient_carries_the_motion_of_the_switches():
    def outcome(p):
        result = run(p)
        return jax.numpy.append(coordinates(result.policy)[2], result.switches.ts[:2])

    close(jax.jacrev(outcome)(np.array(FIGURE_5)), truth.finite_differences(outcome, FIGURE_5, 1e-5), 1e-4)


def test_gradient_with_respect_to_the_game_is_refused():
    def outcome(stay):
        return (
            jm.solve(PiecewiseReplicator(), jm.games.two_state_prisoners_dilemma(stay=stay), policy_of(FIGURE_5), TS)
            .policy[0]
            .sum()
        )

    with pytest.raises(TypeError, match="StateGameReplicator"):
        jax.grad(outcome)(0.9)


def test_three_players_and_overflow():
    game = jm.games.random_game(KEY, (2, 3, 2), states=3)
    starts = jm.random_policy(game, KEY, 20)
    result = jm.solve(PiecewiseReplicator(samples=2**10, max_switches=3), game, starts, [0, 30], throw=False)
    np.testing.assert_array_equal(result.ok, result.switches.count <= 3)
    assert 0 < result.ok.sum() < 20 and np.isnan(result.policy[0][~result.ok]).all()
    cells = np.asarray(jm.cell_of(game, [x[result.ok] for x in result.policy]))
    for (first, last), count, states, after in zip(
        cells, *(np.asarray(result.switches[i])[result.ok] for i in (0, 2, 4)), strict=True
    ):
        replayed = first.copy()
        replayed[states[:count]] = after[:count]
        np.testing.assert_array_equal(replayed, last)
