#!/bin/sh
# Installs this checkout, with the locked versions of its dependencies, into a new virtual environment.
#   deploy/install.sh /opt/tensorops [EXTRAS]
# The kernels are compiled for this processor, into the environment. On another they are compiled again at start.
set -eu
umask 022 # Any user may run it, and kernels that others could write are not loaded.
target=$1
source=$(cd "$(dirname "$0")/.." && pwd)
tools=$(mktemp -d)
trap 'rm -rf "$tools"' EXIT

python3 -m venv "$tools"
"$tools/bin/pip" install --quiet uv
"$tools/bin/uv" venv --quiet --python "$tools/bin/python" "$target"
"$tools/bin/uv" pip install --quiet --compile-bytecode --link-mode copy --python "$target" \
  --constraints "$source/requirements.lock" "$source[${2:-formats,postgres,s3,dask,otel}]"
TENSOROPS_CACHE_DIR="$target/kernels" "$target/bin/tensorops" warm
