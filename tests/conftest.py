import gc
import os
import signal
import sys
import threading
from pathlib import Path

import emulated_gpu
import jax
import matplotlib
import pytest

from jaxmal.backend import native, paths, threads

jax.config.update("jax_enable_x64", True)
matplotlib.use("Agg")
# XLA's programs here are small, and run once. The library's own code is compiled as it is for users.
jax.config.update("jax_disable_most_optimizations", jax.default_backend() == "cpu")
jax.config.update("jax_traceback_in_locations_limit", 0)
# Python would otherwise spend a tenth of the time going through JAX's objects.
gc.freeze()
gc.set_threshold(100_000)


def pytest_addoption(parser):
    parser.addoption("--all-on-gpu", action="store_true", help="give every test the `gpu` fixture")


def pytest_collection_modifyitems(items):
    """A test that waits goes first, while the other workers still have work."""
    items.sort(key=lambda item: not item.get_closest_marker("waits"))


@pytest.fixture
def gpu(monkeypatch):
    """Even the smallest batch goes to the GPU, which is emulated if JAX has none."""
    monkeypatch.setattr(paths, "_RUNS_PER_CORE", 0)
    monkeypatch.setenv("JAXMAL_GPU_KERNELS", "1")
    undo = (lambda: None) if jax.default_backend() == "gpu" else emulated_gpu.install(monkeypatch)
    yield
    undo()


@pytest.fixture(autouse=True)
def _all_on_gpu(request):
    if request.config.getoption("--all-on-gpu"):
        request.getfixturevalue("gpu")


@pytest.fixture
def ctrl_c():
    """Calls a function, and interrupts it once its progress bar has shown three values. It gives those."""
    seen = []

    class Bar:
        n = 0

        def update(self, more):
            self.n += more
            if self.n not in seen:
                seen.append(self.n)
                if len(seen) == 3:
                    os.kill(os.getpid(), signal.SIGINT)

        def close(self):
            pass

    def interrupt(function):
        with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(threads, "QUIET_SECONDS", 0)
            patch.setattr(threads, "_bar", lambda *_: Bar())
            function()
        # The kernel itself has stopped, and not just the wait for it.
        frames = [sys._current_frames()[thread.ident] for thread in threading.enumerate() if thread.name == "jaxmal"]
        assert {frame.f_code.co_name for frame in frames} == {"_serve"}
        return seen

    # A shell's background job ignores the signal.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield interrupt
    signal.signal(signal.SIGINT, before)


@pytest.fixture
def float32():
    with jax.enable_x64(False):
        yield


@pytest.fixture
def compilations(monkeypatch):
    """A list that grows by one with each compilation, by XLA or to native code."""
    seen, optimised = [], native.optimised
    monkeypatch.setattr(native, "optimised", lambda *arguments: seen.append("native") or optimised(*arguments))

    def listen(event, _duration, **_):
        if event.endswith("backend_compile_duration"):
            seen.append(event)

    jax.monitoring.register_event_duration_secs_listener(listen)
    yield seen
    jax.monitoring.unregister_event_duration_listener(listen)


@pytest.fixture(autouse=True, scope="session")
def _share_compiled_programs(tmp_path_factory, worker_id):
    """Most of the tests' time is compilation, so all workers share what any has compiled in this run."""
    folder = tmp_path_factory.getbasetemp()
    jax.config.update(
        "jax_compilation_cache_dir", str((folder if worker_id == "master" else folder.parent) / "programs")
    )
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.3)


@pytest.fixture(autouse=True, scope="module")
def _release_compiled_programs():
    """Linux lets a process map only 65,530 regions. Clearing the caches sooner would cost many traces."""
    yield
    if sys.platform == "linux" and Path("/proc/self/maps").read_bytes().count(b"\n") > 30_000:
        jax.clear_caches()
