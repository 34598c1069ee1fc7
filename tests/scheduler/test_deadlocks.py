"""Waits too roundabout for the state machine to come upon. `drain` fails on a deadlock."""

from tests.scheduler.pair import Pair


def request(name, **options):
    return {"name": name, "policy": "queue", "cancellable": False, **options}, "key", False


def running(pair, name):
    call = next(call for call in pair.entries if call.name == name)
    pair.begin(call)
    return call


def admits(pair, name, parent):
    before = len(pair.entries)
    pair.admit(request(name), parent=parent)
    pair.drain()
    return len(pair.entries) > before


def test_a_call_in_the_middle_of_a_queue_may_need_the_ancestor_s_slot():
    pair = Pair(max_concurrency=1)
    pair.admit(request("a"))
    parent = running(pair, "a")
    pair.admit(request("b"), parent=parent)
    pair.admit(request("b"))
    assert not admits(pair, "b", parent)


def test_a_call_in_the_middle_of_a_queue_may_need_the_ancestor_s_reply():
    pair = Pair()
    pair.admit(request("b"))
    pair.admit(request("a", sequential=True), request("b"))
    assert not admits(pair, "b", running(pair, "a"))


def test_a_call_behind_a_barrier_waits_for_nothing_else_behind_it():
    pair = Pair()
    pair.admit(request("a"))
    pair.admit(request("x", sequential=True), request("b"), request("a"))
    assert admits(pair, "b", running(pair, "a"))


def test_the_search_ends_although_the_waits_form_a_circle():
    pair = Pair()
    single, limited = request("a", policy="allow", limit=1), request("b", policy="allow", limit=2)
    pair.admit(single, limited, request("stranger"))
    a, b, stranger = (running(pair, name) for name in ("a", "b", "stranger"))
    pair.admit(request("x", sequential=True), limited, parent=a)
    pair.admit(single, parent=b)
    pair.admit(limited)  # Now a's child waits for b too, but this one will free a slot.
    assert pair.scheduler.waits_for(a, {b})
    assert pair.scheduler.waits_for(b, {a})
    assert not pair.scheduler.waits_for(a, {stranger})
    pair.drain()
