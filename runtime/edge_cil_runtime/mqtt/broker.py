"""An MQTT broker, as its URL describes it."""

import re
import ssl
from dataclasses import dataclass, field
from urllib.parse import unquote

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion

from edge_cil_runtime.errors import EdgeCilError
from edge_cil_runtime.sources.redaction import redact

# Not urlsplit: people type passwords with / ? # and @ in them, and its errors would quote a part.
URL = re.compile(
    r"(?P<scheme>mqtts?)://(?:(?P<user>[^:]*)(?::(?P<password>.*))?@)?"
    r"(?P<host>\[[0-9a-f:]+\]|[\w-]{1,63}(?:\.[\w-]{1,63})*)(?::(?P<port>\d{1,5}))?(?:/(?P<topic>.*))?",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Broker:
    host: str
    port: int
    tls: bool
    topic: str
    user: str
    password: str = field(repr=False)

    @classmethod
    def of(cls, url: str) -> "Broker":
        match = URL.fullmatch(url) if url.isprintable() else None
        if not match or not 0 < int(match["port"] or 1) < 2**16:
            raise EdgeCilError(f"{redact(url)!r} is not mqtt[s]://[USER:PASSWORD@]HOST[:PORT][/TOPIC]")
        topic, user, password = (unquote(match[name] or "") for name in ("topic", "user", "password"))
        if re.search(r"[+#?]|^\$", topic) or not topic.isprintable() or len(topic) > 200:
            raise EdgeCilError(f"the topic in {redact(url)!r} must be short, with no + # ? or leading $")
        tls = match["scheme"].lower() == "mqtts"
        port = int(match["port"] or (8883 if tls else 1883))
        return cls(match["host"].strip("[]"), port, tls, topic.strip("/"), user, password)

    @property
    def name(self) -> str:
        return f"MQTT broker {self.host}:{self.port}"

    def client(self, identity: str, ca_file: str | None) -> Client:
        """Return a client with this login and TLS, which is not connected yet."""
        client = Client(CallbackAPIVersion.VERSION2, identity)
        if self.user:
            client.username_pw_set(self.user, self.password or None)
        if self.tls:
            try:
                client.tls_set_context(ssl.create_default_context(cafile=ca_file))
            except OSError as error:
                raise EdgeCilError(f"cannot read {ca_file} as a PEM certificate: {error.strerror}") from error
        elif ca_file:
            raise EdgeCilError("a certificate authority is of use only with an mqtts:// URL")
        return client
