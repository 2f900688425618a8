"""Which starts end up where."""

__lazy_modules__ = ["scipy.stats"]

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PRNGKeyArray
from scipy import sparse
from scipy.stats import binomtest

from jaxmal.analysis.basins.settling import Ends, Settler
from jaxmal.analysis.memories import rates_and_discounts
from jaxmal.analysis.precision import in_float64
from jaxmal.analysis.rows import Rows, distinct, flattened, mixed, take
from jaxmal.analysis.tables import counted, policy_columns, studied, table
from jaxmal.core.axes import overlay
from jaxmal.core.checks import enforce, positive
from jaxmal.games.base import Game
from jaxmal.games.policies import check_game
from jaxmal.learners.base import Learner
from jaxmal.run.simulate import simulate
from jaxmal.run.starts import StartLike
from jaxmal.run.system import Learners, Models, System
from jaxmal.run.trajectory import Labels

# So many points of continua are compared with all the others.
_MOST_LINKED = 512
# In a symmetric game, the midpoint of two attractors is often at rest itself.
_OFF_CENTRE = 0.382


@dataclasses.dataclass(frozen=True, repr=False)
class Basins:
    """Attributes:
    attractors: a policy array per player, whose first axis counts the attractors: the mean end of their runs.
    label: each start's attractor, or −1 where it is undecided.
    share: of all starts, for each attractor.
    interval: `(attractors, 2)`, the 95% Wilson interval of each share, for starts drawn at random.
    discrete: whether a map was studied or a flow; None for sampled learners.
    """

    attractors: Rows
    label: np.ndarray
    share: np.ndarray
    interval: np.ndarray
    discrete: bool | None
    labels: Labels

    def __repr__(self) -> str:
        title = counted(len(self.share), "attractor") + f" of the {studied(bool(self.discrete))}" * (
            self.discrete is not None
        )
        title += f"; {np.sum(self.label < 0)} of {self.label.size} starts undecided"
        intervals = [f"{low:.3f} to {high:.3f}" for low, high in self.interval]
        return table(
            title, {**policy_columns(self.labels, self.attractors), "share": self.share, "95% interval": intervals}
        )


def basins(
    dynamics: Models | Learners,
    game: Game,
    starts: StartLike,
    *,
    horizon: float | None = None,
    classify: Callable[[tuple[Array, ...]], Any] | None = None,
    key: PRNGKeyArray | None = None,
    discrete: bool | None = None,
) -> Basins:
    """Run each start until it settles, and group the starts by where.

    A model's run has settled when it has stopped moving at a point with no unstable direction. A cycle, or a pause at a
    saddle, stays undecided. Sampled learners are labelled at the horizon by their greedy actions, or by those
    of probability above 0.9.

    Args:
        horizon: the time at which to give up; for learners, the number of steps, by default 1000 / learning rate.
        classify: a function from one run's last policy to its label, a whole number that is negative if undecided.
        key: for sampled learners.
        discrete: whether to study the map or the flow. By default a model is studied as it is defined.

    Returns:
        The `.attractors`, each start's `.label`, and each attractor's `.share` with its `.interval`.

    Examples:
        >>> model, game = jm.dynamics.Replicator(), jm.games.stag_hunt()
        >>> print(jm.basins(model, game, ([[0.9, 0.1], [0.1, 0.9]],) * 2).label)
        [0 1]
    """
    rules = dynamics if isinstance(dynamics, tuple | list) else (dynamics,)
    if horizon is not None:
        enforce([positive("horizon", horizon)])
    if all(isinstance(rule, Learner) for rule in rules) and any(rule.learns for rule in rules):
        policy, label = _sampled(dynamics, check_game(game, single="basins"), starts, horizon, key)
        discrete = None
    else:
        policy, label, discrete = _modelled(dynamics, game, starts, horizon, discrete)
    shape, policy = label.shape, tuple(x.reshape(label.size, *x.shape[label.ndim :]) for x in policy)
    label = label.ravel() if classify is None else _classified(classify, policy)
    counts = np.bincount(label[label >= 0])
    attractors = tuple(
        np.array(
            [x[label == n].mean(0) if count else x[0] * np.nan for n, count in enumerate(counts)], x.dtype
        ).reshape(-1, *x.shape[1:])
        for x in policy
    )
    interval = np.array([binomtest(count, label.size).proportion_ci(method="wilson") for count in counts])
    return Basins(
        attractors, label.reshape(shape), counts / label.size, interval.reshape(-1, 2), discrete, Labels.of(game)
    )


def _classified(classify: Callable[..., Any], policy: Rows) -> np.ndarray:
    label = np.asarray(jax.vmap(classify)(tuple(map(jnp.asarray, policy))))
    if label.ndim != 1 or label.dtype.kind not in "biu":
        raise TypeError(
            f"classify returned {label.dtype} of shape {label.shape[1:]}, but needs to return one whole number."
        )
    return np.maximum(label.astype(int), -1)


