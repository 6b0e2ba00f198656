#!/bin/sh
# PgBouncer for a farm's workers, with the password in POSTGRES_PASSWORD:
#   pgbouncer.sh ADDRESS PORT POSTGRES_HOST POSTGRES_PORT
set -eu
cd "$(mktemp -d)"
printf '"farm" "%s"\n' "$POSTGRES_PASSWORD" >users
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
exec pgbouncer pgbouncer.ini
