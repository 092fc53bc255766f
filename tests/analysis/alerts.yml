# For `promtool test rules`. Each application has a good three hours, and then a release.
rule_files: [../../prometheus/alerts.yml]
evaluation_interval: 5m
tests:
  - interval: 5m
    input_series:
      # Without a release label, the hit rate falls from 90% to 30%.
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="shop",kind="read"}', values: 0+900x36 32700+300x24}
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="shop",kind="written"}', values: 0+100x36 4300+700x24}
      - {series: 'keepwarm_requests_total{arm="keepwarm",app="shop"}', values: 0+50x61}
      - {series: 'keepwarm_cost_usd_total{arm="keepwarm",app="shop"}', values: 0+1x61}
      - {series: 'keepwarm_lost_usd_total{arm="keepwarm",app="shop",cause="system_changed"}', values: 0+0x36 0.5+0.5x24}
      # A small canary reads nothing, beside a release that stays healthy.
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="pay",release="1",kind="read"}', values: 0+9000x61}
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="pay",release="1",kind="written"}', values: 0+1000x61}
      - {series: 'keepwarm_requests_total{arm="keepwarm",app="pay",release="1"}', values: 0+500x61}
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="pay",release="2",kind="read"}', values: _x36 0+0x24}
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="pay",release="2",kind="written"}', values: _x36 0+200x24}
      - {series: 'keepwarm_requests_total{arm="keepwarm",app="pay",release="2"}', values: _x36 0+10x24}
      # A cold start that passes, and a fall on too few requests to mean anything.
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="cold",kind="read"}', values: 0+900x36 32400+900x24}
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="cold",kind="written"}', values: 0+100x36 4600+100x24}
      - {series: 'keepwarm_requests_total{arm="keepwarm",app="cold"}', values: 0+50x61}
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="quiet",kind="read"}', values: 0+900x36 32400+0x24}
      - {series: 'keepwarm_tokens_total{arm="keepwarm",app="quiet",kind="written"}', values: 0+100x36 4600+1000x24}
      - {series: 'keepwarm_requests_total{arm="keepwarm",app="quiet"}', values: 0+1x61}
      - {series: keepwarm_uncounted_requests, values: 0+0x36 20000+0x24}
      # Two replicas report one hold, which is approved an hour later.
      - {series: 'keepwarm_held_tools{instance="a"}', values: 0+0x36 1+0x11 0+0x12}
      - {series: 'keepwarm_held_tools{instance="b"}', values: 0+0x36 1+0x11 0+0x12}
    alert_rule_test:
      - {eval_time: 3h, alertname: KeepwarmToolIsHeld, exp_alerts: []}
      - eval_time: 3h10m
        alertname: KeepwarmToolIsHeld
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: "Tool versions that wait for approval: 1. Agents go on without them."
              action: Approve or reject each on the dashboard's Tools page, or run keepwarm tools list.
      - {eval_time: 4h30m, alertname: KeepwarmToolIsHeld, exp_alerts: []}
      - {eval_time: 3h, alertname: KeepwarmHitRateDropped, exp_alerts: []}
      - {eval_time: 3h, alertname: KeepwarmMissesAreCostly, exp_alerts: []}
      - {eval_time: 3h15m, alertname: KeepwarmHitRateDropped, exp_alerts: []}
      - eval_time: 3h30m
        alertname: KeepwarmHitRateDropped
        exp_alerts:
          - exp_labels: {app: shop, severity: warning}
            exp_annotations:
              summary: Only 30% of input is read from the cache, well under the day before.
              action: &action If a release has just gone out, it has probably changed the prompt. Run keepwarm explain.
          - exp_labels: {app: pay, release: "2", severity: warning}
            exp_annotations:
              summary: Only 0% of input is read from the cache, well under the day before.
              action: *action
      - eval_time: 4h30m
        alertname: KeepwarmMissesAreCostly
        exp_alerts:
          - exp_labels: {app: shop, cause: system_changed, severity: warning}
            exp_annotations:
              summary: Misses with the cause system_changed are 50% of the bill.
              action: Run keepwarm advise.
      - eval_time: 4h
        alertname: KeepwarmTotalsAreBehind
        exp_alerts:
          - exp_labels: {severity: warning}
            exp_annotations:
              summary: Requests are not being added to the totals, so the other alerts cannot see them.
              action: See the gateway's log.
