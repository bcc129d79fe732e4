"""A site's own program, which checks each request against its policy and logs each reply."""
