"""Labels, items and totals over MQTT, with Home Assistant's discovery."""
