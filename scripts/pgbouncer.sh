#!/bin/sh
# PgBouncer for a farm's workers, on a private network: it does not use TLS.
set -eu
if [ $# != 4 ] || [ -z "${POSTGRES_PASSWORD:-}" ]; then
    echo "usage: [POSTGRES_USER=farm] POSTGRES_PASSWORD=... pgbouncer.sh ADDRESS PORT POSTGRES_HOST POSTGRES_PORT" >&2
    exit 2
fi
PATH=$PATH:/usr/sbin
cd "$(mktemp -d)"
trap 'rm -r "$PWD"' EXIT
printf '"%s" "%s"\n' "${POSTGRES_USER:-farm}" "$POSTGRES_PASSWORD" >users
cat >pgbouncer.ini <<EOF
[databases]
* = host=$3 port=$4

[pgbouncer]
listen_addr = $1
listen_port = $2
unix_socket_dir =
auth_type = scram-sha-256
auth_file = users
pool_mode = transaction
default_pool_size = 20
max_client_conn = 2000
; The defaults would keep workers waiting for 15 s after PostgreSQL restarts.
server_login_retry = 1
server_connect_timeout = 5
log_connections = 0
log_disconnections = 0
EOF
pgbouncer pgbouncer.ini &
trap "kill $!; exit" INT TERM
wait $!
