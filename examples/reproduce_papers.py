"""Reproduce Vrancx, Tuyls, Westra and Nowé (2008) and Gomes and Kowalczyk (2009): figures, and a table of claims."""

import jax
import matplotlib.pyplot as plt
import numpy as np
from common import options, panels, save
from tqdm import tqdm

import jaxmal as jm
from jaxmal import plot
from jaxmal.dynamics import MeanField, PiecewiseReplicator, Replicator, StateGameReplicator
from jaxmal.learners import Automata, EpsilonGreedy, Fixed, QLearning

QUICK = options(__doc__).quick
KEY = jax.random.key(0)
RATE = 1e-2 if QUICK else 1e-4  # The paper's, except in Figure 1.
PD, COMMON = jm.games.two_state_prisoners_dilemma(), jm.games.common_interest()
MODEL = {"color": "black", "linewidth": 0.9, "linestyle": "--", "zorder": 3}
claims = []


def policy(p):
    """From (x1, y1, x2, y2), the agents' probabilities of their first action in states 1 and 2."""
    p = np.asarray(p, float)
    return tuple(np.stack([p[..., k::2], 1 - p[..., k::2]], -1) for k in range(2))


def profiles(game, mask):
    return " ".join(f"({game.action_names[0][a]},{game.action_names[1][b]})" for a, b in np.argwhere(mask))


def ends(game, result):
    """The distinct last joint actions of some runs, state by state."""
    last = np.stack([np.asarray(x)[:, -1].argmax(-1) for x in result.policy], -1)
    return "; ".join(sorted({"".join(profiles(game, np.outer(*np.eye(2)[joint])) for joint in run) for run in last}))


