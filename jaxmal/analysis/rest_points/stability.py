"""Eigenvalues at a rest point, and what they say."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array
from scipy.linalg import null_space

from jaxmal.analysis.coordinates import Chart, tangent_basis
from jaxmal.analysis.roots import Vector
from jaxmal.games.base import Policy
from jaxmal.run.trajectory import QTables

# Relative to the model's rate scale, a smaller eigenvalue counts as 0.
NEGLIGIBLE = 1e-8
# Entries that are updated this much more rarely than others have a time scale of their own.
_RARE = 1e-5


class Linearisation(NamedTuple):
    """In JAX or NumPy arrays. All but the policy and the Q-values are in a chart's coordinates."""

    policy: Policy
    q: QTables | None
    y: Any
    frequency: Any
    change: Any
    jacobian: Any  # Of the change.
    visible: Any  # Which directions change the policy or the Q-values, as a Gram matrix.
    alive: Any
    on_face: Any
    simplices: Any
    units: Any
    rate_scale: Any
    smooth: Any = None


def linearisation(chart: Chart, y: Vector, change: Vector, jacobian: Array) -> Linearisation:
    memories, simplices = chart.memories(y), chart.simplex_numbers()
    seen = jax.jacfwd(lambda y: jnp.concatenate([x.ravel() for x in chart.system.observed(chart.memories(y))]))(y)
    return Linearisation(
        tuple(jnp.maximum(x, 0) for x in chart.policy(memories)),
        chart.system.q(memories),
        y,
        chart.factors(y)[0],
        change,
        jacobian,
        seen.T @ seen + jnp.diag(simplices >= 0),
        chart.alive,
        chart.on_face,
        simplices,
        chart.units,
        chart.rate_scale(change, jacobian),
    )


def nudge(at: Chart | Linearisation) -> Any:
    """A tiny move along the face, in no special direction."""
    return 1e-9 * at.units * at.on_face * np.cos(2.4 * np.arange(at.units.shape[-1]))


def with_smoothness(here: Linearisation, ahead: Linearisation, behind: Linearisation) -> Linearisation:
    """Given those a `nudge` away. At a kink the two one-sided slopes differ, and the Jacobian means nothing."""
    forth, back = ((side.jacobian * nudge(here)[..., None, :]).sum(-1) for side in (ahead, behind))
    # A jump is far larger than the nudge, and the changes may have large rounding errors.
    bend = abs(forth - back) + 1e-4 * abs(ahead.change - behind.change - forth - back)
    return here._replace(smooth=(here.on_face * bend <= 1e-11 * here.rate_scale[..., None] * here.units).all(-1))


class Spectrum(NamedTuple):
    """Eigenvalues by falling real part, and the same in units of the rate scale of the entries that they belong to.

    For a map, `relative` is about the logarithms of its `multipliers`, so that the same signs mean the same.
    """

    values: np.ndarray
    relative: np.ndarray
    multipliers: np.ndarray | None = None

    def of_map(self) -> "Spectrum":
        """Given that of the map's change in one step."""
        multipliers, tiny = 1 + self.values, abs(self.values) < NEGLIGIBLE**0.5
        logs = np.log(np.maximum(abs(multipliers), 1e-300)) + 1j * np.angle(multipliers)
        ratio = np.where(tiny, 1 - self.values / 2, logs / np.where(tiny, 1, self.values))
        return Spectrum(self.values, self.relative * ratio, multipliers)

    @property
    def rising(self) -> int:
        return int((self.relative.real > NEGLIGIBLE).sum())

    @property
    def stability(self) -> str:
        falling = self.relative.real < -NEGLIGIBLE
        if self.rising:
            return "saddle" if falling.any() else "unstable"
        if falling.all():
            return "stable"
        return "neutral" if not falling.any() and (abs(self.relative.imag) > NEGLIGIBLE**0.5).all() else "undetermined"


