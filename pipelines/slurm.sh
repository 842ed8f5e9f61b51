#!/bin/bash
# sbatch pipelines/slurm.sh RECIPE OUT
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

recipe=$1
out=$2
srun eorml run "$recipe" --out "$out" --until summarize
sbatch --job-name=eorml-train --ntasks=1 --mem=8G --time=02:00:00 \
    --dependency="afterok:$SLURM_JOB_ID" \
    --wrap="$(printf '%q ' eorml run "$recipe" --out "$out" --workers 1)"
