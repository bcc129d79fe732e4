"""A site's own program: it stands between the server and the data, and keeps the record."""
