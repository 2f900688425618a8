"""Policies and Q-values as they change."""

from typing import Any

import numpy as np
from matplotlib.axes import Axes

from jaxmal.analysis.chance.fluctuations import Fluctuations
from jaxmal.core.arrays import normalise
from jaxmal.core.axes import replace
from jaxmal.plot.planes import Coordinate, State
from jaxmal.plot.points import draw_lines, saved_policy
from jaxmal.plot.style import axes, colour, legend_entry, text
from jaxmal.run.trajectory import Trajectory

Model = Trajectory | Fluctuations | None

_MOST_MARKS = 60
# A tenth of a normal distribution lies beyond so many standard deviations.
_TENTH = 1.2816


def _series(trajectory: Trajectory, name: str, player: int | str, state: State) -> np.ndarray:
    """One player's policy or Q-values, as `(runs, time, actions)`, without the runs that failed."""
    saved_policy(trajectory)
    where = Coordinate.named(trajectory.labels, player, 0, state)
    tables = getattr(trajectory, name)
    if tables is None or tables[where.player] is None:
        raise ValueError(f"Player {player!r} keeps no Q-values.")
    return where.row(trajectory.labels, tables)[np.asarray(trajectory.ok)]


def _over_time(
    name: str, given: Model, learners: Trajectory | None, player: int | str, state: State, ax: Axes | None
) -> Axes:
    model, spread = (
        (given.mean, given.std if name == "q" else given.policy_std)
        if isinstance(given, Fluctuations)
        else (given, None)
    )
    shown = model or learners
    if shown is None:
        raise ValueError("There is nothing to draw; pass a model's trajectory, learners', or both.")
    labels, ax = shown.labels, axes(ax)
    where = Coordinate.named(labels, player, 0, state)
    names = labels.actions[where.player]
    # The band of a greedy policy would fill the panel.
    greedy = name == "policy" and where.player in labels.greedy

    def shown_of(trajectory: Trajectory) -> np.ndarray:
        values = _series(trajectory, name, player, state)
        return np.asarray(normalise(values == values.max(-1, keepdims=True))) if greedy else values

    if learners is not None:
        runs = shown_of(learners)
    if model is not None:
        paths = shown_of(model)
    # Of two probabilities, one says it all.
    for action, action_name in enumerate(names[:1] if name == "policy" and len(names) == 2 else names):
        if learners is not None:
            if not greedy:
                low, high = np.quantile(runs[..., action], [0.1, 0.9], 0)
                ax.fill_between(learners.ts, low, high, color=colour(action), alpha=0.2, linewidth=0)
            ax.plot(learners.ts, runs[..., action].mean(0), "--", color=colour(action), linewidth=1.1)
        if model is not None:
            ax.plot(model.ts, paths[..., action].T, color=colour(action), linewidth=1.4)
        if model is not None and spread is not None:
            mean, std = (
                _series(each, name, player, state)[..., action] for each in (model, replace(model, **{name: spread}))
            )
            for side in _TENTH, -_TENTH:
                ax.plot(model.ts, (mean + side * std).T, ":", color=colour(action), linewidth=1.2)
        legend_entry(ax, text(action_name), color=colour(action), linewidth=4)
    if model is not None and learners is not None:
        legend_entry(ax, "model", color="0.3")
    if spread is not None:
        legend_entry(ax, "predicted: 10–90%", color="0.3", linestyle=":")
    if learners is not None:
        ok = np.asarray(learners.ok)
        # The survivors' mean may be biased, so the figure has to say that it is one.
        survivors = "" if ok.all() else f" of the {ok.sum():,} in {ok.size:,} that did not fail"
        legend_entry(ax, f"learners: mean{survivors}", color="0.3", linestyle="--")
    if learners is not None and not greedy:
        legend_entry(ax, "learners: 10–90%", color="0.3", alpha=0.2, linewidth=7)
    if model is not None and name == "q" and where.player in labels.greedy:
        _mark_crossings(ax, np.asarray(model.ts), _series(model, name, player, state))
    quantity = ("share with {} greedy" if greedy else "P({})").format(names[0] if len(names) == 2 else "action")
    title = f"{where.owner(labels)}: {'Q-value' if name == 'q' else quantity}"
    ax.set(
        xlabel="step" if shown.ts.dtype.kind == "i" or learners else "time",
        ylabel=text(title + where.place(labels)),
    )
    ax.margins(x=0)
    ax.locator_params("x", nbins=4)
    ax.xaxis.set_major_formatter("{x:,.9g}")
    if name == "policy":
        ax.set_ylim(-0.03, 1.03)
    return ax


