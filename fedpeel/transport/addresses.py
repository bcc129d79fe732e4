"""Where a site finds its server."""

from urllib.parse import urlsplit

PROXY_PORT = 8443


def with_port(server: str) -> str:
    """HOST:PORT from that or from HOST. A ValueError says what is wrong with anything else."""
    try:
        address = urlsplit(f"//{server.strip()}")
        if address.hostname and address.netloc == server.strip() and "@" not in server:
            return address.netloc if address.port else f"{address.netloc.rstrip(':')}:{PROXY_PORT}"
    except ValueError:
        pass
    raise ValueError(f"`{server}` is no address. Write HOST or HOST:PORT, without https://.")


def host_of(server: str) -> str:
    return str(urlsplit(f"//{server}").hostname)
