"""Keeps a run going when a kernel faults, hangs or exits, by measuring in a child process."""

from __future__ import annotations

import multiprocessing
from collections.abc import Callable, Iterator, Sequence
from multiprocessing.connection import Connection

from benchmarks.layer.events import Event, Failed, Fatal, Finished, Started, Step, Task
from sglang_laguna.errors import LagunaError

Worker = Callable[[Sequence[Task], Fatal, Callable[[Event], None]], None]


def supervise(worker: Worker, tasks: Sequence[Task], patience: float) -> Iterator[Event]:
    """Yield the worker's events. If it dies, start another that leaves the guilty step out.

    The caller must not have touched CUDA: the worker is forked.
    """
    context = multiprocessing.get_context("fork")
    remaining = list(tasks)
    fatal: Fatal = {}
    while remaining:
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=_work, args=(worker, tuple(remaining), fatal, sender))
        child.start()
        sender.close()
        step: Step | None = None
        cause = f"hung for {patience:g} s"
        try:
            while remaining and receiver.poll(patience):
                event = receiver.recv()
                if isinstance(event, LagunaError):
                    raise event
                if isinstance(event, Started):
                    step = event.step
                elif isinstance(event, Finished):
                    remaining.remove(event.task)
                    step = None
                yield event
        except EOFError:
            child.join(patience)
            cause = f"ended the process with status {child.exitcode}"
        finally:
            child.kill()
            child.join()
            receiver.close()
        if remaining:
            if step is None or (step.runner, step.variant) in fatal:
                raise LagunaError(f"The benchmark itself {cause}; its results so far are saved.")
            yield Failed(step, cause)
            fatal[step.runner, step.variant] = f"left out: it {cause} at {step.cases[0]}"


def _work(worker: Worker, tasks: Sequence[Task], fatal: Fatal, sender: Connection) -> None:
    try:
        worker(tasks, fatal, sender.send)
    except LagunaError as error:
        sender.send(error)
