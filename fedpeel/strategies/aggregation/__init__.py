"""Methods that change how the server combines weights."""
