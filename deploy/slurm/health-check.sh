#!/bin/sh
# Slurm's HealthCheckProgram. It drains this node while `accel-exporter health` says that it may take no work.
# docs/health.md has the lines for slurm.conf, and the variables that this reads.
PATH=$PATH:/usr/local/bin:/usr/bin:/bin:/opt/accel-exporter/bin
export PATH
if [ -r /etc/default/accel-exporter ]; then
    set -a
    . /etc/default/accel-exporter
    set +a
fi
node=${SLURMD_NODENAME:-$(hostname -s)}
mark="accel-exporter"
[ ! -x "${0%/*}/forget-jobs.sh" ] || "${0%/*}/forget-jobs.sh" 10

# The arguments are split into words on purpose.
summary=$(accel-exporter health "$@" ${ACCEL_HEALTH_ARGUMENTS:-} 2>&1)
status=$?
summary=$(printf '%s\n' "$summary" | grep -m 1 -E '^(healthy|degraded|failed): ')
case $status:$summary in
    1:?*) ;;
    0:?*) [ "${ACCEL_HEALTH_RESUME:-}" = yes ] || exit 0 ;;
    # Not knowing is no reason to drain a node, nor to resume it.
    *) exit 0 ;;
esac

reason=$(sinfo --noheader --Node --all --nodes="$node" --format=%E) || exit 0
reason=$(printf '%s\n' "$reason" | head -n 1)
case $status:$reason in
    "1:$mark $summary") ;;
    1:none | "1:$mark "*) scontrol update NodeName="$node" State=DRAIN Reason="$mark $summary" ;;
    "0:$mark "*) scontrol update NodeName="$node" State=RESUME ;;
    # Any other reason is somebody else's, and stays.
esac
exit 0
