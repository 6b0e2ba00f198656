# For `promtool test rules`. Each farm is watched for half an hour, at a sample a minute.
rule_files: [../../examples/prometheus/rules.yml]
tests:
  - name: a busy farm
    interval: 1m
    input_series:
      - {series: 'up{job="farm"}', values: 1x30}
      - {series: farm_pending_entries, values: 5x30}
      - {series: farm_schedulers_without_broker, values: 0x30}
      - {series: 'farm_job_seconds_count{kind="build"}', values: 0+9x30}
      - {series: 'farm_job_retries_total{kind="build"}', values: 0+1x30}
      - {series: 'farm_pool_oldest_seconds{kind="build", queue="q"}', values: 20x30}
      - {series: 'farm_pool_queued{kind="build", queue="q"}', values: 30x30}
      - {series: 'farm_pool_running{kind="build", queue="q"}', values: 16x30}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 30m, exp_samples: []}
      - expr: kind:farm_workers:wanted
        eval_time: 30m
        exp_samples: [{labels: 'kind:farm_workers:wanted{kind="build"}', value: 3}]

  - name: a farm with every fault
    interval: 1m
    input_series:
      - {series: 'up{job="farm"}', values: 0x30}
      - {series: farm_pending_entries, values: 5x30}
      - {series: farm_schedulers_without_broker, values: 1x30}
      - {series: 'farm_job_seconds_count{kind="build"}', values: 7x30}
      - {series: 'farm_job_retries_total{kind="build"}', values: 0+9x30}
      - {series: 'farm_pool_oldest_seconds{kind="build", queue="q"}', values: 0+60x30}
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples:
          - {labels: '{alertname="FarmDown"}', value: 1}
          - {labels: '{alertname="FarmQueueStuck"}', value: 1}
          - {labels: '{alertname="FarmBrokerRefuses"}', value: 1}
          - {labels: '{alertname="FarmBatchesStalled"}', value: 1}
          - {labels: '{alertname="FarmJobsLost"}', value: 1}
