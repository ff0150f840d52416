"""The meter that budgets are held to."""

import threading

import torch

import meter


def block(nbytes):
    return torch.empty(nbytes, dtype=torch.uint8)


def on_another_thread(work):
    thread = threading.Thread(target=work)
    thread.start()
    thread.join()


def test_the_peak_is_exact_and_counts_from_the_start():
    older = []
    assert meter.peak(lambda: older.append(block(5000))) == 5000
    assert meter.peak(lambda: None) == 0
    assert meter.read(lambda: ((block(100), block(20)), block(3))).peak == 123


def test_a_free_on_another_thread_is_seen():
    def step():
        for _ in range(3):
            on_another_thread([block(1000)].clear)

    assert meter.peak(step) == 1000


def test_what_another_thread_holds_is_counted():
    def step():
        held = []
        on_another_thread(lambda: held.append(block(1000)))
        held.clear()

    assert meter.peak(step) == 1000
