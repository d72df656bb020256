"""Decides where and when jobs run. `create_plan` is a pure function, and the only planner."""

from schedd.planner.planning import create_plan

__all__ = ["create_plan"]
