"""What happens to an update between a client's training and the server's rule."""