def _mark_crossings(ax: Axes, ts: np.ndarray, q: np.ndarray) -> None:
    """Where the greedy action changes, between two saved times."""
    greedy = q.argmax(-1)
    runs, at = (index[:_MOST_MARKS] for index in np.nonzero(np.diff(greedy)))
    old, new = (np.stack([q[runs, at + later, greedy[runs, at + which]] for later in (0, 1)]) for which in (0, 1))
    share = (old - new)[0] / ((old - new)[0] - (old - new)[1])
    style: dict[str, Any] = {
        "marker": "o",
        "markersize": 4,
        "linestyle": "",
        "color": "black",
        "markerfacecolor": "white",
        "markeredgewidth": 0.9,
    }
    ax.plot(ts[at] + share * np.diff(ts)[at], old[0] + share * (old[1] - old[0]), zorder=4, **style)
    legend_entry(ax, "greedy switch", **style)


def policies(
    model: Model = None,
    learners: Trajectory | None = None,
    *,
    player: int | str = 0,
    state: State = 0,
    ax: Axes | None = None,
) -> Axes:
    """A player's action probabilities over time: a model's paths, over the mean and a 10–90% band of sampled runs.

    For ε-greedy learners it draws the share of runs in which the action is greedy.

    Args:
        model: from `solve` or `iterate`; or from `fluctuations`, which adds the predicted band.
        learners: from `simulate`.
        player, state: by index or name.

    Returns:
        The `ax`.

    Examples:
        >>> path = jm.solve(jm.dynamics.Replicator(), jm.games.stag_hunt(), ([0.9, 0.1], [0.9, 0.1]), [0, 50])
        >>> print(jm.plot.policies(path).get_ylabel())
        player 0: P(stag)
    """
    return _over_time("policy", model, learners, player, state, ax)


def q_values(
    model: Model = None,
    learners: Trajectory | None = None,
    *,
    player: int | str = 0,
    state: State = 0,
    ax: Axes | None = None,
) -> Axes:
    """As `policies`, for Q-values. An ε-greedy model's first 60 changes of greedy action are marked.

    Args:
        model: from `solve` or `iterate`; or from `fluctuations`, which adds the predicted band.
        learners: from `simulate`.
        player, state: by index or name.

    Returns:
        The `ax`.

    Examples:
        >>> learner, start = jm.learners.QLearning(0.5, jm.learners.EpsilonGreedy(0)), [jm.QValues([1, 0])] * 2
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(jm.plot.q_values(learners=run).get_ylabel())
        player 0: Q-value
    """
    return _over_time("q", model, learners, player, state, ax)


def q_plane(
    trajectory: Trajectory,
    *,
    actions: tuple[int, int] = (0, 1),
    state: State = 0,
    label: str | None = None,
    ax: Axes | None = None,
    **style: Any,
) -> Axes:
    """Paths of the first two players' differences between two Q-values. Greedy actions change on the axes.

    Args:
        actions: the two whose Q-values are compared.
        label: for the legend.

    Returns:
        The `ax`.

    Examples:
        >>> learner, start = jm.learners.QLearning(0.5, jm.learners.EpsilonGreedy(0)), [jm.QValues([1, 0])] * 2
        >>> run = jm.simulate(learner, jm.games.stag_hunt(), start, 1, key=jax.random.key(0))
        >>> print(jm.plot.q_plane(run).get_xlabel())
        player 0: Q(stag) − Q(hare)
    """
    labels, ax = trajectory.labels, axes(ax)
    differences = [-np.diff(_series(trajectory, "q", player, state)[..., list(actions)]) for player in (0, 1)]
    draw_lines(ax, np.concatenate(differences, -1), label, style)
    for player, (title, line) in enumerate([("xlabel", ax.axvline), ("ylabel", ax.axhline)]):
        where = Coordinate.named(labels, player)
        first, second = (labels.actions[where.player][action] for action in actions)
        ax.set(**{title: text(f"{where.owner(labels)}: Q({first}) − Q({second})")})
        line(0, color="0.6", linewidth=0.8, zorder=1)
    ax.autoscale_view()
    return ax
