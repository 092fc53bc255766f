# Alert rules for keepwarm's /metrics. docs/monitoring.md describes them.
# Replicas that share a store report the same counters. That cancels out of a ratio, but multiplies the least traffic.
groups:
  - name: keepwarm
    rules:
      - record: app_release:keepwarm_read_tokens:rate15m
        expr: sum by (app, release) (rate(keepwarm_tokens_total{arm!="holdout", kind="read"}[15m]))
      - record: app_release:keepwarm_input_tokens:rate15m
        expr: sum by (app, release) (rate(keepwarm_tokens_total{arm!="holdout", kind!="output"}[15m]))
      - record: app_release:keepwarm_requests:increase15m
        expr: sum by (app, release) (increase(keepwarm_requests_total{arm!="holdout"}[15m]))
      - record: app:keepwarm_hit_rate:day_before
        expr: |
          sum by (app) (increase(keepwarm_tokens_total{arm!="holdout", kind="read"}[1d] offset 1h))
            / sum by (app) (increase(keepwarm_tokens_total{arm!="holdout", kind!="output"}[1d] offset 1h))

      # Each release is judged alone, so a canary cannot hide among the rest. It waits out a release's cold start.
      - alert: KeepwarmHitRateDropped
        expr: |
          (app_release:keepwarm_read_tokens:rate15m / app_release:keepwarm_input_tokens:rate15m
            < on (app) group_left () (app:keepwarm_hit_rate:day_before - 0.15))
          and app_release:keepwarm_requests:increase15m >= 20
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Only {{ $value | humanizePercentage }} of input is read from the cache, well under the day before.
          action: If a release has just gone out, it has probably changed the prompt. Run keepwarm explain.

      - alert: KeepwarmMissesAreCostly
        expr: |
          sum by (app, cause) (increase(keepwarm_lost_usd_total{arm!="holdout"}[1h]))
            / on (app) group_left () (sum by (app) (increase(keepwarm_cost_usd_total{arm!="holdout"}[1h])) > 1) > 0.25
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Misses with the cause {{ $labels.cause }} are {{ $value | humanizePercentage }} of the bill.
          action: Run keepwarm advise.

      - alert: KeepwarmTotalsAreBehind
        expr: max(keepwarm_uncounted_requests) > 10000
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: Requests are not being added to the totals, so the other alerts cannot see them.
          action: See the gateway's log.

      - alert: KeepwarmToolIsHeld
        expr: max(keepwarm_held_tools) > 0
        labels:
          severity: warning
        annotations:
          summary: "Tool versions that wait for approval: {{ $value }}. Agents go on without them."
          action: Approve or reject each on the dashboard's Tools page, or run keepwarm tools list.
