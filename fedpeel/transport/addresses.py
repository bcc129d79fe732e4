"""Reading the address at which a site finds its server."""

from urllib.parse import urlsplit

from fedpeel.errors import InputError

PROXY_PORT = 8443


def with_port(server: str) -> str:
    """Return `server` as HOST:PORT, with the proxy's port if it names none."""
    try:
        address = urlsplit(f"//{server.strip()}")
        if address.hostname and address.netloc == server.strip() and "@" not in server:
            return address.netloc if address.port else f"{address.netloc.rstrip(':')}:{PROXY_PORT}"
    except ValueError:
        pass
    raise InputError(
        f"`{server}` is not an address. Write HOST or HOST:PORT, without https://.",
        code="federation.bad-address",
    )


def host_of(server: str) -> str:
    return str(urlsplit(f"//{server}").hostname)
