"""Results as xarray datasets."""

from typing import Any

import jax
import numpy as np
import xarray

from jaxmal.run.trajectory import Trajectory


def named_leaves(tree: Any, name: str) -> dict[str, Any]:
    """A pytree's arrays under flat names, such as `cooperation` for a dict's entry or `value_0` for a tuple's."""
    leaves = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        label = jax.tree_util.keystr(path, simple=True, separator="_")
        by_position = not path or isinstance(path[0], jax.tree_util.SequenceKey)
        leaves["_".join(filter(None, [name * by_position, label]))] = leaf
    return leaves


def with_extra_axes(name: str, leading: tuple[str, ...], array: Any) -> tuple[tuple[str, ...], np.ndarray]:
    """An xarray variable whose axes after the `leading` ones are named after it."""
    return leading + tuple(f"{name}_dim_{axis}" for axis in range(array.ndim - len(leading))), np.asarray(array)


def trajectory_dataset(trajectory: Trajectory) -> xarray.Dataset:
    labels, rank = trajectory.labels, trajectory.ok.ndim
    runs = ("run",) if rank == 1 else tuple(f"run_{axis}" for axis in range(rank))
    state = ("state",) if labels.states else ("player",) if labels.many else ()
    times = np.asarray(trajectory.ts).reshape(-1, trajectory.ts.shape[-1])
    shared = (times == times[0]).all()
    coordinates: dict[str, Any] = (
        {"time": times[0]} if shared else {"t": ((*runs[: trajectory.ts.ndim - 1], "time"), trajectory.ts)}
    )
    coordinates |= {f"action_{k}": list(names) for k, names in enumerate(labels.actions)}
    coordinates |= {"state": list(labels.states)} if labels.states else {}
    coordinates |= {f"observation_{k}": list(names) for k, names in enumerate(labels.observations or ())}

    def joint(array: Any, leading: int) -> tuple[str, ...]:
        # A population meets itself, and an axis cannot appear twice.
        return (*(f"action_{k}" for k in range(len(labels.actions))), "opponent")[: array.ndim - leading]

    variables: dict[str, Any] = {"ok": (runs, trajectory.ok)}
    for name in ("policy", "q"):
        for k, array in enumerate(getattr(trajectory, name) or ()):
            if array is not None:
                variables[f"{name}_{k}"] = (
                    (*runs, "time", *((f"observation_{k}",) if labels.observations else state), f"action_{k}"),
                    array,
                    {"player": labels.players[k]},
                )
    for name, array in named_leaves(trajectory.saved, "saved").items():
        variables[name] = with_extra_axes(name, (*runs, "time"), array)
    if trajectory.rewards is not None:
        coordinates |= {"player": list(range(labels.many or 0) or labels.players), "until": times[0, 1:]}
        variables["rewards"] = ((*runs, "until", "player"), trajectory.rewards)
        axes = (*runs, "until", *(state if labels.has_table else ["player"]))
        variables["frequencies"] = ((*axes, *joint(trajectory.frequencies, len(axes))), trajectory.frequencies)
    for name in ("stopped", "stopped_at", "states", "actions", "observations"):
        if (array := getattr(trajectory, name)) is not None:
            variables[name] = ((*runs, "step", "seat")[: array.ndim], array)
    if trajectory.switches is not None:
        for name, array in trajectory.switches._asdict().items():
            variables[f"switch_{name}"] = ((*runs, "switch", *joint(array, rank + 1))[: array.ndim], array)
    return xarray.Dataset(
        {name: (axes, np.asarray(array), *rest) for name, (axes, array, *rest) in variables.items()}, coordinates
    )
