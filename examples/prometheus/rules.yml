# Every replica of the service reports the whole farm, so these take `max` over instances, and never `sum`.
# A worker serves several queues, so never sum farm_pool_workers over them. A job is in only one queue.
groups:
  - name: kernel-farm
    rules:
      - alert: FarmDown
        expr: absent(up{job="farm"} == 1)
        for: 2m
        labels:
          severity: page
        annotations:
          summary: No replica of the service answers with metrics.
          description: The service or PostgreSQL is down, or the token of the scrape was revoked.

      - alert: FarmQueueStuck
        expr: max by (kind, queue) (farm_pool_oldest_seconds{kind!="tune"}) > 300
        for: 2m
        labels:
          severity: page
        annotations:
          summary: "Work has waited {{ $value | humanizeDuration }} in {{ $labels.queue }}."
          description: If farm_pool_workers is 0 for this queue, start its pool. Otherwise, add to it.

      - alert: FarmBrokerRefuses
        expr: max(farm_schedulers_without_broker) > 0
        for: 1m
        labels:
          severity: page
        annotations:
          summary: A scheduler cannot send jobs to the workers.
          description: Redis is down, or FARM_BROKER_URL is wrong. `farm status` gives the error.

      - alert: FarmBatchesStalled
        expr: >-
          max(min_over_time(farm_pending_entries[15m])) > 0 and max(changes(farm_pending_entries[15m])) == 0
          and sum(increase(farm_job_seconds_count[15m])) == 0
        for: 5m
        labels:
          severity: page
        annotations:
          summary: Batches are waiting, and no entry or job has ended for 15 minutes.
          description: "`farm status` says what each batch waits for."

      - alert: FarmJobsLost
        expr: max by (kind) (increase(farm_job_retries_total[15m])) > 32
        for: 5m
        labels:
          severity: ticket
        annotations:
          summary: "Workers keep dying or hanging with {{ $labels.kind }} jobs in hand."
          description: Look in the logs for "lost their worker", and check the workers' memory limits.

      - record: kind:farm_workers:wanted
        expr: >-
          ceil(sum by (kind) (max by (kind, queue) (
            farm_pool_queued{kind=~"generate|build|verify"} + farm_pool_running
          )) / 16)
