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
    register: { condition: service_completed_successfully }
  working_dir: /keys
  environment:
    FEDPEEL_SITE_SERVER: proxy:8443
    FEDPEEL_SITE_DATA: /data
    FEDPEEL_SITE_STATE: /state
    OMP_WAIT_POLICY: passive  # these sites share their cores, and a thread that spins holds up the others
  command: [fedpeel, site, start]
  healthcheck:
    <<: *health
    test: [CMD, curl, -fsS, "http://127.0.0.1:9094/health"]

# A tool depends on no service, or each use of it would run `prepare` again.
x-tool: &tool
  <<: *image
  profiles: [tools]
  networks: [server]
  volumes: ["./federation:/federation"]

services:
  # The only step that runs as root, since root owns any folder that Docker creates on the host.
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
        fedpeel enrol /federation hosts=proxy ${FEDPEEL_HOST:+server=$FEDPEEL_HOST}
        python /source/deploy/demo_sites.py /federation chalk ink photo
        mkdir -p /federation/runs
        chown -R ${FEDPEEL_UID:-1000} /federation
        chmod o= /federation

  # Its port 8000 obeys whoever reaches it. So it listens on the proxy's loopback interface, which
  # neither another container nor a user of this machine can reach.
  superlink:
    <<: *image
    network_mode: service:proxy
    restart: unless-stopped
    init: true
    depends_on:
      proxy: { condition: service_healthy, restart: true }
    volumes:
      - superlink:/state
      - ./federation/server:/keys:ro
      - ./federation/runs:/work/runs
    command:
      - flower-superlink
      - --host=127.0.0.1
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
      prepare: { condition: service_completed_successfully }
    volumes:
      - ./federation/server:/keys:ro
      - ./deploy/nginx.conf:/config/nginx.conf:ro
    command: [nginx, -e, stderr, -c, /config/nginx.conf]
    healthcheck:
      <<: *health
      test: [CMD, curl, -fsS, --cacert, /keys/ca.crt, "https://127.0.0.1:8443/health"]

  # Tells the SuperLink of every site in federation/sites, and of those that are revoked.
  register:
    <<: *image
    networks: [server]
    depends_on:
      superlink: { condition: service_healthy }
    volumes: ["./federation:/federation"]
    command: [fedpeel, enrol, /federation, "superlink=proxy:8443", all=true]

  chalk:
    <<: *site
    volumes: ["chalk:/state", "./federation/data/chalk:/data:ro", "./federation/sites/chalk:/keys:ro"]

  ink:
    <<: *site
    volumes: ["ink:/state", "./federation/data/ink:/data:ro", "./federation/sites/ink:/keys:ro"]

  photo:
    <<: *site
    volumes: ["photo:/state", "./federation/data/photo:/data:ro", "./federation/sites/photo:/keys:ro"]

  # docker compose run --rm enrol sites=NAME
  enrol:
    <<: *tool
    entrypoint: [fedpeel, enrol, /federation, "superlink=proxy:8443"]
    command: [all=true]

  # docker compose run --rm revoke sites=NAME
  revoke:
    <<: *tool
    entrypoint: [fedpeel, revoke, /federation]

  status:
    <<: *tool
    entrypoint: [fedpeel, status, /federation]

  # docker compose run --rm submit strategy=fedbn rounds=10
  submit:
    <<: *tool
    working_dir: /app
    volumes:
      - ./federation/operator:/federation/operator:ro
      - ./federation/runs:/federation/runs:ro
      - ${FEDPEEL_APP:-.}:/app:ro
    entrypoint: [fedpeel, submit, /federation]
    command: [clients=3, rounds=3]

networks:
  server:
  sites:
    internal: true

volumes:
  superlink:
  chalk:
  ink:
  photo:
