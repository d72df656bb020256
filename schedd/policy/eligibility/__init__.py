"""Which pending jobs may run at all: holds, dependencies and limits."""
