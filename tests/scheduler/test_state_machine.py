from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

from tests.scheduler.pair import Pair

limits = st.sampled_from([None, 1, 2])
use = st.tuples(st.just("file"), st.sampled_from(["a", "b", None]), st.booleans())
tool = st.fixed_dictionaries(
    {
        "policy": st.sampled_from(["allow", "reject", "replace", "confirm", "queue"]),
        "cancellable": st.booleans(),
        "limit": limits,
        "sequential": st.booleans(),
        "uses": st.lists(use, max_size=2, unique_by=lambda use: use[:2]).map(tuple),
    }
)
request = st.tuples(st.integers(0, 2), st.sampled_from(["a1", "a2", "b1"]), st.booleans())
turn = st.lists(request, min_size=1, max_size=4)
pick = st.integers(0, 7)


class SchedulerAgainstModel(RuleBasedStateMachine):
    pair = None

    @initialize(tools=st.tuples(tool, tool, tool), room=st.sampled_from([100, 4]), limit=limits)
    def define(self, tools, room, limit):
        self.tools = [{"name": str(index), **each} for index, each in enumerate(tools)]
        self.pair = Pair(room, limit)

    def some(self, index, *states):
        calls = self.pair.calls(*states)
        return calls[index % len(calls) :][:1] if calls else []

    def running(self, index):
        for call in self.some(index, "ready", "running"):
            self.pair.begin(call)
            yield call

    @rule(requests=turn)
    def arrive(self, requests, parent=None):
        self.pair.admit(*((self.tools[i], *rest) for i, *rest in requests), parent=parent)

    @rule(index=pick, requests=turn)
    def nest(self, index, requests):
        for call in self.running(index):
            self.arrive(requests, call)

    @rule(index=pick, step=st.sampled_from(["begin", "commit", "reply"]))
    def proceed(self, index, step):
        for call in self.running(index):
            getattr(self.pair, step)(call)

    @rule(index=pick)
    def end(self, index):
        for call in self.running(index):
            self.pair.end(call)

    @rule(index=pick, force=st.booleans())
    def cancel(self, index, force):
        for call in self.some(index, "waiting", "ready", "running", "ended"):
            self.pair.cancel(call, force)

    def teardown(self):
        if self.pair is not None:
            self.pair.drain()


TestSchedulerAgainstModel = SchedulerAgainstModel.TestCase
TestSchedulerAgainstModel.settings = settings(max_examples=400, stateful_step_count=25)
