"""A gang's decisions, with every member on one clock that the test moves."""

import collections

from hypothesis import given
from hypothesis import strategies as st

from tests.support.searches import Clock
from tfx_flock.runtime import crashes, gang
from tfx_flock.runtime.gang import Fail, Gang, Launch, Limits, Observation, Rejoin


class World:
    def __init__(self, members="abc", **limits):
        self.clock, self.members, self.limits = Clock(), members, Limits(**limits)
        self.joined, self.launched = collections.defaultdict(set), collections.defaultdict(list)
        self.gangs, self.running, self.failed = {}, {}, {}

    def start(self, *members):
        """A supervisor that starts, or is started again, knows nothing."""
        for member in members:
            self.gangs[member] = Gang(member, self.members, self.limits, self.clock)
            self.running.pop(member, None)
        return self

    def turn(self, member):
        match self.gangs[member].decide(Observation(dict(self.joined), member in self.running)):
            case Rejoin(generation):
                self.running.pop(member, None)
                self.joined[generation].add(member)
            case Launch(generation):
                assert member not in self.running
                self.running[member] = generation
                self.launched[generation].append(member)
            case Fail(missing):
                self.failed.setdefault(member, list(missing))

    def wait(self, seconds):
        for _ in range(int(10 * seconds)):
            self.clock.now += 0.1
            for member in self.gangs:
                self.turn(member)
        return self


def test_nobody_starts_until_all_have_come():
    world = World().start("a", "b").wait(100)
    assert (world.running, world.failed) == ({}, {})
    assert world.start("c").wait(1).running == dict.fromkeys("abc", 0)


def test_those_that_never_come_are_named_at_the_deadline():
    world = World(startup_timeout=60).start("b").wait(59)
    assert world.failed == {}
    assert world.wait(2).failed == {"b": ["a", "c"]}


def test_one_loss_restarts_all_after_time_for_last_words():
    world = World().start(*"abc").wait(1)
    del world.running["b"]
    assert world.wait(gang.LAST_WORDS_SECONDS - 0.5).running == {"a": 0, "c": 0}
    assert world.wait(1).running == dict.fromkeys("abc", 1)


def test_losses_that_come_together_cost_one_restart():
    world = World(max_restarts=1).start(*"abc").wait(1)
    del world.running["b"]
    world.wait(0.5).start("a").wait(5)
    assert (world.running, world.failed) == (dict.fromkeys("abc", 1), {})


def test_with_no_restart_left_it_waits_a_while_for_the_member_that_knows_why():
    world = World(max_restarts=0).start(*"abc").wait(1)
    del world.gangs["c"], world.running["a"]
    assert world.wait(gang.CAUSE_SECONDS - 1).failed == {}
    assert world.wait(4).failed == {"a": [], "b": []}
    assert list(world.launched) == [0]


@given(st.lists(st.tuples(st.sampled_from(["turn"] * 4 + ["lose", "replace", "pause"]), st.sampled_from("abc"))))
def test_in_any_order_no_member_runs_a_generation_twice_and_all_end_up_in_one(moves):
    world = World().start(*"abc")
    for move, member in moves:
        if move == "turn":
            world.turn(member)
        elif move == "lose":
            world.running.pop(member, None)
        elif move == "replace":
            world.start(member)
        else:
            world.clock.now += 3
    assert world.wait(5).running == dict.fromkeys("abc", max(world.joined))
    assert all(len(members) == len(set(members)) for members in world.launched.values())


def test_only_crashes_in_quick_succession_are_hopeless():
    loop = crashes.CrashLoop(clock := Clock())
    for _ in range(20):
        clock.now += crashes.STEADY_SECONDS + 1
        assert not loop.is_hopeless()
    assert [loop.is_hopeless() for _ in range(4)] == [False, False, False, True]
