"""The reader of pbs_sched's files, for both TORQUE and OpenPBS."""
