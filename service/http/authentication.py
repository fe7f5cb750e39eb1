"""Authentication by API key. With no keys, anyone gets in but a web page from another origin."""

from tensorops.schemas.errors import Forbidden, Unauthorized
from tensorops.service.http.context import RequestContext
from tensorops.service.keys import Keys
from tensorops.service.page import SWAGGER_FILES
from tensorops.service.settings import Settings, is_loopback

_OPEN_PATHS = frozenset(
    {"/", "/healthz", "/readyz", "/metrics", "/docs", "/openapi.json", "/v2/health/live", "/v2/health/ready"}
    | {f"/docs/{name}" for name in SWAGGER_FILES}
)


class Authentication:
    def __init__(self, settings: Settings, keys: Keys) -> None:
        self._keys = keys
        self._is_loopback_only = not (settings.no_auth or settings.uds)
        self._known_host = b""

    def check(self, context: RequestContext, method: str, path: str) -> None:
        if not self._keys.are_needed:
            self._refuse_other_sites(context, method)
        elif path not in _OPEN_PATHS:
            self._require_key(context)

    def _require_key(self, context: RequestContext) -> None:
        scheme, _, key = context.headers.get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer":
            raise Unauthorized("this route needs a key; send the header Authorization: Bearer KEY")
        if not (caller := self._keys.find(key.strip())):
            raise Unauthorized("the key is not one of TENSOROPS_API_KEYS or of the keys file")
        context.caller = caller

    def _refuse_other_sites(self, context: RequestContext, method: str) -> None:
        headers = context.headers
        host = headers.get(b"host", b"")
        if self._is_loopback_only and host and host != self._known_host:
            name = host.decode("latin-1")
            # A page's own host name can be made to resolve to 127.0.0.1, but it still shows here.
            if not is_loopback(name if name.endswith("]") else name.rsplit(":", 1)[0]):
                raise Forbidden(
                    "with no keys, the service answers only to localhost or a loopback address; "
                    "behind a proxy, set TENSOROPS_API_KEYS or pass --no-auth"
                )
            self._known_host = host
        site, origin = headers.get(b"sec-fetch-site"), headers.get(b"origin")
        is_foreign = site not in (b"same-origin", b"none") if site else origin and origin.partition(b"://")[2] != host
        if is_foreign and (origin or method != "GET"):  # A link from another site may still be followed.
            raise Forbidden("with no keys, the service does not answer web pages from another origin")
