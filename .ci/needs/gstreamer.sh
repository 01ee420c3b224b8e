# Debian's OpenCV, which has GStreamer as a Jetson's does, for the system's Python.
gstreamer_packages=(python3-opencv python3-venv gstreamer1.0-plugins-base gstreamer1.0-plugins-good)
if ! dpkg --status "${gstreamer_packages[@]}" >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${gstreamer_packages[@]}" >/dev/null
fi

# A venv like the one on a Jetson: it sees that OpenCV, and has its own numpy 1.26.
gstreamer_venv=~/.cache/edge-cil-ci/gstreamer
if [ ! -e "$gstreamer_venv/installed" ]; then
    /usr/bin/python3 -m venv --system-site-packages "$gstreamer_venv"
    "$gstreamer_venv/bin/pip" install --quiet numpy==1.26.4 av click filelock onnxruntime pillow pydantic rich \
        safetensors threadpoolctl --upgrade
    touch "$gstreamer_venv/installed"
fi
export EDGE_CIL_TEST_GSTREAMER="$gstreamer_venv/bin/python"
