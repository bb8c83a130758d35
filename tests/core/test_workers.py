"""The pools of Python threads: their results, and how they end."""

import gc
import threading
import weakref
from concurrent.futures import CancelledError

import numpy as np
import pytest
from cases import run_python

from featuredb.io.workers import Workers

# Python looks for a signal as a function begins, and as a call into C returns.
INTERRUPTED_AT_EACH_CALL = """
import faulthandler, importlib, itertools, sys, threading, time

faulthandler.dump_traceback_later(60, exit=True)
module = importlib.import_module(sys.argv[1])

def slow(number):
    time.sleep(0.001)
    return number

for last in itertools.count():
    events = itertools.count()
    def interrupt(frame, event, _):
        if event in ("call", "c_return") and next(events) == last:
            raise KeyboardInterrupt
    results = eval(sys.argv[2], vars(module) | {"slow": slow})
    next(results), next(results)
    was_interrupted = False
    try:
        sys.setprofile(interrupt)
        for _ in range(4):
            next(results)
        sys.setprofile(None)
    except KeyboardInterrupt:
        was_interrupted = True
    results.close()
    assert threading.active_count() == 1, last
    if not was_interrupted:
        break
print(last)
"""


@pytest.mark.parametrize(
    ("module", "results"),
    [
        ("featuredb.io.threads", "in_parallel(slow, range(99), 2)"),
        ("featuredb.io.threads", "made_ahead(map(slow, range(99)))"),
        ("featuredb.remote.transfers", "in_threads(slow, range(99), 2)"),
        ("gnn.feeds", "_made_ahead(map(slow, range(99)))"),
    ],
)
def test_ctrl_c_is_itself_and_leaves_no_thread_wherever_it_comes(module, results):
    assert int(run_python(INTERRUPTED_AT_EACH_CALL, module, results)) > 8


def test_stopping_waits_for_the_running_call_and_cancels_the_rest():
    workers = Workers(1)
    began = threading.Event()
    may_end = threading.Event()
    running = workers.submit(lambda: began.set() or may_end.wait(60))
    waiting = workers.submit(pytest.fail, "it was cancelled")
    assert began.wait(60)
    stopper = threading.Thread(target=workers.stop)
    stopper.start()
    with pytest.raises(CancelledError):
        waiting.result()
    assert stopper.is_alive()
    may_end.set()
    stopper.join()
    assert running.result() is running.result() is True
    with pytest.raises(RuntimeError, match="stopped"):
        workers.submit(int)


def test_an_error_frees_its_frames_without_the_collector():
    def fail(buffer):
        raise OSError(len(buffer))

    workers = Workers(1)
    buffers = [np.zeros(3)]
    watched = weakref.ref(buffers[0])
    gc.disable()
    try:
        with pytest.raises(OSError, match="3"):
            workers.submit(fail, buffers.pop()).result()
        workers.stop()
        assert watched() is None
    finally:
        gc.enable()


def test_threads_end_with_their_pool_and_finish_their_calls_at_exit():
    code = """
import threading, time
from featuredb.io.workers import Workers
Workers(2).submit(int)
print(threading.active_count())
kept, began = Workers(2), threading.Event()
kept.submit(lambda: (began.set(), time.sleep(0.2), print("finished")))
began.wait()
"""
    assert run_python(code) == "1\nfinished\n"
