import pytest

from serving.stack.steps import (
    Announce,
    DesiredState,
    ObservedEngine,
    ObservedGateway,
    ObservedState,
    Reap,
    ReapGateway,
    StartGateway,
    Stop,
    Transition,
    next_steps,
)

ENGINES = {"a-1": "a", "a-2": "a", "b": "b"}
OFF, LOADING, CHECKING, FAILED = (ObservedEngine(state) for state in ("off", "starting", "up", "failed"))
SERVING, DRAINING, FALLING, ASLEEP = (
    ObservedEngine(state, has_served=True) for state in ("up", "draining", "falling asleep", "asleep")
)
DRAINED = ObservedEngine("draining", has_served=True, drained=True)
FAILED_START = ObservedEngine("starting", failure="exited with status 0")
APART = DesiredState(engines=ENGINES, awake="ab")
ONE_CARD = {"a-1": ["a-1", "b"], "b": ["a-1", "b"]}
SIDE_BY_SIDE = DesiredState(engines=ENGINES, awake="ab", neighbours=ONE_CARD)
TURN_OF_B = DesiredState(engines=ENGINES, awake="b", rivals={"a": "b", "b": "a"}, neighbours=ONE_CARD)


def seen(*engines, announced="ab", **rest):
    return ObservedState(engines=dict(zip(ENGINES, engines, strict=True)), announced=announced, **rest)


def dead(crashes):
    return ObservedEngine("up", "was killed", has_served=True, crashes=crashes)


CASES = {
    "what is wanted is started": (
        APART,
        seen(LOADING, OFF, OFF),
        [Transition("a-2", "start"), Transition("b", "start")],
    ),
    "a steady stack needs nothing": (APART, seen(SERVING, SERVING, SERVING), []),
    "a model is announced once": (APART, seen(SERVING, SERVING, SERVING, announced="b"), [Announce("a")]),
    "one that the guard holds back is not": (APART, seen(CHECKING, LOADING, SERVING, announced=""), [Announce("b")]),
    "nor one whose rival has yet to start": (TURN_OF_B, seen(ASLEEP, ASLEEP, LOADING, announced="", untried="b"), []),
    "a failed first start stays down": (APART, seen(FAILED_START, LOADING, LOADING), [Reap("a-1", None)]),
    "only the last failure ends it": (
        APART,
        seen(FAILED_START, FAILED, FAILED_START),
        [Reap("a-1", None), Reap("b", None, last=True)],
    ),
    "the pause grows with each death": (APART, seen(dead(0), dead(3), FAILED), [Reap("a-1", 0), Reap("a-2", 30)]),
    "a crash loop stops": (APART, seen(FAILED, FAILED, dead(4)), [Reap("b", None, last=True)]),
    "the pause is kept": (APART, seen(ObservedEngine(backing_off=True), SERVING, SERVING), []),
    "the gateway is never given up": (
        APART,
        seen(SERVING, SERVING, SERVING, gateway=ObservedGateway(failure="was killed", crashes=99)),
        [ReapGateway("was killed", 30)],
    ),
    "it keeps its pause": (
        APART,
        seen(SERVING, SERVING, SERVING, gateway=ObservedGateway(running=False, backing_off=True)),
        [],
    ),
    "and starts again": (
        APART,
        seen(SERVING, SERVING, SERVING, gateway=ObservedGateway(running=False)),
        [StartGateway()],
    ),
    "one card has one start at a time": (SIDE_BY_SIDE, seen(OFF, SERVING, OFF), [Transition("a-1", "start")]),
    "a turn ends with a drain": (TURN_OF_B, seen(SERVING, ASLEEP, ASLEEP), [Transition("a-1", "drain")]),
    "replies finish before a sleep": (TURN_OF_B, seen(DRAINING, DRAINED, ASLEEP), [Transition("a-2", "sleep")]),
    "nothing wakes while a rival falls asleep": (TURN_OF_B, seen(ASLEEP, FALLING, ASLEEP), []),
    "then it wakes": (TURN_OF_B, seen(ASLEEP, FAILED, ASLEEP), [Transition("b", "wake")]),
    "or starts, if it was stopped": (TURN_OF_B, seen(OFF, OFF, OFF), [Transition("b", "start")]),
}


@pytest.mark.parametrize("case", CASES)
def test_steps(case):
    wanted, state, steps = CASES[case]
    assert next_steps(wanted, state) == steps


def test_a_stop_waits_only_for_engines_that_may_have_requests():
    wanted = DesiredState(engines=ENGINES, awake="ab", stop=True)
    assert next_steps(wanted, seen(ASLEEP, DRAINING, dead(0), gateway=ObservedGateway(failure="was killed"))) == [
        Stop(("a-2",))
    ]
