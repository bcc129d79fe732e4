"""The cure for a key that is registered without its site's name, whoever finds that."""

ENROL_AGAIN = (
    "Start the SuperLink with an empty database, and run `fedpeel enrol` again with all=true. With "
    "Compose: `docker compose down && docker volume rm fedpeel_superlink`, and then `up`."
)
