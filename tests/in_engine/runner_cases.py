"""Probes that misbehave. They import nothing from an engine."""

import os
import signal
import time

from serving.in_engine.probes import absent, present

TOUCHED = []


def passing():
    return present("an earlier probe's change is visible") if TOUCHED else absent("fine")


def mutating():
    TOUCHED.append(True)
    return present("found")


def raising():
    raise KeyError("w13")


def exiting():
    raise SystemExit(0)


def killed():
    os.kill(os.getpid(), signal.SIGKILL)


def hanging():
    time.sleep(600)


def returning_none():
    return None
