"""Sweeps that go on after they were killed."""

import os
import signal
import subprocess
import sys

import jax
import numpy as np
import pytest
import xarray
from truth import KEY

import jaxmal as jm
from jaxmal.run import checkpoints

AXES = {"rate": np.linspace(0.01, 0.5, 7), "share": np.linspace(0.1, 0.9, 30)}
KILLED = """
import os, sys, jax, zarr
jax.config.update("jax_enable_x64", True)
from test_checkpoints import *
from zarr.storage import _local

def put(path, value, *more, whole=_local._put, written=[], **options):
    if "/ok/c/" in path.as_posix() and (written.append(path) or len(written) == 3):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(value.to_bytes()[:5])
        os.kill(os.getpid(), 9)
    return whole(path, value, *more, **options)

_local._put = put
jm.sweep(outcome, AXES, key=KEY, checkpoint=sys.argv[1])
"""


def outcome(rate, share, key, steps=20):
    start = [jax.numpy.array([share, 1 - share])] * 2
    run = jm.simulate(jm.learners.Hedge(rate), jm.games.stag_hunt(), start, steps, key=key)
    return {"policy": run.final.policy[0], "α": run.final.policy[1].argmax()}


@pytest.mark.skipif(sys.platform == "win32", reason="It kills by a signal.")
def test_a_sweep_that_is_killed_in_a_write_goes_on_with_the_same_result(tmp_path, monkeypatch):
    path, expected = tmp_path / "runs.zarr", jm.sweep(outcome, AXES, key=KEY)
    folders = os.pathsep.join(sys.path)
    killed = subprocess.run([sys.executable, "-c", KILLED, path], env=os.environ | {"PYTHONPATH": folders})
    assert killed.returncode == -signal.SIGKILL
    stored = xarray.open_dataset(path, engine="zarr", consolidated=False)
    assert stored.done.sum() == 120 and stored.policy[-1].isnull().all()

    written, write = [], checkpoints.Checkpoint.write
    monkeypatch.setattr(checkpoints.Checkpoint, "write", lambda *given: written.extend(given[1]) or write(*given))
    for _ in range(2):
        xarray.testing.assert_identical(jm.sweep(outcome, AXES, key=KEY, checkpoint=path), expected)
        assert written == list(range(120, 210))
    xarray.testing.assert_equal(
        xarray.load_dataset(path, engine="zarr", consolidated=False).drop_vars("done"), expected
    )
    expected.to_netcdf(tmp_path / "runs.nc")
    xarray.testing.assert_equal(xarray.load_dataset(tmp_path / "runs.nc"), expected)


def test_a_store_of_another_sweep_is_refused_and_kept(tmp_path):
    def solved(model):
        return lambda x, key: jm.solve(model(x), jm.games.stag_hunt(), ([0.5, 0.5],) * 2, [0, 1]).final.policy[0]

    def scaled(factor):
        return solved(lambda x: jm.dynamics.Logit(x * jax.numpy.array([factor, 1.0])[0]))

    given = {"function": scaled(1.0), "axes": {"x": [1.0, 2.0]}, "key": KEY, "checkpoint": tmp_path / "store"}
    first = jm.sweep(**given)
    (tmp_path / "notes.txt").write_text("mine")
    for change, words in [
        ({"axes": {"x": [1.0, 3.0]}}, "other axes"),
        ({"key": jax.random.key(1)}, "another key"),
        ({"function": scaled(2.0)}, "another function"),
        ({"function": solved(lambda x: jm.dynamics.BoltzmannQ(x * jax.numpy.ones(2)[0]))}, "another function"),
        ({"checkpoint": tmp_path}, "no store of a sweep"),
        ({"checkpoint": tmp_path / "notes.txt"}, "no store of a sweep"),
    ]:
        with pytest.raises(ValueError, match=words):
            jm.sweep(**given | change)
    assert (tmp_path / "notes.txt").read_text() == "mine"
    xarray.testing.assert_identical(jm.sweep(**given | {"function": scaled(1.0)}), first)
