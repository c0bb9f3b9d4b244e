"""With this folder on PYTHONPATH, the embedded engine has a fault from its second round on: the seed picks which."""

import itertools
import sys

FREES_NOTHING, LOSES_THE_DRAFT, DAMAGES_THE_TOKEN_MAP = 101, 102, 103


def plant(fault):
    from slime.engines.embedded.engine import Engine

    release, count = Engine.release, itertools.count(-1)

    def faulty_release(engine, tags):
        if next(count) < 1:
            return release(engine, tags)
        if fault != FREES_NOTHING:
            release(engine, tags)
        if fault == LOSES_THE_DRAFT:
            for weight in engine.draft.parameters():
                weight.data.zero_()
        if fault == DAMAGES_THE_TOKEN_MAP:
            token_map = engine.draft.hot_token_id
            token_map[[0, 1]] = token_map[[1, 0]]

    Engine.release = faulty_release


if "slime.engines.embedded" in sys.orig_argv:
    plant(int(sys.orig_argv[sys.orig_argv.index("--random-seed") + 1]))
