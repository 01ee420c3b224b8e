"""The HTTP API, the web page, metrics and MQTT."""
