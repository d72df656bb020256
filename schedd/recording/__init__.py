"""On-disk recordings of the planner's inputs and decisions, which `schedd.replay` reads."""
