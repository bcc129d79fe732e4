"""Methods that exchange class prototypes, or learn against class vectors."""
