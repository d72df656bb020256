"""The inputs query, which exports the inputs of the next plan for `schedd preview`."""

import base64

from schedd.analysis.what_if import get_next_inputs
from schedd.control.registry import Json, Parameters, QueryContext, Role, register_query
from schedd.policy.context import PlanInputs
from schedd.recording.files import encode_recording


@register_query("inputs", Role.ADMIN)
def export_inputs(context: QueryContext, parameters: Parameters) -> Json:
    """Export the current snapshot, scheduler state and settings, as a recording in base64."""
    cache, plan = context.cache, context.plan
    inputs = get_next_inputs(plan) if cache.starts else PlanInputs(plan.snapshot, cache.config, cache.state, plan.now)
    return {"recording": base64.b64encode(encode_recording(inputs, cache.iteration_result.iteration)).decode()}
