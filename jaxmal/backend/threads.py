"""Work in other threads, while the caller shows progress and listens for Ctrl-C."""

import contextlib
import os
import queue
import sys
import threading
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from tqdm.auto import tqdm

QUIET_SECONDS = 2.0
_REFRESH_SECONDS, _PATIENCE_SECONDS = 0.1, 10.0
# The inboxes of threads that wait for work. They are kept because starting one takes as long as a small run.
_idle: list[queue.SimpleQueue[Any]] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle.clear)


def _serve(inbox: queue.SimpleQueue[Any]) -> None:
    while True:
        task, outbox = inbox.get()
        try:
            outcome = task()
        except Exception as error:
            outcome = error
        # Arrays that were still being freed when Python exits would abort the process.
        del task
        _idle.append(inbox)
        outbox.put(outcome)


def _hand_over(task: Callable[[], None], outbox: queue.SimpleQueue[Any]) -> None:
    try:
        inbox = _idle.pop()
    except IndexError:
        # A daemon, so that Ctrl-C need not wait for work that cannot be stopped.
        threading.Thread(target=_serve, args=(inbox := queue.SimpleQueue(),), daemon=True, name="jaxmal").start()
    inbox.put((task, outbox))


def in_threads(
    tasks: Sequence[Callable[[], None]], stop: Callable[[], bool], done: Callable[[], float], total: int, unit: str
) -> None:
    """Run each task in a thread of its own. `done()` counts up to `total`.

    After an error or Ctrl-C, `stop()` asks the tasks to end, and tells whether they will do so at once.
    """
    outbox, began, bar, running = queue.SimpleQueue[Any](), time.monotonic(), None, 0
    try:
        for task in tasks:
            _hand_over(task, outbox)
            running += 1
        while running:
            with contextlib.suppress(queue.Empty):
                outcome, running = outbox.get(timeout=_REFRESH_SECONDS), running - 1
                if outcome is not None:
                    raise outcome
            if time.monotonic() - began >= QUIET_SECONDS and threading.current_thread().name != "jaxmal":
                bar = _bar(total, unit, min(done(), total)) if bar is None else bar
                bar.update(max(min(done(), total) - bar.n, 0))
    finally:
        with contextlib.suppress(queue.Empty):
            for _ in range(running if running and stop() else 0):
                outbox.get(timeout=_PATIENCE_SECONDS)
        if bar is not None:
            bar.close()


def share_done(now: np.ndarray, whole: np.ndarray) -> np.ndarray:
    """From what kernels last reported, which may be nothing, or NaN."""
    return np.nan_to_num(np.clip(now / np.where(whole > 0, whole, 1), 0, 1))


def progress(unit: str, total: int | None = None) -> Any:
    """A bar for a loop in Python. It shows from the first update after the quiet time."""
    return _bar(total, unit, 0, QUIET_SECONDS)


def _bar(total: int | None, unit: str, done: float, delay: float = 0) -> Any:
    hidden = False if "ipykernel" in sys.modules else None  # None hides the bar unless there is a terminal.
    return tqdm(
        total=total, initial=done, unit=unit, unit_scale=True, leave=False, disable=hidden, delay=delay, miniters=0
    )