def automata(game, starts, time, rate=RATE, **frozen):
    steps = round(time / rate)
    return jm.simulate(Automata(rate, **frozen), game, starts, steps, key=KEY, save_every=max(1, steps // 1000))


def figure_1():
    payoffs = jm.games.prisoners_dilemma(1, 0.3, 0.2, 0).payoffs
    game = jm.NormalFormGame(payoffs, player_names=PD.player_names, action_names=("D", "C"))
    starts, (left, right) = jm.policy_grid(game, 4), panels(2)
    for ax, title in ((left, "(a) Replicator field"), (right, "(b) Automata at rate 0.001")):
        plot.square(game, (0, "C"), (1, "C"), ax=ax).set_title(title)
    plot.direction_field(Replicator(), game, ax=left)
    runs = automata(game, starts, 60, max(RATE, 1e-3))
    plot.paths(runs, label="automata", ax=right)
    plot.paths(jm.solve(Replicator(), game, starts, np.linspace(0, 60, 601)), label="replicator", ax=right, **MODEL)
    save("vrancx_1")
    defect = np.min([x[:, -1, 0] for x in runs.policy])
    claims.append(("Stateless automata end at", "(D,D)", f"P(D) ≥ {defect:.3f} in all runs"))


def table_2_and_figure_2():
    games = jm.state_games(PD, policy([0.5, 0.5, 0.7, 0.2]))
    for action, name in enumerate("CD"):
        row = "  ".join(f"{games.payoffs[0][0, action, b]:.4f}, {games.payoffs[1][0, action, b]:.4f}" for b in range(2))
        claims.append((f"Table 2, row {name}", "", row))
    claims.append(("Table 2's equilibrium", "(D,C)", profiles(PD, jm.cell_of(PD, policy([0.5, 0.5, 0.7, 0.2]))[0])))
    for state, ax in enumerate(panels(2, width=5.6)):
        boundaries = jm.cell_boundaries(PD, state)
        plot.cell_map(PD, state, boundaries, ax=ax).set_title(f"({'ab'[state]}) Pure equilibria of state {state + 1}")
        if state == 0:
            ax.annotate("(C, C) (D, D)", (0.01, 0.01), (0.3, 0.06), arrowprops={"arrowstyle": "->"}, fontsize="small")
        count = len(np.unique(boundaries.between.reshape(-1, 4), axis=0))
        claims.append(
            (f"Cells of PD state {state + 1}", "4", f"{count}" + " (one is tiny, at the origin)" * (count == 5))
        )
    save("vrancx_2")


def fields(game, others, titles, name):
    """State 1's field for several policies in state 2."""
    for other, title, ax in zip(others, titles, panels(len(others), width=3.5), strict=True):
        base = policy([0.5, 0.5, *other])
        plot.direction_field(StateGameReplicator(), game, state=0, base=base, ax=ax)
        mask = np.asarray(jm.cell_of(game, base)[0])
        ax.plot(*(1 - np.argwhere(mask)).T, "o", color="black", clip_on=False)
        ax.set_title(f"{title}, state 2 at {other}\nequilibria ● {profiles(game, mask)}", fontsize="medium")
    save(name)


def figures_3_and_7():
    regions = ["(a) Region I", "(b) Region II", "(c) Region III", "(d) Region IV"]
    fields(PD, [(0.2, 0.7), (0.8, 0.8), (0.2, 0.2), (0.7, 0.2)], regions, "vrancx_3")
    fields(COMMON, [(0.5, 0.5), (0.95, 0.05)], ["(a) Before", "(b) After"], "vrancx_7")


def figure_4():
    base = policy([0.5, 0.5, 0.7, 0.2])
    starts, (ax,) = jm.policy_grid(PD, 4, state=0, base=base), panels(1, width=6)
    plot.direction_field(StateGameReplicator(), PD, state=0, base=base, ax=ax)
    runs = automata(PD, starts, 150, frozen=[1])
    plot.paths(runs, label="automata", ax=ax)
    model = jm.solve(StateGameReplicator(frozen=[1]), PD, starts, np.linspace(0, 100, 1001))
    plot.paths(model, label="replicator on Table 2", ax=ax, **MODEL).set_title(f"State 2 fixed; learning rate {RATE:g}")
    save("vrancx_4")
    claims.append(("With state 2 fixed, state 1 ends at", "(D,C)", ends(PD, runs)[:5]))


def switching(game, starts, time, name):
    """Real automata and the piecewise model in both states, over the cells of the other state."""
    runs = automata(game, policy(starts), time)
    model = jm.solve(PiecewiseReplicator(), game, policy(starts), time * np.linspace(0, 1, 1001) ** 2)
    for state, ax in enumerate(panels(2, width=6.4)):
        plot.cell_map(game, 1 - state, jm.cell_boundaries(game, 1 - state), ax=ax)
        plot.paths(runs, label=f"automata at rate {RATE:g}", ax=ax)
        plot.paths(model, label="piecewise replicator", ax=ax, **MODEL).set_title(f"({'ab'[state]}) State {state + 1}")
    save(name)
    return runs, model


def figure_5():
    runs, model = switching(
        PD, [[x, y, 0.1, 0.3] for x, y in [(0.3, 0.8), (0.15, 0.75), (0.45, 0.9), (0.2, 0.9)]], 300, "vrancx_5"
    )
    route = [model.switches.before[0, 0], *model.switches.after[0, : model.switches.count[0]]]
    claims.append(
        ("State 1's cells along Figure 5", "(C,D) → (D,D) → (D,C)", " → ".join(profiles(PD, cell) for cell in route))
    )
    claims.append(("Figure 5's automata end at", "(D,C)(C,D); its text slips", ends(PD, runs)))
    claims.append(("PD's pure equilibria", "(C,D)(D,C); (D,C)(C,D)", pure(PD)))


def figure_6():
    runs, _ = switching(
        COMMON, [[x, y, 0.5, 0.3] for x, y in [(0.6, 0.4), (0.4, 0.6), (0.85, 0.5), (0.5, 0.85)]], 1500, "vrancx_6"
    )
    claims.append(("Common interest's pure equilibria", "(a1,b2)(a1,b2); (a2,b1)(a1,b2)", pure(COMMON)))
    claims.append(("Figure 6's automata end at", "those two", ends(COMMON, runs)))


def pure(game):
    found = zip(*jm.pure_equilibria(game).policy, strict=True)
    return "; ".join(
        sorted("".join(profiles(game, np.outer(*pair)) for pair in zip(*each, strict=True)) for each in found)
    )


def model_and_learners(rules, game, start, steps):
    models = tuple(rule if isinstance(rule, Fixed) else MeanField(rule) for rule in rules)
    return jm.iterate(models, game, start, steps), jm.simulate(
        rules, game, start, steps, key=KEY, runs=100 if QUICK else 4000
    )


def single_learner():
    left, middle, right = panels(3, width=5.2, height=3.3)
    alone = MeanField(QLearning(0.2, EpsilonGreedy(0.0)))
    curves = jm.iterate(
        alone,
        jm.NormalFormGame(([5.0],), action_names=["Q(0) = 0, 2, 8, 10"]),
        (jm.QValues([[0], [2], [8], [10]]),),
        40,
    )
    plot.q_values(curves, ax=left).set_title("(a) A constant reward of 5; α = 0.2")
    claims.append(
        ("A lone Q-value goes to its reward", "5", f"{curves.q[0][:, -1].min():.3f} to {curves.q[0][:, -1].max():.3f}")
    )
    for ax, part, share, expected in ((middle, "b", 0.8, 1.8), (right, "c", 0.2, 4.2)):
        start = jm.QValues([0, 1]), [share, 1 - share]
        model, runs = model_and_learners(
            (QLearning(0.2, EpsilonGreedy(0.2)), Fixed()), jm.games.prisoners_dilemma(), start, 250
        )
        plot.q_values(model, runs, ax=ax).set_title(f"({part}) A fixed opponent with P(D) = {share}; ε = 0.2")
        computed = f"model {model.q[0][-1, 0]:.3f}, learners {runs.q[0][:, -1, 0].mean():.3f}"
        claims.append((f"Q(D) against P(D) = {share}", f"{expected}", computed))
    for ax in left, middle, right:
        ax.set_ylabel("Q-value")
    middle.get_legend().remove()
    save("gomes_single_learner")


def two_learners():
    cases = {
        "Prisoner's Dilemma": (jm.games.prisoners_dilemma(), 0.4, [[0, 1], [1, 0]], 200),
        "Battle of the Sexes": (jm.games.battle_of_the_sexes(), 0.1, [[2, 1], [2, 4]], 200),
        # The slides give no settings for this game, so these are our choice.
        "No pure equilibrium": (jm.games.no_pure_equilibrium(), 0.1, [[0, 1], [2, 3]], 600),
    }
    for title, (game, epsilon, q, steps) in cases.items():
        game = jm.NormalFormGame(game.payoffs, player_names=("row", "column"), action_names=game.action_names)
        model, runs = model_and_learners(
            (QLearning(0.1, EpsilonGreedy(epsilon)),) * 2, game, tuple(map(jm.QValues, q)), steps
        )
        axes = panels(2, rows=2, width=5.8, height=2.9)
        for player in range(2):
            plot.q_values(model, runs, player=player, ax=axes[player])
            plot.policies(model, runs, player=player, ax=axes[2 + player])
        for ax in axes[2:] if len(set(game.action_names)) > 1 else (axes[0], *axes[2:]):
            ax.get_legend().remove()
        plt.suptitle(f"{title}: α = 0.1, ε = {epsilon}")
        save("gomes_" + title.lower().replace("'", "").replace(" ", "_"))
        greedy = [np.asarray(result.q).argmax(-1) for result in (model, runs)]
        share = (greedy[1][..., -1] == greedy[0][:, -1:]).all(0).mean()
        last = profiles(game, np.outer(*np.eye(2)[greedy[0][:, -1]]))
        computed = f"model at {last}, as are {share:.0%} of learners; switches: {np.count_nonzero(np.diff(greedy[0]))}"
        claims.append((f"{title}, step {steps}", "the model tracks the learners", computed))


for part in (
    bar := tqdm(
        [figure_1, table_2_and_figure_2, figures_3_and_7, figure_4, figure_5, figure_6, single_learner, two_learners]
    )
):
    bar.set_description(part.__name__.replace("_", " "))
    part()
for row in [("", "Paper", "Computed"), *claims]:
    print("{:37}{:33}{}".format(*row))
