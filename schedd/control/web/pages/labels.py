"""The labels and colors (CSS classes) of idle causes and reason codes, which are the same in every chart."""

from schedd.analysis import IdleCause
from schedd.formatting.reasons import IDLE_CAUSE_LABELS
from schedd.model.reasons import ELIGIBLE_CODES, PERMANENT_CODES, ReasonCode

_IDLE_CAUSE_COLORS = {
    IdleCause.DRAINING: "pending",
    IdleCause.RESERVED: "reserved",
    IdleCause.MEMORY: "color-6",
    IdleCause.LIMITS: "blocked",
    IdleCause.SCATTERED: "color-5",
    IdleCause.UNSHARED: "ok",
    IdleCause.PAUSED: "blocked",
    IdleCause.DOWN: "error",
    IdleCause.NO_DEMAND: "free",
}
IDLE_CAUSE_STYLES: dict[str, tuple[str, str]] = {
    cause: (IDLE_CAUSE_LABELS[cause].capitalize(), color) for cause, color in _IDLE_CAUSE_COLORS.items()
}


def get_reason_color(reason_code: ReasonCode) -> str:
    return "pending" if reason_code in ELIGIBLE_CODES else "error" if reason_code in PERMANENT_CODES else "blocked"
