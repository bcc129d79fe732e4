# A server and three sites: docs/deployment.md.
#
#   docker compose up --build --detach
#   docker compose run --rm submit
name: fedpeel

x-image: &image
  image: fedpeel-node
  pull_policy: never  # `prepare` builds it

x-health: &health { interval: 10s, timeout: 5s, retries: 6, start_period: 60s }

x-site: &site
  <<: *image
  networks: [sites]
  # After a crash, Flower refuses a node for up to a minute, so it has to keep trying.
  restart: unless-stopped
  init: true
  depends_on:
    proxy: { condition: service_healthy }
    enrol: { condition: service_completed_successfully }
  entrypoint:
    - flower-supernode
    - --superlink=proxy:8443
    - --root-certificates=/keys/ca.crt
    - --auth-supernode-private-key=/keys/site.key
    - --host=127.0.0.1
  healthcheck:
    <<: *health
    test: [CMD, curl, -fsS, "http://127.0.0.1:9094/health"]

services:
  # The only step that runs as root, since Docker makes a missing folder on the host root's.
  prepare:
    <<: *image
    build: &build
      context: .
      target: node
      args: { UID: "${FEDPEEL_UID:-1000}" }
    user: root
    network_mode: none
    volumes: ["./federation:/federation"]
    command:
      - sh
      - -ec
      - |
        fedpeel enrol /federation "sites=[chalk,ink,photo]" "hosts=[superlink,proxy,${FEDPEEL_HOST:-localhost}]"
        python /source/deploy/demo_sites.py /federation/data chalk ink photo
        mkdir -p /federation/runs /federation/operator
        chown -R ${FEDPEEL_UID:-1000} /federation

  superlink:
    <<: *image
    networks: [server]
    # Whoever reaches this port can run code at every site. Never publish it beyond the loopback.
    ports: ["127.0.0.1:8000:8000"]
    restart: unless-stopped
    init: true
    depends_on:
      prepare: { condition: service_completed_successfully }
    volumes:
      - superlink:/state
      - ./federation/server:/keys:ro
      - ./federation/runs:/work/runs
    command:
      - flower-superlink
      - --host=0.0.0.0
      - --database=/state/superlink.db
      - --ssl-ca-certfile=/keys/ca.crt
      - --ssl-certfile=/keys/server.crt
      - --ssl-keyfile=/keys/server.key
      - --enable-supernode-auth
      - --disable-runtime-dependency-installation
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --cacert, /keys/ca.crt, "https://127.0.0.1:8000/health"]

  proxy:
    image: fedpeel-proxy
    pull_policy: never
    build: { <<: *build, target: proxy }
    networks: [server, sites]
    ports: ["8443:8443"]
    restart: unless-stopped
    depends_on:
      superlink: { condition: service_healthy, restart: true }
    volumes:
      - ./federation/server:/keys:ro
      - ./deploy/nginx.conf:/config/nginx.conf:ro
    command: [nginx, -e, stderr, -c, /config/nginx.conf]
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --cacert, /keys/ca.crt, "https://127.0.0.1:8443/health"]

  # One more site: docker compose run --rm enrol sites=NAME
  enrol:
    <<: *image
    networks: [server]
    depends_on:
      superlink: { condition: service_healthy }
    volumes: ["./federation:/federation"]
    entrypoint: [fedpeel, enrol, /federation, "superlink=superlink:8000"]
    command: ["sites=[chalk,ink,photo]"]

  chalk:
    <<: *site
    command: ["--node-config=name='chalk' data='/data' state='/state/runs'"]
    volumes: ["chalk:/state", "./federation/data/chalk:/data:ro", "./federation/sites/chalk:/keys:ro"]

  ink:
    <<: *site
    command: ["--node-config=name='ink' data='/data' state='/state/runs'"]
    volumes: ["ink:/state", "./federation/data/ink:/data:ro", "./federation/sites/ink:/keys:ro"]

  photo:
    <<: *site
    command: ["--node-config=name='photo' data='/data' state='/state/runs'"]
    volumes: ["photo:/state", "./federation/data/photo:/data:ro", "./federation/sites/photo:/keys:ro"]

  # Your own settings: docker compose run --rm submit "clients=3 strategy='fedbn'"
  submit:
    <<: *image
    profiles: [tools]
    networks: [server]
    depends_on:
      superlink: { condition: service_healthy }
    environment: { FLWR_HOME: /federation/operator }
    volumes: ["./federation/operator:/federation/operator", "${FEDPEEL_APP:-.}:/app:ro"]
    entrypoint: [flwr, run, /app, --stream, --run-config]
    command: ["clients=3 rounds=3"]

networks:
  server:
  sites:
    internal: true

volumes:
  superlink:
  chalk:
  ink:
  photo:
