FROM python:3.11-slim AS install
RUN python -m venv /opt/farm
# The whole context at once: farm/ holds links to its sibling folders, which the wheel turns into files.
COPY . /source
ARG EXTRAS=server
RUN /opt/farm/bin/pip install --no-cache-dir "/source[$EXTRAS]"

FROM debian:trixie-slim AS pgbouncer
RUN apt-get update && apt-get install -y --no-install-recommends pgbouncer && rm -r /var/lib/apt/lists
COPY scripts/pgbouncer.sh /scripts/
USER nobody

FROM python:3.11-slim
RUN useradd --create-home --uid 10001 farm
COPY --from=install /opt/farm /opt/farm
ENV PATH=/opt/farm/bin:$PATH
USER 10001
WORKDIR /home/farm
EXPOSE 8750
CMD ["farm", "--help"]
