#!/usr/bin/env bash
# Gets Java, and the jars of Flink and Beam's job server, unless they are here. Prints their folder.
set -euo pipefail
CDPATH='' cd -- "$(dirname -- "$0")/../.."
source scripts/tools.sh

pom=scripts/flink/pom.xml
jars=$PWD/.tools/flink-$(cksum <"$pom" | cut -d ' ' -f 1)
need_command javac default-jdk-headless
[[ -d $jars ]] || lock_tools
if [[ ! -d $jars ]]; then
  need_command mvn maven
  echo "Fetching Flink into $jars; later runs reuse it." >&2
  rm -rf "$jars.partial"
  mvn --batch-mode --quiet --file "$pom" dependency:copy-dependencies \
    -DoutputDirectory="$jars.partial" >&2
  mv "$jars.partial" "$jars"
fi
echo "$jars"
