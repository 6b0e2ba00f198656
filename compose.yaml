# A whole farm on one machine. See docs/guides/deployment.md.
name: kernel-farm

x-health: &health
  interval: 5s
  timeout: 5s
  start_period: 30s

x-farm: &farm
  build: .
  init: true
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  environment: &environment
    FARM_DATABASE_URL: postgresql://farm:${POSTGRES_PASSWORD:?put a random hexadecimal string in .env}@postgres:5432/farm
    FARM_BROKER_URL: redis://:${REDIS_PASSWORD:?put a random hexadecimal string in .env}@redis:6379/0
    FARM_CACHE_SIZE: ${FARM_CACHE_SIZE:-}
  depends_on: &dependencies
    migrate: {condition: service_completed_successfully}
    redis: {condition: service_healthy}
  # A scheduler or a worker is healthy while it renews a lease in its container's name.
  healthcheck:
    <<: *health
    interval: 15s
    test:
      - CMD
      - python
      - -c
      - |
        import os, psycopg, sys
        sys.excepthook = lambda kind, *_: print(kind.__name__)  # its message may quote the password
        alive = "SELECT 1 FROM workers WHERE starts_with(id, %s) AND lease_until > extract(epoch FROM now())"
        with psycopg.connect(os.environ["FARM_DATABASE_URL"]) as db:
            sys.exit(not db.execute(alive, [os.uname().nodename]).fetchone())

# However many workers there are, they share PgBouncer's few connections to PostgreSQL.
x-worker: &worker
  <<: *farm
  environment:
    <<: *environment
    FARM_DATABASE_URL: postgresql://farm:${POSTGRES_PASSWORD:?put a random hexadecimal string in .env}@pgbouncer:6432/farm
  depends_on:
    <<: *dependencies
    pgbouncer: {condition: service_healthy}

services:
  postgres:
    image: postgres:15-trixie  # another Debian would sort text differently, which corrupts the indexes
    restart: unless-stopped
    shm_size: 256mb
    environment:
      POSTGRES_USER: farm
      POSTGRES_DB: farm
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put a random hexadecimal string in .env}
    volumes: ["database:/var/lib/postgresql/data"]
    healthcheck:
      <<: *health
      # Over TCP, since the image's set-up runs a temporary server on the Unix socket.
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, farm]

  pgbouncer:
    build: {context: ., target: pgbouncer}
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    command: [sh, scripts/pgbouncer.sh, 0.0.0.0, "6432", postgres, "5432"]
    ulimits: {nofile: 8192}
    environment:
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?put a random hexadecimal string in .env}
    depends_on:
      postgres: {condition: service_healthy}
    healthcheck:
      <<: *health
      test: [CMD, bash, -c, ": </dev/tcp/127.0.0.1/6432"]

  # Saves nothing: the scheduler sends again whatever is lost.
  redis:
    image: redis:7
    restart: unless-stopped
    command: [redis-server, --save, "", --requirepass, "${REDIS_PASSWORD:?put a random hexadecimal string in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?put a random hexadecimal string in .env}
    healthcheck:
      <<: *health
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  migrate:
    <<: *farm
    command: [farm, db, upgrade]
    restart: "no"
    healthcheck: {disable: true}
    depends_on:
      postgres: {condition: service_healthy}

  service:
    <<: *farm
    command: [farm, serve, --host, 0.0.0.0, --port, "8750"]
    ports: ["${FARM_PUBLISH:-127.0.0.1:8750}:8750"]
    depends_on:
      migrate: {condition: service_completed_successfully}
    healthcheck:
      <<: *health
      # It ignores the proxy settings that Docker injects.
      test: [CMD, python, -c, "import httpx; httpx.get('http://127.0.0.1:8750/v1/ready', trust_env=False, verify=False).raise_for_status()"]

  scheduler:
    <<: *farm
    command: [farm, scheduler]

  # A replica runs one job at a time, so --scale sets how many cores a pool takes.
  generate:
    <<: *worker
    command: [farm, worker, --concurrency, "1", --kind, generate]
    stop_grace_period: 6m  # a job may take five minutes

  build:
    <<: *worker
    command: [farm, worker, --concurrency, "1", --kind, build, --kind, verify]
    stop_grace_period: 6m

  # Only with --profile gpu. It needs an NVIDIA driver and the NVIDIA Container Toolkit on the host.
  gpu:
    <<: *worker
    profiles: [gpu]
    build: {context: ., args: {EXTRAS: "server,cuda"}}
    command: [farm, worker, --concurrency, "1", --kind, verify]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu, compute, utility]}]
    stop_grace_period: 6m

  # Tunes for this machine's CPU model. See docs/guides/tuning.md.
  tune:
    <<: *worker
    command: [farm, worker, --tune]
    volumes: ["tuning:/tmp"]  # holds the lock by which replicas on one machine take turns
    cpu_shares: 128  # builds come first
    stop_grace_period: 2m  # a search pauses each minute

volumes:
  tuning:
  database:
