#!/usr/bin/env bash
# Runs ruff on all code and strict mypy on the source, with the tools on PATH.
set -euo pipefail
cd "$(dirname "$0")/.."

ruff check .
ruff format --check .

# mypy cannot follow setup.py's package_dir, so show it the installed layout through links.
tree=build/typecheck
mkdir -p "$tree/packmix"
ln -sfn "$PWD"/api/*.py "$tree/packmix/"
for init in */__init__.py; do
  folder=${init%/*}
  case $folder in api | benchmarks | tests) ;; *) ln -sfn "$PWD/$folder" "$tree/packmix/" ;; esac
done
cd "$tree"
mypy --config-file ../../pyproject.toml -p packmix
