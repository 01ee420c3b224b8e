#!/usr/bin/env bash
# Install edge-cil on JetPack 6.1 or later, in a venv that sees the system's packages and replaces none of them.
#     sudo runtime/deploy/install.sh
# DESTDIR, when set, is put before every path of the system, for an image that is being prepared.
set -euo pipefail

here=$(dirname "$(realpath "$0")")
root=${DESTDIR:-}
venv=$root/opt/edge-cil
python=/usr/bin/python3  # JetPack's bindings are for this one only

fail() {
    echo "error: $1" >&2
    exit 1
}

[ $# -eq 0 ] || fail "this takes no arguments; run: sudo $0"
[ -r "$root/etc/nv_tegra_release" ] || fail "this is not a Jetson; in the edge-cil folder, run: pip install '.[all]'"
l4t=$(sed -nE '1s/^# R([0-9]+).*REVISION: ([0-9.]+).*/\1.\2/p' "$root/etc/nv_tegra_release")
printf '36.4\n%s\n' "$l4t" | sort --check=quiet --version-sort ||
    fail "L4T ${l4t:-of an unknown version} has no TensorRT 10.3; flash JetPack 6.1 or later"
[ -w "$root/" ] || fail "this writes to /opt and /etc; run: sudo $0"

export PATH="$root/usr/local/cuda/bin:$PATH"  # pycuda is compiled, and finds CUDA through nvcc
for program in nvcc g++; do
    command -v "$program" >/dev/null || fail "$program is missing; run: sudo apt install nvidia-jetpack build-essential python3-dev"
done

# need MODULE PACKAGE: stop with Python's own error unless the system's Python can import the module.
need() {
    local output package=$2
    output=$($python -c "import $1" 2>&1) && return
    case $output in *libnvdla_compiler*) package=nvidia-l4t-dla-compiler ;; esac  # nvidia-jetpack can leave it out
    fail "$python cannot import $1:
$output
To fix it, run: sudo apt install $package"
}
need tensorrt nvidia-jetpack
need cv2 nvidia-jetpack
need ensurepip python3-venv

$python -m venv --system-site-packages "$venv"

# pip is held to the system's versions, so it fails rather than hide one. The exception is a numpy older than 1.26,
# as on JetPack 6: the venv gets its own 1.26, which the system's OpenCV also works with.
$python - >"$venv/constraints.txt" <<'PYTHON'
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version

import numpy

recent = tuple(map(int, numpy.__version__.split(".")[:2])) >= (1, 26)
print(f"numpy=={numpy.__version__ if recent else '1.26.4'}")
for name in ("torch", "torchvision", "tensorrt"):
    with suppress(PackageNotFoundError):
        print(f"{name}=={version(name)}")
PYTHON

"$venv/bin/python" -m pip install --quiet --upgrade pip
# The video extra is PyAV alone. The camera extra would hide the system's OpenCV behind pip's.
"$venv/bin/python" -m pip install --constraint "$venv/constraints.txt" "$(realpath "$here/../..")[tensorrt,serve,video]"

mkdir -p "$root/usr/local/bin"
ln -sf /opt/edge-cil/bin/edge-cil "$root/usr/local/bin/edge-cil"
install -D -m 644 "$here/edge-cil@.service" "$root/etc/systemd/system/edge-cil@.service"
# Readable by root alone, since a camera's URL may hold a password.
[ -e "$root/etc/default/edge-cil" ] || install -D -m 600 "$here/edge-cil.env" "$root/etc/default/edge-cil"

echo "installed; next, run: edge-cil doctor"
