"""Feeding uvicorn's HTTP parser, with a bound on a request's head, and without ever switching protocols."""

import httptools
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol

from tensorops.schemas.codecs import JSON, joined
from tensorops.schemas.errors import LimitExceeded
from tensorops.schemas.limits import KIB

_LONGEST_HEAD = 64 * KIB
_LINGER = 2  # seconds. Closing a socket that has unread input resets it, and the peer may lose the reply.


class HeadTooLong(LimitExceeded):
    status = 431


class ParsingProtocol(HttpToolsProtocol):
    _since_progress = 0
    """Bytes since a head was completed or a piece of a body came. Trailers and chunks' extensions count too."""
    _is_refused = False

    def data_received(self, data: bytes) -> None:
        self._unset_keepalive_if_required()
        while data and not self._is_refused:
            self._since_progress += len(data)
            try:
                self.parser.feed_data(data)
            except httptools.HttpParserUpgrade as offer:
                # RFC 9110 lets a server ignore the offer, but the parser has skipped the body on account of it.
                data = (self._head_without_upgrade() if self._should_upgrade() else b"") + data[offer.args[0] :]
                self.restart_parser()
                continue
            except httptools.HttpParserError:
                if not self._is_refused:
                    self.logger.warning(reason := "Invalid HTTP request received.")
                    self.send_400_response(reason)
                return
            if self._since_progress > _LONGEST_HEAD:
                self._refuse_head()
            return

    def restart_parser(self) -> None:
        self.parser = httptools.HttpRequestParser(self)
        self.parser.set_dangerous_leniencies(lenient_data_after_close=True)

    def on_headers_complete(self) -> None:
        self._since_progress = 0
        if len(self.url) + sum([len(name) + len(value) + 4 for name, value in self.headers]) > _LONGEST_HEAD:
            self._refuse_head()
            raise httptools.HttpParserError  # which is how a callback stops the parser
        super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        self._since_progress = 0
        super().on_body(body)

    def _should_upgrade(self) -> bool:
        """If so, uvicorn's callbacks leave the request alone, and `data_received` parses it again."""
        return any(name == b"upgrade" for name, _ in self.headers)

    def _head_without_upgrade(self) -> bytes:
        start = b"%s %s HTTP/%s\r\n" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return start + as_lines([header for header in self.headers if header[0] != b"upgrade"]) + b"\r\n"

    def _refuse_head(self) -> None:
        self._is_refused = True
        self.logger.warning(reason := f"the request's line and headers have more than {_LONGEST_HEAD:,} bytes")
        if self.cycle and not self.cycle.response_complete:  # A reply now would be taken for that request's.
            self.transport.abort()
            return
        body = joined(JSON.encode(HeadTooLong(reason).to_problem()))
        headers = [
            *self.server_state.default_headers,
            (b"content-type", b"application/problem+json"),
            (b"content-length", b"%d" % len(body)),
            (b"connection", b"close"),
        ]
        self.transport.write(STATUS_LINE[HeadTooLong.status] + as_lines(headers) + b"\r\n" + body)
        if self.transport.can_write_eof():
            self.transport.write_eof()
        self.loop.call_later(_LINGER, self.transport.abort)


def as_lines(headers: list[tuple[bytes, bytes]]) -> bytes:
    return b"".join([b"%s: %s\r\n" % header for header in headers])