def graded_spectrum(frequency: np.ndarray, jacobian: np.ndarray) -> Spectrum:
    """Of `frequency[:, None] * jacobian`. Rare entries move while the frequent ones keep to their rest."""
    order = np.argsort(-frequency, kind="stable")
    frequency, jacobian = frequency[order], jacobian[np.ix_(order, order)]
    whole = np.linalg.eigvals(frequency[:, None] * jacobian)
    values, relative = [np.zeros(0, complex)], [np.zeros(0, complex)]
    while len(frequency) and frequency[0] > 0:
        near = np.count_nonzero(frequency >= _RARE * frequency[0])
        gaps = np.append(frequency[1:], 0)[:near] / frequency[:near]
        count = 1 + int(gaps.argmin())
        fast, slow = slice(count), slice(count, None)
        relative.append(np.linalg.eigvals(frequency[fast, None] / frequency[count - 1] * jacobian[fast, fast]))
        values.append(relative[-1] * frequency[count - 1])
        response = np.linalg.lstsq(jacobian[fast, fast], jacobian[fast, slow], 1e-12)[0]
        frequency, jacobian = frequency[slow], jacobian[slow, slow] - jacobian[slow, fast] @ response
    found, units = (np.concatenate([*parts, np.zeros(len(frequency))]) for parts in (values, relative))
    # Where rounding leaves the whole matrix's eigenvalues enough digits, they are the more accurate.
    order, whole = np.lexsort([found.imag, abs(found)]), whole[np.lexsort([whole.imag, abs(whole)])]
    exact = abs(found[order]) > NEGLIGIBLE * abs(whole).max(initial=0)
    scales = units[order] / np.where(exact, found[order], 1)
    return Spectrum(np.where(exact, whole, found[order]), np.where(exact, whole * scales.real, units[order]))


def spectrum_within(point: Linearisation) -> Spectrum:
    """Along the face. In logarithms it is the same as in probabilities, and better conditioned."""
    basis, idle = tangent_basis(point.on_face, point.simplices), 0
    values, relative, _ = graded_spectrum(
        point.frequency @ basis**2, basis.T @ point.jacobian @ basis / point.rate_scale
    )
    if (point.simplices < 0).any():
        # A direction that changes neither the motion nor the policy, such as a constant added to logits, is no mode.
        idle = null_space(np.vstack([point.jacobian @ basis / point.rate_scale, point.visible @ basis]), 1e-13).shape[1]
    kept = np.argsort(abs(relative))[idle:]
    return Spectrum(values[kept] * point.rate_scale, relative[kept])


def growth_across(point: Linearisation) -> np.ndarray:
    """Each unused action's growth when it is updated, in units of the rate scale. An entropy term makes it infinite."""
    unused = point.alive & ~point.on_face
    pull = np.diagonal(point.jacobian)[unused]
    return np.where(
        abs(pull) < 1e-12 * point.rate_scale, point.change[unused] / point.rate_scale, np.copysign(np.inf, -pull)
    )


def spectrum(point: Linearisation, discrete: bool) -> Spectrum:
    """On the simplices' tangent space; NaN at a kink."""
    frequency, within = point.frequency[point.alive & ~point.on_face], spectrum_within(point)
    across = np.where(frequency > 0, growth_across(point), 0)
    rates, within = frequency * point.rate_scale * across, within.of_map() if discrete else within
    values, relative = np.append(within.values, rates), np.append(within.relative, across)
    order, kink = np.argsort(values)[::-1], 0 if point.smooth else np.nan
    with np.errstate(over="ignore"):
        multipliers = None if within.multipliers is None else np.append(within.multipliers, np.exp(rates))[order] + kink
    return Spectrum(values[order] + kink, relative[order] + kink, multipliers)


def stacked(rows: list[Any], idle: float = 0.0) -> np.ndarray:
    """Rows of eigenvalues or multipliers as one array. A row is shorter only where a mode is idle."""
    width = max(map(len, rows), default=0)
    return np.array([np.pad(row, (0, width - len(row)), constant_values=idle) for row in rows], complex).reshape(
        len(rows), width
    )
