"""URLs without their secrets, for logs, records and the page."""

import re

# Up to the last @, since people type passwords with @, / and spaces in them; and they forget the scheme.
CREDENTIALS = re.compile(r"(?<=://).*@|^[^/\s]*:(?!//).*@", re.DOTALL)
PARAMETER = re.compile(
    r"""\b((?:[\w-]*(?:password|passwd|passphrase|token|secret|key|pwd)|pass|auth|user-pw)=)("[^"]*"|'[^']*'|[^&\s]*)""",
    re.IGNORECASE,
)


def redact(text: str) -> str:
    return CREDENTIALS.sub("***@", PARAMETER.sub(_hide, text))


def _hide(parameter: re.Match[str]) -> str:
    # It may lie within a password, so the @ that ends one must stay to be found.
    return parameter[1] + ("***@***" if "@" in parameter[2] else "***")
