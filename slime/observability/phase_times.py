"""The metrics that time the phases of a round."""

HANDOVER = ("release", "wake", "resume_weights", "sync_draft", "sync", "sleep", "resume_cache", "guard")
# THUDM/slime's names, where it has the phase.
_NAMES = {"generate": "rollout", "wake": "wake_up", "evaluate": "eval", "save": "save_model", "sync": "update_weights"}


def time_metric(phase: str) -> str:
    return f"perf/{_NAMES.get(phase, phase)}_time"
