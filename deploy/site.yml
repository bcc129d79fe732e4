# One site, on a machine of its own: docs/deployment.md.
#
#   KEYS=/srv/north DATA=/srv/images docker compose -f deploy/site.yml up --build --detach
#
# It runs the fedpeel in its image, and only the further code that $KEYS/policy.toml approves.
name: fedpeel-site

services:
  site:
    image: fedpeel-node
    pull_policy: never
    build:
      context: ..
      target: node
      args: { UID: "${FEDPEEL_UID:-1000}" }
    restart: unless-stopped
    init: true
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    volumes:
      - state:/state
      # Compose takes a relative path from deploy/. It must not make an empty folder there.
      - type: bind
        source: ${DATA:?the absolute path of its data}
        target: /data
        read_only: true
        bind: { create_host_path: false }
      - type: bind
        source: ${KEYS:?the absolute path of the site's folder}
        target: /keys
        read_only: true
        bind: { create_host_path: false }
    working_dir: /keys
    environment:
      FEDPEEL_SITE_DATA: /data
      FEDPEEL_SITE_STATE: /state
      # Each of these overrules $KEYS/site.toml.
      FEDPEEL_SITE_NAME: ${SITE:-}
      FEDPEEL_SITE_SERVER: ${SERVER:-}
      FEDPEEL_SITE_ANALYSIS: ${ANALYSIS:-}
    command: [fedpeel, site, start]
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:9094/health"]
      interval: 10s
      start_period: 60s

volumes:
  state:
