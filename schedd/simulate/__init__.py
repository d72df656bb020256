"""The simulator: replays a job log through the planner on a virtual clock."""
