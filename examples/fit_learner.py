"""Recover a learning rate and a temperature from observed play."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from common import options, panels, save

import jaxmal as jm

quick = options(__doc__).quick
game, start = jm.games.no_pure_equilibrium(), (jm.QValues([0.0, 0.0]),) * 2


def learner(numbers):
    return jm.learners.QLearning(jax.nn.sigmoid(numbers[0]), jm.learners.Boltzmann(jnp.exp(numbers[1])))


true = jm.learners.QLearning(0.15, jm.learners.Boltzmann(0.8))
played = jm.simulate(true, game, start, 200, key=jax.random.key(0), runs=20 if quick else 200, trace=True)
actions = played.actions
optimiser = optax.adam(optax.cosine_decay_schedule(0.1, 200))


@jax.jit
def improve(numbers, state):
    gradient = jax.grad(lambda numbers: -jm.log_likelihood(learner(numbers), game, start, actions).mean())(numbers)
    updates, state = optimiser.update(gradient, state)
    return numbers + updates, state


numbers, state = jnp.zeros(2), optimiser.init(jnp.zeros(2))
for _ in range(200):
    numbers, state = improve(numbers, state)
fitted = learner(numbers)
print(
    f"learning rate {fitted.learning_rate:.3f} (true 0.15), temperature {fitted.exploration.temperature:.3f} (true 0.8)"
)


def fit(rate, temperature):
    guess = jm.learners.QLearning(rate, jm.learners.Boltzmann(temperature))
    return {"log-likelihood per run": jm.log_likelihood(guess, game, start, actions).mean()}


(ax,), size = panels(1, width=5.6), 5 if quick else 40
found = jm.sweep(fit, {"rate": np.linspace(0.05, 0.3, size), "temperature": np.linspace(0.6, 1.1, size)})
jm.plot.heat_map(found["log-likelihood per run"], ax=ax)
ax.plot(0.15, 0.8, "o", color="black", markerfacecolor="none", markersize=10, label="true")
ax.plot(fitted.learning_rate, fitted.exploration.temperature, "+", color="black", label="fitted")
ax.legend()
save("fit_learner")
