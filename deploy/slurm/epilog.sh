#!/bin/sh
# Slurm's Epilog. It runs the health check before the next job can start. It always exits 0, since Slurm would
# otherwise drain the node with the reason "Epilog error" in place of ours.

# The daemon sees a fault of the job's last moments at its next poll. Make this longer than poll.interval.
[ -z "${SLURM_JOB_GPUS:-}" ] || /bin/sleep 6
"${0%/*}/health-check.sh"
exit 0
