import jax
import numpy as np
import pytest
import truth
from truth import KEY, PAPERS, close, coordinates, paper_game, policy_of

import jaxmal as jm
from jaxmal.analysis.cells.space import CellSpace

STATES = [("PD", 0), ("PD", 1), ("CI", 0), ("CI", 1)]


def polynomials(name, state, x, y):
    """The closed forms that vanish on a state's boundaries."""
    return np.array(
        [eval(form, {"x": x, "y": y}) + 0 * x for form in PAPERS[f"p1_{name}_cells_state{state + 1}"]["sign_polys"]]
    )


def other_state(policy, state):
    return policy[0][..., 1 - state, 0], policy[1][..., 1 - state, 0]


@pytest.mark.parametrize(("name", "state"), STATES)
def test_cells_and_their_areas(name, state, float32):
    found = jm.cells(paper_game(name), state)
    areas = {
        "+".join(f"{a}{b}" for a, b in np.argwhere(mask)): area
        for mask, area in zip(found.equilibria, found.volume, strict=True)
    }
    assert areas == pytest.approx(PAPERS[f"p1_{name}_cells_state{state + 1}"]["area_by_eq"], abs=1e-4)
    np.testing.assert_array_equal(jm.cell_of(paper_game(name), found.witness)[:, state], found.equilibria)


def test_descent_finds_the_cell_that_the_sample_misses():
    found = jm.cells(paper_game("PD"), "state 1", samples=256)
    assert len(found) == 5 and found.volume[-1] == 0 and "(C, C) (D, D)" in repr(found)


@pytest.mark.parametrize(("name", "state"), STATES)
def test_boundaries_match_the_closed_forms(name, state):
    game, case = paper_game(name), PAPERS[f"p1_{name}_cells_state{state + 1}"]
    found = jm.cell_boundaries(game, state)
    x, y = other_state(found.policy, state)
    assert abs(polynomials(name, state, x, y)).min(0).max() < 1e-9
    junctions = sorted(zip(*other_state(found.junctions, state), strict=True))
    close(
        np.reshape(junctions, (-1, 2)), np.reshape([entry["point"] for entry in case["intersections"]], (-1, 2)), 1e-9
    )
    assert max(abs(np.diff(other_state(curve, state))).max() for curve in found.curves) < 0.01
    around = np.clip(np.stack([x, y], -1)[:, None] + 1e-6 * np.array([[1, 0], [0, 1], [-1, 0], [0, -1]]), 0, 1)
    seen = np.asarray(jm.cell_of(game, policy_of(np.tile(around, 2))))[:, :, state]
    assert (seen != seen[:, :1]).any((1, 2, 3)).all()


def test_nearest_boundary_matches_a_search_of_the_curves():
    points = np.random.default_rng(0).random((60, 4)) ** 2
    for state in (0, 1):
        found = jax.vmap(lambda p, state=state: jm.nearest_boundary(paper_game("PD"), state, policy_of(p)))(points)
        assert abs(polynomials("PD", state, *other_state(found.policy, state))).min(0).max() < 1e-9
        curves = np.stack(other_state(jm.cell_boundaries(paper_game("PD"), state, points=1024).policy, state), -1)
        gaps = np.sqrt(2) * np.linalg.norm(points[:, None, 2 - 2 * state : 4 - 2 * state] - curves, axis=-1).min(-1)
        assert (found.distance <= gaps + 1e-9).all() and (found.distance > gaps - 1e-3).all()
        close(coordinates(found.policy)[:, 2 * state : 2 * state + 2], points[:, 2 * state : 2 * state + 2], 1e-12)


def test_nearest_boundary_differentiates():
    def distance(numbers):
        return jm.nearest_boundary(
            jm.games.two_state_prisoners_dilemma(numbers[0], numbers[1]), 0, policy_of(numbers[2:])
        ).distance

    numbers = np.array([1.0, 0.9, 0.4, 0.6, 0.7, 0.2])
    close(jax.jit(jax.grad(distance))(numbers), truth.finite_differences(distance, numbers), 1e-6)
    flat = jm.games.two_state_prisoners_dilemma(stay=0.5)
    assert jm.nearest_boundary(flat, 0, policy_of(numbers[2:])).distance == np.inf


