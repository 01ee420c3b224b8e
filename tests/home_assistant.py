"""Home Assistant's core and its MQTT integration, with nothing else. Run it with Home Assistant's own Python:

    python -I tests/home_assistant.py FOLDER PORT

It connects to the broker at 127.0.0.1:PORT. After each change, it prints every entity's state as one line of JSON.
"""

import asyncio
import json
import logging
import sys
from pathlib import Path
from unittest.mock import Mock

from homeassistant import bootstrap, config_entries, core, loader
from homeassistant.const import EVENT_STATE_CHANGED
from homeassistant.setup import async_setup_component


async def serve(folder, port):
    Path(folder, "configuration.yaml").touch()
    hass = core.HomeAssistant(folder)
    loader.async_setup(hass)
    hass.config.skip_pip = True
    hass.config_entries = config_entries.ConfigEntries(hass, {})
    await bootstrap.async_load_base_functionality(hass)
    # MQTT depends on the web server only for its settings page. Leaving that out keeps the test off the network.
    hass.http = Mock()
    hass.config.components.update({"http", "file_upload"})
    await async_setup_component(hass, "homeassistant", {})

    @core.callback
    def print_states(_=None):
        print(json.dumps({one.entity_id: one.state for one in hass.states.async_all()}), flush=True)

    hass.bus.async_listen(EVENT_STATE_CHANGED, print_states)
    await hass.async_start()
    flows = hass.config_entries.flow
    form = await flows.async_init("mqtt", context={"source": config_entries.SOURCE_USER})
    form = await flows.async_configure(form["flow_id"], {"next_step_id": "broker"})
    no_tls = {"set_client_cert": False, "set_ca_cert": "off"}
    await flows.async_configure(form["flow_id"], {"broker": "127.0.0.1", "port": port, "other_settings": no_tls})
    print_states()
    await asyncio.Event().wait()


if __name__ == "__main__":
    logging.basicConfig()
    asyncio.run(serve(sys.argv[1], int(sys.argv[2])))
