"""The names of the metrics that time the phases of a round."""

SWITCH_PHASES = ("release", "wake", "resume_weights", "sync_draft", "sync", "sleep", "resume_cache", "guard")
# A metric has THUDM/slime's name, where that has the phase.
_NAMES = {
    "generate": "rollout",
    "wake": "wake_up",
    "evaluate": "eval",
    "save": "save_model",
    "sync": "update_weights",
    "switch": "handover",
}


def time_metric(phase: str) -> str:
    return f"perf/{_NAMES.get(phase, phase)}_time"
