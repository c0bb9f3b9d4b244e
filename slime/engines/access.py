"""Access control for both engines: which requests they reject before they read the body."""

import hmac
import re
from collections.abc import Mapping

LARGEST_BODY = 64 << 20
# All others need the key, so a route that a release of SGLang adds, or forgets to protect, is closed.
_OPEN_ROUTES = re.compile(
    r"/(generate|health|health_generate|metrics/?|get_load|(get_)?(model|server)_info"
    r"|v1/(completions|chat/completions|models|loads|tokenize|detokenize))"
)


def rejection(path: str, headers: Mapping[str, str], admin_key: str | None) -> tuple[int, str] | None:
    """Return the HTTP status and reason for a rejected request. Without `admin_key`, admin routes are closed."""
    given = headers.get("authorization", "").encode(errors="replace")
    if not (_OPEN_ROUTES.fullmatch(path) or (admin_key and hmac.compare_digest(given, f"Bearer {admin_key}".encode()))):
        return 401, "Unauthorized: send the engine's admin key as a Bearer token."
    if "transfer-encoding" in headers:
        return 411, "A request must state its Content-Length."
    if int(headers.get("content-length", 0)) > LARGEST_BODY:
        return 413, f"A request may have at most {LARGEST_BODY >> 20} MiB."
    return None
