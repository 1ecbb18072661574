# Alert rules for Prometheus. Name this file under `rule_files`, and change the thresholds to suit.
groups:
  - name: farblock
    rules:
      - alert: FarblockVolumeFull
        expr: farblock_volume_full == 1
        labels: {severity: critical}
        annotations:
          summary: "The file system under {{ $labels.volume }} is full, so its writes fail"

      - alert: FarblockVolumeTrouble
        expr: farblock_volume_trouble == 1 unless farblock_volume_full == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.volume }} has trouble; `farblock status` says what to do"

      - alert: FarblockSpaceRunningOut
        expr: predict_linear(farblock_volume_free_bytes[1h], 6 * 3600) < 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "At this rate, the file system under {{ $labels.volume }} is full within 6 hours"

      - alert: FarblockListenerDown
        expr: farblock_listener_up == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The address or the device of {{ $labels.url }} is missing"

      - alert: FarblockIoErrors
        expr: increase(farblock_volume_errors_total[5m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "I/O on {{ $labels.volume }} has failed; the target's log says why"

      - alert: FarblockHostsReconnecting
        expr: increase(farblock_volume_reconnects_total[15m]) > 3
        labels: {severity: warning}
        annotations:
          summary: "The hosts of {{ $labels.volume }} keep losing their connections"

      - alert: FarblockAuthenticationFailures
        expr: increase(farblock_logins_failed_total[10m]) > 5
        labels: {severity: warning}
        annotations:
          summary: "Hosts keep offering wrong secrets; the target's log names them"

      - alert: FarblockLoginsRefused
        expr: increase(farblock_logins_refused_total[10m]) > 20
        labels: {severity: info}
        annotations:
          summary: "Hosts keep being refused; the target's log says why"

      - alert: FarblockVolumeThrottled
        expr: rate(farblock_volume_throttled_total[5m]) > 0
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.volume }} has run into its rate limit for an hour"

      - alert: FarblockVolumeSlow
        expr: >
          histogram_quantile(0.99, rate(farblock_volume_latency_seconds_bucket[5m])) > 0.1
          unless rate(farblock_volume_throttled_total[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One in a hundred commands on {{ $labels.volume }} takes over 100 ms"
