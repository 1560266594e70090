#!/bin/sh
# Slurm's Prolog. It records which GPUs the job holds, for the exporter to read; docs/reference/formats.md has the format.
# It always exits 0, since Slurm would otherwise drain the node and requeue the job.

record() {
    PATH=$PATH:/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin
    [ ! -r /etc/default/accel-exporter ] || . /etc/default/accel-exporter
    folder=${ACCEL_JOB_RECORDS:-/run/accel-exporter/jobs}
    case $SLURM_JOB_ID in "" | *[!0-9]*) return ;; esac
    [ -n "$SLURM_JOB_GPUS$CUDA_VISIBLE_DEVICES" ] || return
    start=${SLURM_JOB_START_TIME:-$(date +%s.%N)}
    # With this, a step of the wall clock does not change the job's length.
    read -r uptime _ < /proc/uptime
    umask 022
    mkdir -p "$folder" || return
    draft=$folder/.$SLURM_JOB_ID
    # A GPU's number is its place in slurmd's list, which gres.conf and AutoDetect decide. Asking may take seconds.
    # If it fails, the last list stays, and the next prolog asks again.
    if [ -z "$(find "$folder/.gres" -mmin -10)" ]; then
        listed=$(timeout -k 1 10 slurmd -G -L /dev/null ${SLURMD_NODENAME:+-N "$SLURMD_NODENAME"} 2>&1)
        status=$?
        listed=$(printf '%s\n' "$listed" | sed -n 's/.*Gres Name=gpu .* Count=\([0-9]*\) .* File=\([^ ]*\).*/gres=\1 \2/p')
        case $status in
            124 | 137) [ -e "$folder/.gres" ] || no_gres=no_gres=1 ;;
            *) [ -z "$listed" ] || { printf '%s\n' "$listed" > "$draft" && mv -f "$draft" "$folder/.gres"; } ;;
        esac
    fi
    array=$SLURM_ARRAY_JOB_ID task=$SLURM_ARRAY_TASK_ID name=$SLURM_JOB_NAME
    # Slurm may not tell a prolog these. The job's first node then asks, and the others spare the controller.
    first=$(timeout -k 1 5 scontrol show hostnames "$SLURM_JOB_NODELIST" | head -n 1)
    if [ -z "$task" ] && [ "${first:-$SLURMD_NODENAME}" = "$SLURMD_NODENAME" ]; then
        asked=$(timeout -k 1 5 squeue --noheader --all --array --jobs="$SLURM_JOB_ID" --format='%A %F %K %j' | grep -m 1 "^$SLURM_JOB_ID ")
        [ -z "$asked" ] || read -r _ array task name << END
$asked
END
    fi
    {
        for line in "sluid=$SLURM_JOB_SLUID" "user=$SLURM_JOB_USER" "account=$SLURM_JOB_ACCOUNT" \
            "partition=$SLURM_JOB_PARTITION" "gpus=$SLURM_JOB_GPUS" "visible=${CUDA_VISIBLE_DEVICES:-$ROCR_VISIBLE_DEVICES}" \
            "start=$start" "name=$name" "array_job=$array" "array_task=$task" "prolog_uptime=$uptime" \
            "cluster=$SLURM_CLUSTER_NAME" "restarts=$SLURM_JOB_RESTART_COUNT" $no_gres; do
            printf '%s' "$line" | tr -d '\n\r'
            echo
        done
        cat "$folder/.gres"
    } > "$draft"
    mv -f "$draft" "$folder/$SLURM_JOB_ID"
    # An older job's record may still name these GPUs.
    "${0%/*}/forget-jobs.sh" 0
}

(record) > /dev/null 2>&1
exit 0
