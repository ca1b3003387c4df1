# promtool test rules prometheus/rules.test.yml
# Each alert is checked at a time when it must be quiet, and at one when it must fire.
rule_files: [sdstream.rules.yml]
tests:
  - interval: 1m
    input_series:
      - series: 'up{job="sdstream", instance="a"}'
        values: 1x9 0x20
    alert_rule_test:
      - {alertname: SdstreamDown, eval_time: 9m}
      - alertname: SdstreamDown
        eval_time: 13m
        exp_alerts:
          - exp_labels: {job: sdstream, instance: a, severity: critical}
            exp_annotations:
              summary: "The daemon at a does not answer."
  - interval: 1m
    input_series:
      - series: 'sdstream_errors_total{instance="a", code="disk_full"}'
        values: _x10 1x30
    alert_rule_test:
      - {alertname: SdstreamCannotStore, eval_time: 30m}
      - alertname: SdstreamCannotStore
        eval_time: 11m
        exp_alerts:
          - exp_labels: {instance: a, code: disk_full, severity: critical}
            exp_annotations:
              summary: "The daemon at a refuses writes. Is its disk full?"
  - interval: 1m
    input_series:
      - series: 'sdstream_requests_total{instance="a"}'
        values: 0+100x60
      - series: 'sdstream_errors_total{instance="a", code="bad_input"}'
        values: 0+1x29 30+10x30
    alert_rule_test:
      - {alertname: SdstreamRefusesRequests, eval_time: 29m}
      - alertname: SdstreamRefusesRequests
        eval_time: 55m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The daemon at a refuses over 5% of requests."
  - interval: 1m
    input_series:
      - series: 'sdstream_operation_latency_seconds_bucket{instance="a", op="predict", le="0.05"}'
        values: 0+100x29 3000+90x30
      - series: 'sdstream_operation_latency_seconds_bucket{instance="a", op="predict", le="0.1"}'
        values: 0+100x60
      - series: 'sdstream_operation_latency_seconds_bucket{instance="a", op="predict", le="+Inf"}'
        values: 0+100x60
    alert_rule_test:
      - {alertname: SdstreamSlowPredictions, eval_time: 29m}
      - alertname: SdstreamSlowPredictions
        eval_time: 55m
        exp_alerts:
          - exp_labels: {instance: a, op: predict, severity: warning}
            exp_annotations:
              summary: "One predict in a hundred takes over 50 ms at a."
  - interval: 1m
    input_series:
      - series: 'sdstream_stale_seconds{instance="a"}'
        values: 1x9 1+60x20
    alert_rule_test:
      - {alertname: SdstreamReplicaBehind, eval_time: 15m}
      - alertname: SdstreamReplicaBehind
        eval_time: 25m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: "The replica at a is over 5 minutes behind its writer."
  - interval: 1m
    input_series:
      - series: 'sdstream_model_damaged{model="m"}'
        values: 0x9 1x9
    alert_rule_test:
      - {alertname: SdstreamModelDamaged, eval_time: 9m}
      - alertname: SdstreamModelDamaged
        eval_time: 12m
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations:
              summary: "Model m cannot be used. See the daemon's log."
  - interval: 1m
    input_series:
      - series: 'sdstream_model_rows_skipped_total{model="m"}'
        values: 0x9 3x9
    alert_rule_test:
      - {alertname: SdstreamRowsSkipped, eval_time: 9m}
      - alertname: SdstreamRowsSkipped
        eval_time: 12m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: "Model m failed to learn stored rows. See the daemon's log."
  - interval: 1m
    input_series:
      - series: 'sdstream_model_alert{model="m", kind="shifted", feature="amount"}'
        values: 1x2 stale
      - series: 'sdstream_model_alert{model="m", kind="rescaled", feature="amount"}'
        values: _x3 1x9
      - series: 'sdstream_model_alert{model="m", kind="flagged"}'
        values: 1x9
    alert_rule_test:
      - {alertname: SdstreamFeatureBroken, eval_time: 4m}
      - alertname: SdstreamFeatureBroken
        eval_time: 6m
        exp_alerts:
          - exp_labels: {model: m, feature: amount, severity: warning}
            exp_annotations:
              summary: "Feature amount is unlike what model m learned."
  - interval: 1m
    input_series:
      - series: 'sdstream_model_alert{model="m", kind="flagged"}'
        values: 1x9
    alert_rule_test:
      - {alertname: SdstreamFlaggedShareJumped, eval_time: 4m}
      - alertname: SdstreamFlaggedShareJumped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {model: m, kind: flagged, severity: critical}
            exp_annotations:
              summary: "Model m flags a very different share of rows."
  - interval: 1m
    input_series:
      - series: 'sdstream_model_alert{model="m", kind="quality"}'
        values: 1x40
    alert_rule_test:
      - {alertname: SdstreamQualityFallen, eval_time: 29m}
      - alertname: SdstreamQualityFallen
        eval_time: 31m
        exp_alerts:
          - exp_labels: {model: m, kind: quality, severity: warning}
            exp_annotations:
              summary: "The recent scores of model m have fallen."
  - interval: 1m
    input_series:
      - series: 'sdstream_model_stalled{model="m"}'
        values: 0x9 1x70
    alert_rule_test:
      - {alertname: SdstreamLearningStalled, eval_time: 65m}
      - alertname: SdstreamLearningStalled
        eval_time: 75m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: "Model m holds labels and learns nothing. `sdstream status` says why."
  - interval: 1m
    input_series:
      - series: 'sdstream_model_paused{model="m"}'
        values: 1x1500
    alert_rule_test:
      - {alertname: SdstreamLeftPaused, eval_time: 23h}
      - alertname: SdstreamLeftPaused
        eval_time: 25h
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: "Model m has been paused for a day."
