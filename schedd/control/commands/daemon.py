"""The schedctl command."""

from typing import Literal

from schedd.control.commands.registry import CommandContext, register_command
from schedd.control.registry import Json, Parameters, Role
from schedd.model.state import PAUSED


class SchedctlParameters(Parameters):
    order: Literal["pause", "resume", "stop"]


@register_command("schedctl", Role.ADMIN)
async def schedctl(context: CommandContext, parameters: SchedctlParameters) -> Json:
    """Pause or resume scheduling, or stop the daemon."""
    if parameters.order == "stop":
        context.after_response.append(context.scheduler.request_stop)
    else:
        await context.update_state(lambda _: [PAUSED.set_value(parameters.order == "pause")])
    return {"order": parameters.order}
