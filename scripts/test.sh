#!/usr/bin/env bash
# Sets up what the tests need, then runs them: scripts/test.sh [--all | --lowest] [pytest arguments]
# --all adds the tests of frameworks and servers, which need several GB of packages, Java and Go.
# With no arguments, the tests marked slow are left out.
# --lowest runs the core tests on the lowest versions that setup.py allows.
set -euo pipefail
root=$(CDPATH='' cd -- "$(dirname -- "$0")/.." && pwd)

# The data folder is named relative to where the caller stands, and pytest runs in the checkout.
if [[ -n ${PACKMIX_TEST_DATA:-} && $PACKMIX_TEST_DATA != /* ]]; then
  export PACKMIX_TEST_DATA=$PWD/$PACKMIX_TEST_DATA
fi
cd "$root"
source scripts/tools.sh

if (($# == 0)); then set -- -m 'not slow'; fi
name=core
if [[ ${1:-} == --lowest ]]; then name=lowest && shift; fi
for argument in "$@"; do
  if [[ $argument == --all ]]; then name=all; fi
done
if [[ $name == all ]]; then
  need_command git git
  scripts/flink/fetch.sh >/dev/null
  scripts/venv.sh airflow >/dev/null
fi
bin=$(scripts/venv.sh "$name")
if [[ $name == all ]]; then scripts/prism.sh "$bin/python" >/dev/null; fi

# Each process that a test starts would otherwise compile packmix again.
unset PYTHONDONTWRITEBYTECODE
export PATH=$bin:$PATH
exec python -m pytest --numprocesses auto --dist loadfile "$@"
