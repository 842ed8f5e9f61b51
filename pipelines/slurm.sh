#!/bin/bash
# sbatch [--account=... --partition=...] pipelines/slurm.sh RECIPE OUT [--set table.key=value ...]
#
# Simulates on many nodes, then queues training on one core. If the queue's limit ends the job,
# submit the same line again: it resumes.
#SBATCH --job-name=eorml
#SBATCH --ntasks=512
#SBATCH --cpus-per-task=1
#SBATCH --mem-per-cpu=4G
#SBATCH --time=24:00:00
set -euo pipefail

# Load the MPI that mpi4py uses and activate eorml's environment here; `eorml doctor` checks both.

run=(eorml run "$1" --out "$2" "${@:3}")
srun "${run[@]}" --until summarize

# The second job is charged and queued like this one. If this partition takes only large jobs,
# name another in EORML_TRAIN_PARTITION.
partition=${EORML_TRAIN_PARTITION:-${SLURM_JOB_PARTITION:-}}
sbatch --job-name=eorml-train --ntasks=1 --mem-per-cpu=8G --time=02:00:00 \
    ${SLURM_JOB_ACCOUNT:+"--account=$SLURM_JOB_ACCOUNT"} \
    ${partition:+"--partition=$partition"} \
    ${SLURM_JOB_QOS:+"--qos=$SLURM_JOB_QOS"} \
    ${SLURM_JOB_RESERVATION:+"--reservation=$SLURM_JOB_RESERVATION"} \
    --dependency="afterok:$SLURM_JOB_ID" \
    --wrap="$(printf '%q ' "${run[@]}" --workers 1)"
