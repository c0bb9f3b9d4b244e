"""Checks that each engine's draft stays as it was loaded or sent, and that its tokens are still accepted."""

from collections import deque
from statistics import median

from slime.core.units import format_bytes
from slime.memory.snapshot import DraftAudit, Snapshot, Violation

_CAUSES = {
    "resume_weights": "It did not survive the release: the engine needs --enable-draft-weights-cpu-backup.",
    "sync": "Policy weights reached it: an update must set disable_draft_model.",
}
_NEVER_SENT = ("hot_token_id", "cos_sin_cache", "inv_freq")
_USUAL_ROUNDS = 20
_COLLAPSED = 0.25  # of the usual gain, which is the accept length less 1
_USELESS_GAIN = 0.1


class DraftWatch:
    def __init__(self, learns: bool = False, is_ngram: bool = False) -> None:
        self._learns, self._is_ngram = learns, is_ngram
        self._known: dict[str, DraftAudit] = {}
        self._gains: deque[float] = deque(maxlen=_USUAL_ROUNDS)
        self._alarmed = False

    def check(self, snapshot: Snapshot) -> list[Violation]:
        """Compare each draft with its last audit. A change is reported once, in the phase that made it."""
        violations = []
        for engine, audit in snapshot.drafts.items():
            if fault := _fault(self._known.get(engine), audit, is_sent=snapshot.phase == "sync_draft"):
                message = f"The draft of {engine} {fault} in {snapshot.phase}. {_CAUSES.get(snapshot.phase, '')}"
                violations.append(Violation("draft", engine, snapshot.phase, message.strip()))
            self._known[engine] = audit
        return violations

    def forget(self, engine: str) -> None:
        """Forget a replaced engine's draft if it is trained, since the new engine starts from the initial one."""
        if self._learns:
            self._known.pop(engine, None)

    def check_acceptance(self, accept_length: float) -> list[Violation]:
        """Warn if the accept length is useless or has collapsed. Speculation is lossless, so this is never fatal."""
        gain, usual = accept_length - 1, median(self._gains) if self._gains else None
        if usual is None and gain < _USELESS_GAIN and not self._learns:
            advice = "the draft only costs time. Use one for this model, "
            advice += "or add --train-draft (for EAGLE, --enable-mtp-training)."
            if self._is_ngram:
                advice = "NGRAM only costs time on these responses. Leave --sglang-speculative-algorithm out."
            message = f"The accept length is {accept_length:.2f}: {advice}"
        elif usual is not None and usual >= 2 * _USELESS_GAIN and gain < _COLLAPSED * usual:
            message = (
                f"The accept length has collapsed from {usual + 1:.2f} to {accept_length:.2f}. "
                "The policy has moved away from the draft, or has diverged. Look at its responses."
            )
        else:
            message = ""
        self._gains.append(gain)
        is_new, self._alarmed = bool(message) and not self._alarmed, bool(message)
        return [Violation("acceptance", "engines", "generate", message, fatal=False)] if is_new else []


def accept_length_of(metrics: dict[str, float]) -> float | None:
    """Return the accept length to judge a round by. Steps in which the draft was paused say nothing about it."""
    may_pause = "rollout/spec_drafting_ratio" in metrics
    return metrics.get("rollout/spec_drafting_accept_length" if may_pause else "rollout/spec_accept_length")


def _fault(known: DraftAudit | None, audit: DraftAudit, is_sent: bool) -> str | None:
    """Describe how a draft differs from its last audit, or return None.

    Weights that were just sent may differ: their sync verified them. The token map and the RoPE cache never change.
    """
    if known is None:
        shares = any("embed_tokens" in name for name in audit.borrowed)
        return None if shares else "has an embedding of its own, which cannot follow the policy's, as loaded"
    if lost := [name for name in known.borrowed if name not in audit.borrowed]:
        return f"stopped sharing {', '.join(lost)} with the policy"
    if audit.nbytes != known.nbytes:
        return f"changed its size by {format_bytes(audit.nbytes - known.nbytes)}"
    changed = [name for name, value in audit.fingerprints.items() if known.fingerprints.get(name) != value]
    changed = [name for name in changed if not is_sent or any(fixed in name for fixed in _NEVER_SENT)]
    others = f" and {len(changed) - 3} more tensors" if len(changed) > 3 else ""
    return f"had {', '.join(changed[:3])}{others} changed" if changed else None
