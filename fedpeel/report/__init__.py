"""The terminal output, pages and figures that users see, made from run folders alone."""
