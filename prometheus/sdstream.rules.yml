# Alerting rules for sdstream. List this file under rule_files, and name the scrape job "sdstream".
groups:
  - name: sdstream-daemon
    rules:
      - alert: SdstreamDown
        expr: up{job="sdstream"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} does not answer."

      - alert: SdstreamCannotStore
        # A counter first appears with its first error, which increase() alone would not see.
        expr: >
          increase(sdstream_errors_total{code=~"disk_full|storage"}[10m]) > 0
          or (sdstream_errors_total{code=~"disk_full|storage"}
            unless sdstream_errors_total{code=~"disk_full|storage"} offset 10m)
        labels: {severity: critical}
        annotations:
          summary: "The daemon at {{ $labels.instance }} refuses writes. Is its disk full?"

      - alert: SdstreamRefusesRequests
        expr: >
          sum without (code) (rate(sdstream_errors_total[5m]))
          > 0.05 * rate(sdstream_requests_total[5m])
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The daemon at {{ $labels.instance }} refuses over 5% of requests."

      - alert: SdstreamSlowPredictions
        expr: >
          histogram_quantile(0.99,
            rate(sdstream_operation_latency_seconds_bucket{op=~"predict|predict_with_id"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One {{ $labels.op }} in a hundred takes over 50 ms at {{ $labels.instance }}."

      - alert: SdstreamReplicaBehind
        expr: sdstream_stale_seconds > 300
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The replica at {{ $labels.instance }} is over 5 minutes behind its writer."

  - name: sdstream-models
    rules:
      - alert: SdstreamModelDamaged
        expr: sdstream_model_damaged == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} cannot be used. See the daemon's log."

      - alert: SdstreamRowsSkipped
        expr: increase(sdstream_model_rows_skipped_total[1h]) > 0
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} failed to learn stored rows. See the daemon's log."

      - alert: SdstreamFeatureBroken
        # The kind is dropped, so that the wait goes on when a shift turns out to be a rescaling.
        expr: max without (kind) (sdstream_model_alert{feature!=""}) == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Feature {{ $labels.feature }} is unlike what model {{ $labels.model }} learned."

      - alert: SdstreamFlaggedShareJumped
        expr: sdstream_model_alert{kind="flagged"} == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "Model {{ $labels.model }} flags a very different share of rows."

      - alert: SdstreamQualityFallen
        expr: sdstream_model_alert{kind="quality"} == 1
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The recent scores of model {{ $labels.model }} have fallen."

      - alert: SdstreamLearningStalled
        expr: sdstream_model_stalled == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} holds labels and learns nothing. `sdstream status` says why."

      - alert: SdstreamLeftPaused
        expr: sdstream_model_paused == 1
        for: 1d
        labels: {severity: warning}
        annotations:
          summary: "Model {{ $labels.model }} has been paused for a day."
