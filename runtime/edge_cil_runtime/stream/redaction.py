"""URLs without their secrets, for logs, records and the page."""

import re


def redact(text: str) -> str:
    text = re.sub(r"(?<=://)\S*@", "***@", text)
    return re.sub(
        r"(?i)\b((?:[\w-]*(?:password|passwd|token|secret)|pass|pwd|key|auth|user-pw)=)[^&\s]*", r"\1***", text
    )
