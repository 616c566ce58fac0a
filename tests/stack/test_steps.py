import pytest

from serving.stack.steps import (
    Announce,
    Bury,
    LoseGateway,
    ReportProgress,
    Seen,
    SeenEngine,
    Start,
    Stop,
    Wanted,
    next_steps,
)

ENGINES = {"a-1": "a", "a-2": "a", "b": "b"}
LOADING, LOADED, DEAD = SeenEngine(), SeenEngine(listening=True), SeenEngine(listening=True, exit_status=1)
BURIED = SeenEngine(exit_status=-9, buried=True)


def seen(*engines, **rest):
    return Seen(engines=dict(zip(ENGINES, engines, strict=False)), **rest)


CASES = {
    "what is wanted is started": (seen(LOADING), [Start("a-2"), Start("b")]),
    "a steady stack needs nothing": (seen(LOADED, LOADED, LOADED, announced="ab", progress_is_due=True), []),
    "a model is announced once": (seen(LOADED, LOADED, LOADED, serving="ab", announced="b"), [Announce("a")]),
    "a model that the guard holds back is not": (seen(LOADED, LOADED, LOADED, serving="b"), [Announce("b")]),
    "nor one whose engines have died since": (seen(BURIED, DEAD, LOADING, serving="a"), [Bury("a-2", 1, last=False)]),
    "an engine is buried once and stays down": (seen(BURIED, LOADING, LOADING), []),
    "a clean exit is a death": (seen(SeenEngine(exit_status=0), LOADING, LOADING), [Bury("a-1", 0, last=False)]),
    "only the last death ends it": (seen(DEAD, BURIED, DEAD), [Bury("a-1", 1, last=False), Bury("b", 1, last=True)]),
    "one that has yet to start counts": (seen(BURIED, DEAD), [Start("b"), Bury("a-2", 1, last=False)]),
    "nothing starts without the gateway": (seen(DEAD, gateway_exit_status=0), [LoseGateway(0)]),
    "progress is of what is not in service": (
        seen(LOADED, LOADING, LOADED, announced="a", progress_is_due=True),
        [ReportProgress("a-2", loaded=False), ReportProgress("b", loaded=True)],
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_steps(case):
    state, steps = CASES[case]
    assert next_steps(Wanted(ENGINES), state) == steps


def test_a_stop_waits_only_for_engines_that_may_have_requests():
    assert next_steps(Wanted(ENGINES, stop=True), seen(LOADING, LOADED, DEAD, gateway_exit_status=1)) == [
        Stop(("a-2",))
    ]
