#!/usr/bin/env bash
# Runs packmix on this machine, setting it up first if need be.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "$0")" && pwd)

if [[ ${1:-} == -h || ${1:-} == --help ]]; then
  cat <<'USAGE'
usage: run_local.sh                  build a small demo in out/demo, and read it back
       run_local.sh JOB [OPTIONS]    build that job; the options are those of `packmix build`

PACKMIX_EXTRAS names optional dependencies to install, such as tft for a preprocessing_fn.
USAGE
  exit
fi

bin=$("$root/scripts/venv.sh" base)
if (($#)); then exec "$bin/packmix" build "$@"; fi

demo=$root/out/demo
"$bin/python" "$root/examples/make_demo.py" "$demo"
"$bin/packmix" build "$demo/job.yaml"
"$bin/python" "$root/examples/read_demo.py" "$demo"
printf '\nTo use the packmix command in this shell:\n    source %q\n' "$bin/activate"