def _numbered(keys: np.ndarray, decided: np.ndarray, radius: float) -> np.ndarray:
    """Labels for clusters of keys, in an order that does not depend on the starts."""
    leaders, cluster = distinct(keys[decided], radius)
    label = np.full(len(keys), -1)
    label[decided] = np.argsort(np.lexsort(-np.round(keys[decided][leaders], 2).T[::-1]))[cluster] if keys.size else 0
    return label


def _sampled(learner: Any, game: Game, starts: Any, horizon: float | None, key: Any) -> tuple[Rows, np.ndarray]:
    system = System.of_learners(learner, game)
    if horizon is None:
        rates = [rule.of_all_players().declared_rate for rule in system.rules]
        if any(rate is None for rate in rates):
            rates = overlay(rates, [rate for rate, _ in rates_and_discounts(system)])
        if system.schedules or not (rates := [rate for own in rates for rate in np.ravel(own) if rate]):
            raise ValueError(
                "horizon is missing, and these learners have no constant learning rate from which to choose one."
            )
        horizon = np.ceil(1000 / min(rates))
    key = jax.random.key(0) if key is None else key
    final = simulate(learner, game, starts, int(horizon), key=key, save_every=int(horizon), save=lambda _: 0.0).final
    policy = tuple(map(np.asarray, final.policy))
    rows = [x.reshape(final.step.size, *game.table_shape(k))[:, system.learns(k)] for k, x in enumerate(policy)]
    decided = np.all([rule.keeps_q | (x.max(-1) > 0.9).all(-1) for rule, x in zip(system.rules, rows, strict=True)], 0)
    return policy, _numbered(-flattened([x.argmax(-1) for x in rows]), decided, 0).reshape(final.step.shape)


def labels_of(settler: Settler, ends: Ends, moves: np.ndarray) -> np.ndarray:
    """Ends on one continuum share a label. Only the coordinates that `moves` marks tell ends apart."""
    label = _numbered(ends.position * moves, ends.settled, settler.radius)
    rows = np.array([row for row, along in enumerate(ends.neutral) if along is not None], int)
    rows = rows[np.unique(label[rows], return_index=True)[1]]
    first, second = (label[rows[each]] for each in _neighbours_on_continua(settler, take(ends, rows)))
    links = sparse.coo_array((np.ones(len(first)), (first, second)), (label.max(initial=0) + 1,) * 2)
    return np.where(label < 0, -1, sparse.csgraph.connected_components(links, directed=False)[1][label])


def _neighbours_on_continua(settler: Settler, ends: Ends) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of ends that are joined by stable rest points."""

    def bend(distance: np.ndarray) -> np.ndarray:
        return settler.radius + 0.2 * distance * np.minimum(distance, 0.5)

    lengths = sparse.lil_array((max(count := len(ends.position), 1),) * 2)
    for row in range(0, count, count // _MOST_LINKED + 1):
        offsets, along = ends.position - ends.position[row], ends.neutral[row]
        distances, across = (np.linalg.norm(each, axis=-1) for each in (offsets, offsets - offsets @ along @ along.T))
        lengths[row] = np.where(across < bend(distances), distances, 0)
    tree = sparse.csgraph.minimum_spanning_tree(lengths).tocoo()
    if not tree.nnz:
        return tree.row, tree.col
    # A Jacobian can be 0 at an isolated point too, so a run from between the two has to stay where it is.
    between = mixed(ends.position[tree.row], ends.position[tree.col], np.full(tree.nnz, _OFF_CENTRE))
    reached = settler.settle(settler.rows_at(between))
    stays = reached.settled & (np.linalg.norm(reached.position - between, axis=-1) < bend(tree.data))
    return tree.row[stays], tree.col[stays]


def labelled_ends(settler: Settler, rows: Rows) -> tuple[Ends, np.ndarray, np.ndarray]:
    """Also the coordinates that ever move."""
    ends = settler.settle(rows)
    moves = (abs(ends.position - settler.position(rows)) > 1e-9).any(0)
    return ends, labels_of(settler, ends, moves), moves


@in_float64
def _modelled(
    dynamics: Any, game: Game, starts: Any, horizon: float | None, discrete: bool | None
) -> tuple[Rows, np.ndarray, bool]:
    settler = Settler(dynamics, game, horizon, "basins", discrete)
    rows, batch = settler.rows(starts)
    (policy, *_), label, _ = labelled_ends(settler, rows)
    return tuple(x.reshape(batch + x.shape[1:]) for x in policy), label.reshape(batch), settler.system.discrete
