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
# A part of a URL's path that is 16 or more mixed letters and digits. Its start stays, to tell cameras apart.
PATH_TOKEN = re.compile(r"(?<=[^/]/)(?=[a-z]*\d)(?=\d*[a-z])([a-z\d]{3})[a-z\d]{13,}(?=[/?#\s]|$)", re.IGNORECASE)
LOGIN_PASSWORD = re.compile(r"(://[^:/@]*):.*@", re.DOTALL)
PASSWORD_NAME = re.compile(r"pass|pw|psw|loginpas", re.IGNORECASE)
CAMERA_WITH_RATE = re.compile(r"(csi:)?\d+(:\d+x\d+)?@[\d.]{1,6}", re.IGNORECASE)  # looks like a login, but is none


def redact(text: str) -> str:
    """Replace logins, tokens in a URL's path, and the values of parameters such as `password`, with ***."""
    start, scheme_end, rest = _without_logins(text).partition("://")
    return start + scheme_end + PATH_TOKEN.sub(r"\1***", rest)


def fingerprint(text: str) -> str:
    """Return the text without logins and secret parameters, followed by a hash of the full text if it had any.

    The result is stored and sent, so the hash is a salted password hash, which makes guessing the secret slow.
    """
    if (redacted := _without_logins(text)) == text:
        return text
    secret, salt = (part.encode(errors="backslashreplace") for part in (text, f"edge-cil {redacted}"))
    return f"{redacted}#{hashlib.scrypt(secret, salt=salt, n=2**14, r=8, p=5, dklen=6).hex()}"


def identity_of(text: str) -> str:
    """Return a fingerprint that outlasts a new password. User names and tokens stay, as they may select a camera."""
    text = LOGIN_PASSWORD.sub(r"\1:@", text)
    return fingerprint(PARAMETER.sub(lambda one: one[1] if PASSWORD_NAME.search(one[1]) else one[0], text))


def is_fingerprint(text: str) -> bool:
    return bool(re.search(r"#[0-9a-f]{12}$", text))


def _without_logins(text: str) -> str:
    """What cameras have stored depends on this, through `fingerprint`."""
    return text if CAMERA_WITH_RATE.fullmatch(text) else CREDENTIALS.sub("***@", PARAMETER.sub(_hide, text))


def _hide(parameter: re.Match[str]) -> str:
    # The match may be part of a password. If it includes the @ that ends the login, CREDENTIALS must still find that.
    return parameter[1] + ("***@***" if "@" in parameter[2] else "***")
