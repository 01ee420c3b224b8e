"""URLs without their secrets, for logs, records and the page."""

import hashlib
import re

# This matches up to the last @, because people type passwords that contain @, / and spaces, and omit the scheme.
CREDENTIALS = re.compile(r"(?<=://).*@|^[^/\s]*:(?!//).*@", re.DOTALL)
PARAMETER = re.compile(
    r"""\b((?:[\w-]*(?:pass(?:wd|word|phrase|code)|token|secret|key|pwd|signature|credential)"""
    r"""|pass|loginpas|pw|psw|auth|sig|jwt)=)("[^"]*"|'[^']*'|[^&\s]*)""",
    re.IGNORECASE,
)
CAMERA_WITH_RATE = re.compile(r"(csi:)?\d+(:\d+x\d+)?@[\d.]{1,6}", re.IGNORECASE)  # looks like a login, but is none


def redact(text: str) -> str:
    """Replace logins, and the values of parameters such as `password` and `token`, with ***."""
    return text if CAMERA_WITH_RATE.fullmatch(text) else CREDENTIALS.sub("***@", PARAMETER.sub(_hide, text))


def fingerprint(text: str) -> str:
    """Return the redacted text, followed by a hash of the full text if anything was hidden.

    The result is stored and sent, so the hash is a salted password hash, which makes guessing the secret slow.
    """
    if (redacted := redact(text)) == text:
        return text
    secret, salt = (part.encode(errors="backslashreplace") for part in (text, f"edge-cil {redacted}"))
    return f"{redacted}#{hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=5, dklen=6).hex()}"


def is_fingerprint(text: str) -> bool:
    return bool(re.search(r"#[0-9a-f]{12}$", text))


def _hide(parameter: re.Match[str]) -> str:
    # The match may be part of a password. If it includes the @ that ends the login, CREDENTIALS must still find that.
    return parameter[1] + ("***@***" if "@" in parameter[2] else "***")
