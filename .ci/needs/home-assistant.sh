# Home Assistant's core, with what its MQTT integration imports. It takes 650 MB, so .ci/run leaves it out.
home_assistant=~/.cache/edge-cil-ci/home-assistant
if [ ! -e "$home_assistant/installed" ]; then
    .venv/bin/python -m venv --clear "$home_assistant" &&
        "$home_assistant/bin/pip" install --quiet --no-compile homeassistant &&
        "$home_assistant/bin/pip" install --quiet --no-compile aiohasupervisor paho-mqtt \
            --constraint "$home_assistant"/lib/*/site-packages/homeassistant/package_constraints.txt &&
        touch "$home_assistant/installed"
fi
export EDGE_CIL_TEST_HOME_ASSISTANT="$home_assistant/bin/python"
