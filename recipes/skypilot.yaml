# Trains to the end on spot machines. The run lives in a bucket, so each new machine resumes it. In a clone:
#
#   sky jobs launch recipes/skypilot.yaml --env RUN=s3://my-bucket/runs/digits
#
# It has to be a managed job: after a plain `sky launch`, nothing replaces a preempted machine.
# SkyPilot gives the machine credentials for its cloud, and they must be allowed to write to the bucket.
name: acctrain
workdir: .

resources:
  infra: aws  # for a gs:// URL, gcp
  accelerators: L4:1
  use_spot: true
  job_recovery:  # a lost machine is always replaced
    recover_on_exit_codes: [75]  # paused
    max_restarts_on_errors: 0  # more would also retry bad input (2) and a run that was stopped on purpose (3)

envs:
  RUN: null  # required
  RECIPE: digits  # and its flags, separated by spaces

setup: |
  set -e
  uv venv --clear --python 3.12 ~/acctrain-env
  uv pip install --python ~/acctrain-env ".[s3]"  # for a gs:// URL, .[gcs]

run: |
  set -f  # a pattern in RECIPE is for acctrain to expand
  PATH=~/acctrain-env/bin:$PATH
  processes=$((SKYPILOT_NUM_GPUS_PER_NODE > 1 ? SKYPILOT_NUM_GPUS_PER_NODE : 1))
  # On a SIGTERM, wait for the upload. A machine may also go without one, which loses the updates since the last save.
  trap 'trap "" TERM; kill -TERM $! 2>/dev/null; wait; exit 75' TERM
  acctrain train $RECIPE --output-dir "$RUN" --processes "$processes" --max-restarts 3 --save-every 2m &
  wait $! || exit

  # acctrain also exits with 0 when it has paused, which SkyPilot would take for success.
  case $(acctrain status "$RUN" | head -n 1) in
    *finished*) exit 0 ;;
    *signal* | *time_limit* | "") exit 75 ;;  # Without an answer from the store, the next job finds out.
    *paused*) exit 3 ;;  # by `acctrain stop`, or at the run's own request
    *) exit 1 ;;
  esac
