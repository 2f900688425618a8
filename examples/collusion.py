"""Algorithmic collusion: the baseline of Calvano et al. (2020), with two Q-learners who remember the last prices."""

import jax
import numpy as np
from common import options, panels, save

import jaxmal as jm
from jaxmal.learners import EpsilonGreedy, ExponentialDecay, QLearning

runs, decay, patience = (32, 4e-5, 20_000) if options(__doc__).quick else (1000, 4e-6, 100_000)
COMPETITIVE, MONOPOLY, DISCOUNT = 1.47292666, 1.92498092, 0.95
margin = 0.1 * (MONOPOLY - COMPETITIVE)
prices = np.linspace(COMPETITIVE - margin, MONOPOLY + margin, 15)
stage = jm.games.pricing(prices)
game = jm.with_memory(stage, 1, discount=DISCOUNT)

# Each price starts at its value against a rival who prices at random.
start = [jm.QValues(np.tile(q / (1 - DISCOUNT), (225, 1))) for q in jm.action_values(stage, jm.uniform_policy(stage))]
learner = QLearning(0.15, EpsilonGreedy(ExponentialDecay(1.0, decay)))
most, until = 10**8, jm.StableGreedy(patience)
learned = jm.simulate(learner, game, start, most, key=jax.random.key(0), runs=runs, save_every=most, until=until)
print(f"{learned.stopped.sum()} of {runs} runs converged, after {np.mean(np.asarray(learned.stopped_at)):,.0f} steps.")

# Greedy play leads from the last state into a cycle of prices.
policy, state = jm.greedy_policy(game, learned.final.q), learned.final.state
low, high = np.diagonal(jm.games.pricing([COMPETITIVE, MONOPOLY]).payoffs[0])
gain = (np.asarray(jm.average_reward(game, policy, initial=state)).mean(-1) - low) / (high - low)
length = np.count_nonzero(jm.stationary_distribution(game, policy, initial=state), -1)
print(f"Profit gain, where 0 is competition and 1 monopoly: {gain.mean():.3f} ± {gain.std():.3f}")
print(
    "Cycles of 1, 2 and more prices: {:.1%}, {:.1%}, {:.1%}".format(
        *np.bincount(length.clip(1, 3), minlength=4)[1:] / runs
    )
)

# On that cycle, firm 0 once takes its best reply to the price that firm 1 is about to set.
key = jax.random.key(1)  # It breaks any tie of Q-values.
cycle = jm.rollout(game, policy, state, 227, key=key)
cut = np.asarray(stage.payoffs[0]).argmax(0)[cycle.actions[:, -1, 1]]
response = prices[jm.rollout(game, policy, cycle.states[:, -2], 16, key=key, force={(1, 0): cut}).actions].mean(0)
print(f"After the cut, the rival's price falls from {response[1, 1]:.2f} to {response[2, 1]:.2f}.")

left, right = panels(2)
left.hist(gain, np.linspace(0, 1.05, 22), color=jm.plot.COLOURS[0])
left.set(xlabel="profit gain (0: competition, 1: monopoly)", ylabel="runs")
for firm, name in enumerate(["the firm that cuts", "its rival"]):
    right.plot(response[:, firm], "o-", color=jm.plot.COLOURS[firm], markersize=4, label=name)
for price, name in (COMPETITIVE, "competitive price"), (MONOPOLY, "monopoly price"):
    right.axhline(price, color="0.6", linestyle=":")
    right.annotate(name, (15, price), (0, 3), textcoords="offset points", ha="right", color="0.4")
right.set(xlabel="step", ylabel="mean price", ylim=(prices[0], prices[-1]))
right.legend(frameon=False, loc=(0.45, 0.2))
save("collusion")
