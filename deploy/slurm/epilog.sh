#!/bin/sh
# Slurm's Epilog. It removes the job's record. If health-check.sh is beside it, it then runs that before the next job
# can start. It always exits 0, since Slurm would otherwise drain the node with the reason "Epilog error".
(
    [ ! -r /etc/default/accel-exporter ] || . /etc/default/accel-exporter
    case $SLURM_JOB_ID in "" | *[!0-9]*) exit ;; esac
    /bin/rm -f "${ACCEL_JOB_RECORDS:-/run/accel-exporter/jobs}/$SLURM_JOB_ID"
) > /dev/null 2>&1

[ -x "${0%/*}/health-check.sh" ] || exit 0
# After a job with GPUs the daemon reads them at once, so that a fault of the job's last moments is seen.
"${0%/*}/health-check.sh" ${SLURM_JOB_GPUS:+--fresh}
exit 0