def test_derivatives_pass_through_a_closed_class():
    rewards, transitions, policy = truth.random_arrays(0, (2, 2), 4)
    transitions[2:, ..., :2] = 0
    transitions /= transitions.sum(-1, keepdims=True)
    space, point = CellSpace.of(jm.MarkovGame(rewards, transitions), 0), np.asarray(coordinates(policy))[2:]

    def expected(point):
        tables = truth.state_games(rewards, transitions, np.array(policy_of([0.5, 0.5, *point])))[:, 0]
        losses = [(table - np.flip(table, k)) / np.ptp(rewards[k]) for k, table in enumerate(tables)]
        return np.stack(losses, -1).ravel()

    slopes = jax.jit(jax.jacrev(lambda point: space.flat_gains(point)))
    close(space.each("flat_gains", point[None])[0], expected(point), 1e-14)
    close(slopes(point), truth.finite_differences(expected, point), 1e-9)
    close(jax.jit(jax.jacfwd(slopes))(point), truth.finite_differences(slopes, point), 1e-9)


@pytest.mark.parametrize(("states", "seed"), [(5, 183), (60, 0)])
def test_nearest_boundary_reaches_a_cell_that_its_samples_miss(states, seed):
    rng = np.random.default_rng(seed)
    rewards, transitions = rng.random((2, states, 2, 2)), rng.dirichlet(np.ones(states), (states, 2, 2))
    policy = tuple(rng.dirichlet([1, 1], (2, states)))
    found = jm.nearest_boundary(jm.MarkovGame(rewards, transitions), 0, policy)
    tables = truth.state_games(rewards, transitions, found.policy)[:, 0]
    assert min(abs(np.diff(table, axis=k)).min() for k, table in enumerate(tables)) < 1e-12
    close(found.distance, np.linalg.norm(np.subtract(found.policy, policy)), 1e-12)


def test_a_game_too_large_to_search_is_refused():
    game = jm.MarkovGame(np.ones((2, 400, 2, 2)), successors=np.zeros((400, 2, 2), int))
    with pytest.raises(ValueError, match="limit"):
        jm.cells(game, 0)


def test_three_states_and_three_players():
    rewards, transitions, _ = truth.random_arrays(1, (2, 2, 2), 3)
    game = jm.MarkovGame(rewards, transitions**4 / (transitions**4).sum(-1, keepdims=True))
    found = jm.cells(game, 1, samples=2**12)
    np.testing.assert_array_equal(jm.cell_of(game, found.witness)[:, 1], found.equilibria)
    sampled = np.asarray(jm.cell_of(game, jm.random_policy(game, KEY, 5000)))[:, 1]
    close((sampled[:, None] == found.equilibria).all((2, 3, 4)).mean(0), found.volume, 0.03)
    assert len(found) > 1 and (sampled[:, None] == found.equilibria).all((2, 3, 4)).any(1).all()
    boundaries = jm.cell_boundaries(game, 1, points=32)
    tables = [np.asarray(table)[:, 1] for table in jm.state_games(game, boundaries.policy).payoffs]
    assert np.min([abs(np.diff(table, axis=k + 1)).min((1, 2, 3)) for k, table in enumerate(tables)], 0).max() < 1e-11
    assert boundaries.curves is None and (boundaries.between[:, 0] != boundaries.between[:, 1]).any((1, 2, 3)).all()


@pytest.mark.parametrize(
    "call",
    [
        lambda game: jm.cells(game, 0, samples=10**9),
        lambda game: jm.cell_boundaries(game, 0, points=10**5),
        lambda game: jm.nash_equilibria(game, starts=10**9),
        lambda game: jm.rest_points(jm.dynamics.StateGameReplicator(), game, starts=10**5),
        lambda game: jm.dynamics.PiecewiseReplicator(samples=10**9),
        lambda game: jm.dynamics.PiecewiseReplicator(max_switches=10**9),
    ],
)
def test_oversized_counts_are_refused(call):
    with pytest.raises(ValueError, match="but the limit here is"):
        call(paper_game("PD"))
