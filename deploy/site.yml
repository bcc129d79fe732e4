# One site, on a machine of its own: docs/deployment.md.
#
#   SITE=north SERVER=fl.example.org DATA=/srv/images KEYS=/srv/north \
#     docker compose -f deploy/site.yml up --build --detach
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
    volumes: ["state:/state", "${DATA:?the folder of its data}:/data:ro", "${KEYS:?the folder that enrol made}:/keys:ro"]
    command:
      - flower-supernode
      - --superlink=${SERVER:?the name of the server}:8443
      - --root-certificates=/keys/ca.crt
      - --auth-supernode-private-key=/keys/site.key
      - --host=127.0.0.1
      - --node-config=name='${SITE:?its name}' data='/data' state='/state/runs' analysis=${ANALYSIS:-true}
    healthcheck:
      test: [CMD, curl, -fsS, "http://127.0.0.1:9094/health"]
      interval: 10s
      start_period: 60s

volumes:
  state:
