import equinox as eqx
import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest
from truth import KEY, close, paper_game, policy_of, slides

import jaxmal as jm
from jaxmal import plot
from jaxmal.dynamics import MeanField, Replicator, StateGameReplicator


@pytest.fixture(autouse=True)
def _drawn_and_closed():
    yield
    for number in plt.get_fignums():
        plt.figure(number).canvas.draw()
    plt.close("all")


def legend(ax):
    return [entry.get_text() for entry in ax.get_legend().get_texts()]


def test_arrows_follow_the_field_on_chosen_coordinates():
    payoffs = np.random.default_rng(0).random((3, 3, 2, 2))
    game = jm.NormalFormGame(payoffs, player_names=[r"$\bad{$", "b", "c"])
    base = [0.2, 0.2, 0.6], [0.3, 0.7], [0.5, 0.5]
    ax = plot.direction_field(Replicator(), game, base=base, points=2, ax=plot.square(game, (0, 1), ("c", 0)))
    field = jm.vector_field(Replicator(), game, ([0.25 / 4, 0.75, 0.75 / 4], base[1], [0.25, 0.75]))
    close(np.arctan2(ax.collections[0].V[1], ax.collections[0].U[1]), np.arctan2(field[2][0], field[0][1]), 1e-9)
    assert ax.get_xlabel() == r"\$\bad{\$: P(1)"


def test_layers_share_a_simplex():
    game = jm.PopulationGame(np.eye(3))
    ax = plot.streamlines(Replicator(), game)
    assert plot.rest_points(jm.rest_points(Replicator(), game), ax=ax) is ax and ax.name == "ternary"
    assert legend(ax) == ["stable", "unstable", "saddle"]
    close(ax.lines[0].get_xydata(), ax.transProjection.transform(np.eye(3)), 1e-9)


def test_switch_marks_lie_on_the_cell_boundaries():
    game = paper_game("PD")
    path = jm.solve(jm.dynamics.PiecewiseReplicator(), game, policy_of([0.3, 0.8, 0.1, 0.3]), np.linspace(0, 20, 401))
    ax = plot.paths(path, ax=plot.cell_map(game, 0))
    x, y = next(line for line in ax.lines if line.get_marker() == "x" and len(line.get_xdata())).get_xydata()[0]
    close(-2 * x * y - 6 * x + 14 * y - 3, 0, 1e-4)
    assert len(legend(ax)) == 7 and "state 1 enters (D, C)" in legend(ax)
    with pytest.raises(ValueError, match="another state"):
        plot.paths(path, state=0, ax=ax)
    animation = plot.animate(
        StateGameReplicator(), game, jm.solve(jm.dynamics.PiecewiseReplicator(), game, path.final, [0, 1])
    )
    assert animation.to_jshtml().count("data:image/png") == 2


def test_time_series_mark_the_greedy_switch():
    learner, game, start = slides("PD")
    model, runs = (
        jm.iterate(MeanField(learner), game, start, 50),
        jm.simulate(learner, game, start, 50, key=KEY, runs=20),
    )
    ax = plot.q_values(model, runs)
    (mark,) = (line for line in ax.lines if line.get_marker() == "o" and len(line.get_xdata()))
    assert 22 < mark.get_xdata()[0] < 23
    close(plot.policies(learners=runs, player=1).lines[0].get_ydata(), (runs.q[1].argmax(-1) == 0).mean(0), 1e-7)
    assert not plot.policies(learners=runs).collections
    some_failed = eqx.tree_at(lambda runs: runs.ok, runs, np.arange(20) > 2)
    assert "learners: mean of the 17 in 20 that did not fail" in legend(plot.policies(learners=some_failed))
    close(plot.q_plane(model).collections[0].get_segments()[0][0], [-1, 1], 0)


def test_heat_map_puts_the_first_axis_across():
    ax = plot.heat_map(jm.sweep(lambda a, b: a - b, {"a": [1.0, 3, 2], "b": [0.0, 1]}).value)
    close(ax.collections[0].get_array(), [[1, 2, 3], [0, 1, 2]], 0)
    assert ax.get_xlabel() == "a"


@pytest.mark.parametrize("draw", [plot.phase_line, plot.streamlines, plot.direction_field])
def test_a_population_with_two_actions_gets_its_phase_line(draw):
    game = jm.PopulationGame([[4, 0], [3, 2]])
    ax = draw(Replicator(), game)
    x, speed = ax.lines[0].get_data()
    close(speed, x * (1 - x) * (3 * x - 2), 1e-12)
    assert [line.get_marker() for line in ax.lines[2:]] == ["<", ">"]
    close(plot.rest_points(jm.rest_points(Replicator(), game), ax=ax).lines[-2].get_xydata(), [[2 / 3, 0]], 1e-9)


@pytest.mark.parametrize("players", [12, 1000])
def test_a_ring_is_drawn_as_a_circle_in_the_colours_of_its_policy(players):
    game = jm.NetworkGame(np.column_stack([np.arange(players), np.roll(np.arange(players), 1)]), np.eye(2))
    policy = jm.random_policy(game, KEY)
    dots = plot.network(game, policy, action=1).collections[-1]
    close(dots.get_array(), policy[0][:, 1], 0)
    radii = np.linalg.norm(dots.get_offsets(), axis=1)
    close(radii / radii.mean(), 1, 0.2)
    path = jm.solve(Replicator(), game, policy, [0, 1])
    close(plot.policies(path, player=7).lines[0].get_ydata(), path.policy[0][:, 7, 0], 0)
    close(plot.paths(path).collections[0].get_segments()[0], path.policy[0][:, :2, 0], 0)


def test_the_predicted_band_lies_over_the_real_one():
    learner, game = jm.learners.QLearning(0.01, jm.learners.Boltzmann(1.0)), jm.games.matching_pennies()
    start = [jm.QValues([0.5, 0.0])] * 2
    runs = jm.simulate(learner, game, start, 200, key=KEY, runs=4000, save_every=100)
    predicted = jm.fluctuations(learner, game, start, runs.ts)
    for draw, real in (plot.q_values, runs.q), (plot.policies, runs.policy):
        band = [line.get_ydata() for line in draw(predicted, runs).lines if line.get_linestyle() == ":"][:2]
        close(band, np.quantile(real[0][..., 0], [0.9, 0.1], 0), 0.01)


def test_figures_of_finite_populations():
    game, process = jm.PopulationGame([[3, 0, 3], [5, 1, 1], [3, 1, 3]]), jm.populations.Fermi(20, 1.0, 0.05)
    ax = plot.invasions(process, game)
    chances = jm.fixation(process, game)
    assert [each.get_text() for each in ax.texts[:2]] == [f"{20 * chances[pair]:.3g}×" for pair in [(0, 1), (1, 2)]]
    assert len(ax.patches) == 2 and {line.get_linestyle() for line in ax.lines} == {"--"}
    result = jm.long_run(process, game)
    close(plot.long_run(result).collections[0].get_array().max(), result.probability.max(), 0)
    result = jm.long_run(process, jm.games.volunteers_dilemma())
    close(
        plot.long_run(result).lines[0].get_xydata(), np.column_stack([result.states[:, 0] / 20, result.probability]), 0
    )
    assert legend(plot.alpha_rank(jm.alpha_rank(jm.games.prisoners_dilemma(), [1, 0.01], 20)))[0] == "(D, D)"


@pytest.mark.parametrize("x64", [True, False])
def test_rounding_noise_has_no_arrows(x64):
    with jax.enable_x64(x64):
        quiver = plot.direction_field(Replicator(), jm.games.rock_paper_scissors()).collections[0]
    assert np.hypot(quiver.U, quiver.V).max() == 0
