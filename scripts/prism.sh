#!/usr/bin/env bash
# Builds Beam's Prism runner with Go, unless it is here, and prints its path: scripts/prism.sh PYTHON
# Its version is that of the Beam which PYTHON has.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "$0")/.."
source scripts/tools.sh

version=$("$1" -c 'from importlib.metadata import version; print(version("apache-beam"))')
folder=$PWD/.tools/prism-$version
[[ -x $folder/prism ]] || lock_tools
if [[ ! -x $folder/prism ]]; then
  need_command go golang-go
  echo "Building Prism into $folder; later runs reuse it." >&2
  # An older Go fetches the toolchain that Beam asks for.
  GOTOOLCHAIN=auto GOBIN=$folder go install "github.com/apache/beam/sdks/v2/go/cmd/prism@v$version" >&2
fi
echo "$folder/prism"
