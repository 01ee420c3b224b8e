# The real peers of the serving tests: a browser, an MQTT broker, an RTSP server and something to publish to it.
if ! { command -v chromium && command -v mosquitto && command -v ffmpeg && fc-list :lang=ja | grep .; } >/dev/null 2>&1; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends \
        chromium ffmpeg fontconfig fonts-dejavu-core fonts-inter fonts-vlgothic mosquitto >/dev/null
fi

mediamtx_home="$HOME/.cache/edge-cil-ci/mediamtx"
if [ ! -x "$mediamtx_home/bin/mediamtx" ]; then
    micromamba create --quiet --yes --prefix "$mediamtx_home" --override-channels --channel conda-forge mediamtx
fi
export MEDIAMTX="$mediamtx_home/bin/mediamtx"
