"""Who may reach a server over HTTP."""

import hmac
import ipaddress
import re
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias

from mcp.server.auth.provider import AccessToken, TokenVerifier
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp

Auth: TypeAlias = TokenVerifier | Literal["upstream"] | None

_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_MIN_SECRET = 16


class SharedToken:
    """Admits the clients that send one secret as their bearer token. They are one tenant."""

    def __init__(self, secret: str) -> None:
        if len(secret) < _MIN_SECRET or not all("!" <= letter <= "~" for letter in secret):
            raise ValueError(
                f"The token must be {_MIN_SECRET} or more ASCII characters, without spaces."
            )
        self._secret = secret.encode()

    async def verify_token(self, token: str) -> AccessToken | None:
        if hmac.compare_digest(token.encode(), self._secret):
            return AccessToken(token=token, client_id="shared-token", scopes=[])
        return None


class Access:
    def __init__(
        self, auth: Auth, oauth: AuthSettings | None, hosts: Sequence[str], origins: Sequence[str]
    ) -> None:
        self._verifier = None if auth is None or isinstance(auth, str) else auth
        if auth not in (None, "upstream") and not hasattr(auth, "verify_token"):
            raise TypeError("auth must be a TokenVerifier, such as SharedToken(...), or 'upstream'")
        if oauth is not None and self._verifier is None:
            raise ValueError("oauth= checks no token by itself. Pass a TokenVerifier as auth=.")
        if isinstance(hosts, str) or isinstance(origins, str):
            raise TypeError("allowed_hosts and allowed_origins are lists of strings")
        self.is_open = auth is None
        if self.is_open and hosts:
            raise ValueError("Answering to other host names needs auth=, or --token-env.")
        self._oauth = oauth
        self._hosts = hosts
        local = [f"{scheme}://{host}" for scheme in ("http", "https") for host in _LOOPBACK]
        self._origins = [*_on_any_port(local), *origins]

    def check_address(self, host: str) -> None:
        if self.is_open and host != "localhost" and is_loopback(host) is not True:
            raise ValueError(
                f"Refusing to listen on {host!r} without authentication, because anyone who can "
                "reach it could run the tools. Set auth=, or --token-env."
            )

    def sdk_options(self, own_hosts: Sequence[str]) -> dict[str, Any]:
        """Give the arguments for the SDK's app, whose host and origin checks are always on."""
        security = TransportSecuritySettings(
            allowed_hosts=_on_any_port([*_LOOPBACK, *own_hosts, *self._hosts]),
            allowed_origins=self._origins,
        )
        settings = self._oauth
        if settings is None and self._verifier is not None:
            # The SDK reads no token without settings. With no resource URL, it publishes none.
            settings = AuthSettings.model_validate(
                {"issuer_url": "http://localhost", "resource_server_url": None}
            )
        return {"transport_security": security, "auth": settings, "token_verifier": self._verifier}

    def with_cors(self, app: ASGIApp) -> ASGIApp:
        """Let a browser use the app from the origins that the SDK admits."""
        return CORSMiddleware(
            app,
            allow_origin_regex="(?i)" + "|".join(map(_origin_pattern, self._origins)),
            allow_methods=["GET", "POST", "DELETE"],
            allow_headers=["*"],
            expose_headers=["Mcp-Session-Id", "WWW-Authenticate"],
        )


def _origin_pattern(origin: str) -> str:
    if origin.endswith(":*"):
        return re.escape(origin[:-1]) + "[0-9]+"
    if origin.endswith("://*") and origin.lower() not in ("http://*", "https://*"):
        return re.escape(origin[:-1]) + ".*"
    return re.escape(origin)


def is_loopback(host: str) -> bool | None:
    """None if it is not an IP address. A name is never looked up, as its address can change."""
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return None
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


def _on_any_port(names: list[str]) -> list[str]:
    return [*names, *(f"{name}:*" for name in names)]
