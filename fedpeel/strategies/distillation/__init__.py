"""Methods that share knowledge through outputs or a second model."""
