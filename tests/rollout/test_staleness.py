"""Properties of the admission rule, under random orders of admitting, finishing, filtering and syncing."""

import itertools
import random

import pytest

from slime.rollout.staleness import StalenessLedger

# Which of the running groups, given oldest first, finishes next.
ORDERS = {
    "random": lambda running, rng: rng.choice(running),
    "newest first": lambda running, rng: running[-1],
    "oldest first": lambda running, rng: running[0],
}


def play(seed, order, ledger_class=StalenessLedger):
    """Run a random job to its end. Return its bound, each trained group's staleness, and the groups by their fate."""
    rng = random.Random(seed)
    size, bound, first = rng.randint(1, 5), rng.randint(0, 5), rng.randint(0, 3)
    rounds, concurrency, drop_rate = range(first, first + rng.randint(1, 15)), rng.randint(1, 30), rng.choice([0, 0.4])
    ledger = ledger_class(size, bound, rounds)
    version, started_under, running, finished = first + 1, [], [], set()
    trained, dropped, staleness = [], [], []
    while (rollout_id := ledger.next_round) in rounds:
        assert len(ledger) <= (bound + 1) * size
        if rng.random() < 0.7 and len(running) < concurrency and ledger.can_admit(version):
            ledger.admit(len(started_under), version)
            running.append(len(started_under))
            started_under.append(version)
        elif rng.random() < 0.3 and version <= rollout_id:  # the engines may lag for any time
            version = rng.randint(version + 1, rollout_id + 1)
        elif rng.random() < 0.5 and running:
            running.remove(key := ORDERS[order](running, rng))
            if rng.random() < drop_rate:
                ledger.remove(key)
                dropped.append(key)
            else:
                ledger.finish(key)
                finished.add(key)
        elif keys := ledger.take_round():
            assert len(keys) == size
            assert finished.issuperset(keys)
            trained += keys
            staleness += [rollout_id + 1 - started_under[key] for key in keys]
        else:  # progress: while a round waits, something else can happen
            assert running or version <= rollout_id or ledger.can_admit(version)
    assert len(trained) == size * len(rounds)
    return bound, staleness, trained, dropped, len(started_under)


@pytest.mark.parametrize("order", ORDERS)
def test_the_bound_holds_and_each_group_is_trained_once(order):
    reached = set()
    for seed in range(200):
        bound, staleness, trained, dropped, admitted = play(seed, order)
        assert 0 <= min(staleness) <= max(staleness) <= bound
        assert sorted(trained + dropped) == list(range(admitted))
        reached.add((bound, max(staleness)))
    assert reached >= {(bound, bound) for bound in range(6)}


def test_a_rule_that_does_not_wait_for_stragglers_fails_these_properties():
    class Impatient(StalenessLedger):
        def _is_feasible(self, due, first_round):
            return first_round > self.next_round or due.total() <= self._batch_size * (self._bound + 1)

    results = (play(seed, "newest first", Impatient) for seed in range(50))
    assert any(max(staleness) > bound for bound, staleness, *_ in results)


def test_a_round_waits_only_if_no_choice_of_finished_groups_meets_every_deadline():
    """The reference tries each assignment of groups to rounds."""
    size, bound = 2, 2
    for versions in itertools.combinations_with_replacement([1, 2, 3], 5):
        deadlines = [version - 1 + bound for version in versions]
        plans = [
            rounds
            for rounds in set(itertools.permutations([2, 2, 3, 3, 4, 4], 5))
            if all(own <= deadline for own, deadline in zip(rounds, deadlines, strict=True))
        ]
        for finished in itertools.combinations(range(5), 3):
            ledger, admitted = StalenessLedger(size, bound, range(2, 100)), 0
            while admitted < 5 and ledger.can_admit(versions[admitted]):
                ledger.admit(admitted, versions[admitted])
                admitted += 1
            assert (admitted == 5) == bool(plans)
            if plans:
                for key in finished:
                    ledger.finish(key)
                firsts = [{key for key, own in enumerate(rounds) if own == 2} for rounds in plans]
                is_possible = any(len(keys) == size and keys <= set(finished) for keys in firsts)
                assert (ledger.take_round() is not None) == is_possible
