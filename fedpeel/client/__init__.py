"""The client's half: a request in, a reply out."""
