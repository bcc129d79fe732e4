"""The round. The server's side and the client's side meet only in messages."""
